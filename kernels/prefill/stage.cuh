// Keys and values in shared memory, and the whole block's copying of them.
#pragma once

#include "params.cuh"

namespace ddtree::prefill {

constexpr int kKeySteps = (kNopeDim + kRopeDim) / 16;  // MMA steps along a key
// Registers hold a warp's outputs and only part of its queries. The rest waits in shared memory.
constexpr int kSharedSteps = 6;
// Half of the warps still read the previous tile's values while the next ones arrive.
constexpr int kKeyStages = 2, kValueStages = 3;

// Rows are padded to an odd number of chunks, against bank conflicts.
template <int kDims>
using Tile = uint4[kTileKeys][kDims / kChunkDims + 1];
using KeyTile = Tile<kNopeDim + kRopeDim>;
using ValueTile = Tile<kValueDim>;

struct Memory {
  KeyTile keys[kKeyStages];
  ValueTile values[kValueStages];
  uint4 queries[kSharedSteps][kWarpTiles][kThreads];  // MMA A fragments, each a thread's own
};
static_assert(sizeof(Memory) <= ptx::kSharedLimit);

constexpr int kKeyLanes = kThreads / kTileKeys;  // that copy one key

template <int kDims>
__device__ __forceinline__ void copy_row(uint4* target, const uint16_t* row, bool is_padding) {
  const int own = threadIdx.x % kKeyLanes;
#pragma unroll
  for (int chunk = 0; chunk < kDims / kChunkDims; chunk += kKeyLanes) {
    ptx::copy_async(target + own + chunk, row + (own + chunk) * kChunkDims, is_padding);
  }
}

// Starts copying the keys from `first` on. A key's two parts meet only here.
__device__ __forceinline__ void start_tile(const Params& p, int first, int end, KeyTile& keys,
                                           ValueTile& values) {
  if (first >= end) return;
  const int line = threadIdx.x / kKeyLanes, key = min(first + line, end - 1), head = blockIdx.x;
  const bool is_padding = first + line >= end;
  copy_row<kNopeDim>(keys[line], p.k_nope.at(key, head), is_padding);
  copy_row<kRopeDim>(keys[line] + kNopeDim / kChunkDims, p.k_rope.at(key, head), is_padding);
  copy_row<kValueDim>(values[line], p.v.at(key, head), is_padding);
}

}  // namespace ddtree::prefill
