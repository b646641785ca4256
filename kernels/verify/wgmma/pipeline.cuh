// The ring of shared-memory stages between a block's scorer and its two accumulators, which are a
// warpgroup each. For every piece it carries the block's queries, and then the tiles of keys.
#pragma once

#include <cstddef>

#include "../../split/warp.cuh"
#include "../geometry.cuh"
#include "../params.cuh"
#include "ptx.cuh"

namespace ddtree::verify::wgmma {

// This path has one geometry: its MMAs span half of a value, and its weights fill the rope's panel.
using Head = Mla;

constexpr int kBlockRows = 64;
constexpr int kTileKeys = 64;  // an MMA of fewer keys takes as long
constexpr int kStages = 3;
constexpr int kAccumulatorThreads = 2 * ptx::kWarpgroupThreads;
constexpr int kAttendThreads = kAccumulatorThreads + ptx::kWarpgroupThreads;

// An MMA takes a step of 16 dimensions. The scorer's registers hold the queries of all but these.
constexpr int kSteps = Head::kKeyDim / 16;
constexpr int kSharedSteps = 5;

// Eight rows, cut into panels of 64 dimensions, with the 128-byte swizzle that MMAs undo.
constexpr int kBoxRows = 8;
constexpr int kPanelDims = 64, kPanelChunks = 8;
constexpr int kPanels = Head::kKeyDim / kPanelDims;
using Panel = uint4[kBoxRows][kPanelChunks];
using Box = Panel[kPanels];

// A tile's weights take the place of its rope, which the accumulators do not need.
constexpr int kWeightsPanel = Head::kValueDim / kPanelDims;
static_assert(Head::kRopeDim == kPanelDims && kTileKeys == kPanelDims);

struct alignas(1024) Tile {
  Box boxes[kTileKeys / kBoxRows];

  __device__ __forceinline__ uint4* chunk(int panel, int row, int column) {
    return &boxes[row / kBoxRows][panel][row % kBoxRows][column ^ row % kBoxRows];
  }

  // What a lane points at to load or store the A fragment of one warp's rows.
  __device__ __forceinline__ uint4* fragment(int step, int warp, const Lane& lane) {
    return chunk(step / 4, 16 * warp + lane.index % 16, step % 4 * 2 + lane.index / 16);
  }

  // For MMAs that step along the rows, as over keys and weights.
  __device__ __forceinline__ uint64_t along_rows(int step) const {
    return ptx::moved_by(ptx::describe<true>(boxes, 16, sizeof(Box)),
                         step / 4 * sizeof(Panel) + step % 4 * 32);
  }

  // For MMAs that step from row to row, as over values.
  __device__ __forceinline__ uint64_t across_rows(int first_panel, int step) const {
    return ptx::moved_by(ptx::describe<true>(boxes[0][first_panel], sizeof(Panel), sizeof(Box)),
                         step * 2 * sizeof(Box));
  }
};

// One step of the block's queries: eight columns of each row, and then the other eight.
struct QueryStep {
  uint4 halves[2][kBlockRows];

  // From the A fragment of the sixteen rows of this warp of the scorer.
  __device__ __forceinline__ void store(int warp, const Lane& lane, const uint4& fragment) {
    ptx::store_matrices(&halves[lane.index / 16][16 * warp + lane.index % 16], fragment);
  }

  __device__ __forceinline__ uint64_t description() const {
    return ptx::describe<false>(halves, sizeof(halves[0]), 128);
  }
};

struct Pipeline {
  Tile tiles[kStages];
  QueryStep queries[kSharedSteps];
  float2 rescale[kStages][kBlockRows / 2];  // of a lane's two rows
  ptx::Barrier loaded[kStages], scored[kStages];
};
constexpr int kSharedBytes = offsetof(Pipeline, scored) + sizeof(Pipeline::scored);

__device__ __forceinline__ void sync_accumulators() {
  ptx::named_barrier_sync<1, kAccumulatorThreads>();
}

__device__ __forceinline__ void sync_scorer() {
  ptx::named_barrier_sync<2, ptx::kWarpgroupThreads>();
}

}  // namespace ddtree::verify::wgmma
