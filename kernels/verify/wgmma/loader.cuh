// How the accumulators fill the ring: a warpgroup of loaders would take the scorer's registers.
// Each warp brings one box of a tile: by one bulk copy if its slots are consecutive, else by lanes.
#pragma once

#include "../addresses.cuh"
#include "pipeline.cuh"

namespace ddtree::verify::wgmma {

static_assert(kAccumulatorThreads / ptx::kWarpSize * kBoxRows == kTileKeys);
static_assert(kBlockRows == kTileKeys, "the queries fill one tile");

// The row of a tile whose address this lane finds.
__device__ __forceinline__ int own_row(int warp) {
  return warp * kBoxRows + threadIdx.x % kBoxRows;
}

// Eight lanes copy each row of one half of a box, a panel at a time. The second half arrives.
// The box's rows from `rows` on are padding.
__device__ __forceinline__ void gather_half(Pipeline& ring, int stage, int warp, int half,
                                            uintptr_t latent, uintptr_t rope, int rows) {
  const int column = threadIdx.x % kPanelChunks;
  const int row = half * kBoxRows / 2 + threadIdx.x % ptx::kWarpSize / kPanelChunks;
  const auto of_row = [&](uintptr_t address) {
    return reinterpret_cast<const uint4*>(__shfl_sync(ptx::kAllLanes, address, row)) + column;
  };
  const bool is_padding = row >= rows;
  const uint4 *latents = of_row(latent), *ropes = of_row(rope);
  uint4* target = ring.tiles[stage].chunk(0, warp * kBoxRows + row, column);
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    ptx::copy_async(target + panel * kBoxRows * kPanelChunks,
                    panel < kPanels - 1 ? latents + panel * kPanelChunks : ropes, is_padding);
  }
  if (half == 1) ring.loaded[stage].arrive_after_copies();
}

// A gather holds its warp for as long as the data takes to come. So it is made in two halves,
// and the accumulators make the second under their next MMAs.
class KeyCopy {
 public:
  __device__ __forceinline__ void start(const Params& p, const Piece& piece, Pipeline& ring,
                                        int stage, int warp, uint2 slot, int first_key) {
    const uint32_t first = __shfl_sync(ptx::kAllLanes, slot.x, 0);
    const bool follows = is_in_pool(p, piece, slot) && slot.x == first + threadIdx.x % kBoxRows;
    if (!__all_sync(ptx::kAllLanes, follows && slot.x <= INT32_MAX)) {
      latent_ = latent_address<Head>(p, piece, slot);
      rows_ = piece.end - first_key - warp * kBoxRows;
      gather_half(ring, stage, warp, 0, latent_, latent_ + kRopeOffset, rows_);
    } else if (threadIdx.x % ptx::kWarpSize == 0) {
      ptx::arrive_and_copy_box(ring.loaded[stage], ring.tiles[stage].boxes[warp], sizeof(Box),
                               &p.pool_map, first);
    } else {
      ring.loaded[stage].arrive();
    }
    __syncwarp();
  }

  __device__ __forceinline__ void finish(Pipeline& ring, int stage, int warp) {
    if (__any_sync(ptx::kAllLanes, latent_ != 0)) {
      gather_half(ring, stage, warp, 1, latent_, latent_ + kRopeOffset, rows_);
    }
    latent_ = 0;
  }

 private:
  static constexpr int kRopeOffset = Head::kValueDim * sizeof(uint16_t);
  int rows_ = 0;
  uintptr_t latent_ = 0;  // of this lane's row, while half of a gather is left
};

// Fills an empty ring with a piece's queries and first keys. Returns the slot to copy next.
__device__ __forceinline__ uint2 start_piece(const Params& p, const Piece& piece, Pipeline& ring,
                                             Cursor<kStages> at, int warp, int first_row) {
  uint2 slots[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    slots[i] = fetch_slot(p, piece, piece.begin + i * kTileKeys + own_row(warp));
  }
  const int row = min(first_row + own_row(warp), p.rows - 1);
  const auto latent = reinterpret_cast<uintptr_t>(query_address(p, p.q_latent, piece.request, row));
  const auto rope = reinterpret_cast<uintptr_t>(query_address(p, p.q_rope, piece.request, row));
  gather_half(ring, at.stage, warp, 0, latent, rope, p.rows - first_row - warp * kBoxRows);
  gather_half(ring, at.stage, warp, 1, latent, rope, p.rows - first_row - warp * kBoxRows);
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) {
    at.advance();
    if (piece.begin + i * kTileKeys < piece.end) {
      KeyCopy copy;
      copy.start(p, piece, ring, at.stage, warp, slots[i], piece.begin + i * kTileKeys);
      copy.finish(ring, at.stage, warp);
    }
  }
  return slots[kStages - 1];
}

}  // namespace ddtree::verify::wgmma
