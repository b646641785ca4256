// The loader warp: gathers latents from the pool into the ring, as far ahead as the ring allows.
#pragma once

#include <numeric>

#include "../addresses.cuh"
#include "pipeline.cuh"

namespace ddtree::verify::mma {

// Slot numbers are fetched this many keys at a time, one fetch ahead of the copies.
constexpr int kFetchKeys = 2 * ptx::kWarpSize;

struct FetchedSlots {
  uint2 first_half, second_half;
};

__device__ __forceinline__ FetchedSlots fetch_slots(const Params& p, const Piece& piece, int key) {
  return {fetch_slot(p, piece, key), fetch_slot(p, piece, key + ptx::kWarpSize)};
}

// The most lanes that can share both a key's chunks and a warp evenly: for MLA, 8, or 4 in fp8.
template <typename V>
constexpr int kCopyLanes = std::gcd(V::kRowChunks, ptx::kWarpSize);

// Lane `first_lane + k` holds the address of key k. Those from `keys` on are padding.
template <typename V>
__device__ __forceinline__ void copy_tile(Stage<V>& stage, uintptr_t address, int first_lane,
                                          int lane, int keys) {
  constexpr int kLanesPerKey = kCopyLanes<V>;
  static_assert(kTileKeys % (ptx::kWarpSize / kLanesPerKey) == 0, "a pass would overrun the tile");
#pragma unroll
  for (int first = 0; first < kTileKeys; first += ptx::kWarpSize / kLanesPerKey) {
    const int key = first + lane / kLanesPerKey;
    const uintptr_t latent = __shfl_sync(ptx::kAllLanes, address, first_lane + key);
    const uint4* source = reinterpret_cast<const uint4*>(latent) + lane % kLanesPerKey;
    uint4* target = stage.key(key) + lane % kLanesPerKey;
#pragma unroll
    for (int chunk = 0; chunk < V::kRowChunks; chunk += kLanesPerKey) {
      ptx::copy_async(target + chunk, source + chunk, key >= keys);
    }
  }
}

template <typename V>
__device__ __forceinline__ void run_loader(const Params& p, Pipeline<V>& ring, Piece piece) {
  const int lane = Lane{}.index;
  Cursor<V::kStages> at;
  bool ring_is_new = true;
  do {
    FetchedSlots slots = fetch_slots(p, piece, piece.begin + lane);
    for (int first = piece.begin; first < piece.end; first += kFetchKeys) {
      const uintptr_t first_half = latent_address<typename V::Head>(p, piece, slots.first_half);
      const uintptr_t second_half = latent_address<typename V::Head>(p, piece, slots.second_half);
      slots = fetch_slots(p, piece, first + kFetchKeys + lane);
      for (int key = 0; key < min(kFetchKeys, piece.end - first); key += kTileKeys) {
        if (!ring_is_new) ring.emptied[at.stage].wait(at.parity ^ 1);
        copy_tile(ring.stages[at.stage], key < ptx::kWarpSize ? first_half : second_half,
                  key % ptx::kWarpSize, lane, piece.end - first - key);
        ring.loaded[at.stage].arrive_after_copies();
        at.advance();
        ring_is_new &= at.stage != 0;
      }
    }
  } while (next_piece(p, piece));
  ptx::wait_for_copies();
}

}  // namespace ddtree::verify::mma
