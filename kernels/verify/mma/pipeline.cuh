// The ring of shared-memory stages through which a block's three kinds of warp pass each tile:
// the loader fills it with latents, the scorers add softmax weights, the accumulators empty it.
#pragma once

#include "../../split/warp.cuh"
#include "../params.cuh"

namespace ddtree::verify::mma {

// A block keeps the queries and outputs of its rows in registers.
constexpr int kGroupRows = 16;
constexpr int kMaxGroups = 3;
constexpr int kBlockRows = kMaxGroups * kGroupRows;
constexpr int kTileKeys = 16;

constexpr int kLoaderWarp = kMaxGroups;  // the warps before it are the scorers
constexpr int kAccumulatorWarps = 4;
constexpr int kAttendThreads = (kMaxGroups + 1 + kAccumulatorWarps) * ptx::kWarpSize;

template <typename Head_, typename Query_, typename Stored_>
struct Variant {
  using Head = Head_;  // a `Geometry`
  using Query = Query_;
  using Stored = Stored_;
  static constexpr bool kFp8 = std::is_same_v<Stored, fp8>;
  // The hardware widens fp8 to fp16 only, so fp8 pools multiply in fp16 whatever the query is.
  using Operand = std::conditional_t<kFp8, half, Query>;
  static constexpr int kChunkDims = sizeof(uint4) / sizeof(Stored);
  static constexpr int kRowChunks = Head::kKeyDim / kChunkDims;
  static constexpr int kWarpDims = Head::kValueDim / kAccumulatorWarps;  // of one accumulator
  static constexpr int kStages = kFp8 ? 7 : 5;
  static_assert(Head::kKeyDim % (4 * kChunkDims) == 0, "a scorer's four lanes take whole chunks");
};

template <typename V>
struct Stage {
  struct Line {
    uint4 chunks[V::kRowChunks];
    // Pads a line to an odd number of chunks, against bank conflicts. Shared memory is full, so
    // line r's padding carries the factor that rescales row r of each group.
    float rescale[4];
  };
  Line lines[kTileKeys];
  uint4 weights[kMaxGroups][ptx::kWarpSize];  // MMA A fragments, passed lane to lane

  // Neighbouring keys lie four lines apart: the scorers read 64 bytes of two of them at once.
  __device__ __forceinline__ uint4* key(int k) {
    return lines[(k & 8) | (k & 1) << 2 | (k & 7) >> 1].chunks;
  }
};

// With fp8, what each scorer found in its slice of the dimensions, for two tiles in turn.
template <bool kFp8>
struct Slices {};
template <>
struct Slices<true> {
  float4 partial_scores[2][kMaxGroups][kMaxGroups][2][ptx::kWarpSize];  // by group, then by slice
};

template <typename V>
struct Pipeline : Slices<V::kFp8> {
  Stage<V> stages[V::kStages];
  ptx::Barrier loaded[V::kStages], scored[V::kStages], emptied[V::kStages];
};

}  // namespace ddtree::verify::mma
