// Keys and values in shared memory, and the whole block's copying of them.
#pragma once

#include "params.cuh"

namespace ddtree::prefill {

constexpr int kKeySteps = (kNopeDim + kRopeDim) / 16;  // MMA steps along a key
// Registers hold a warp's outputs and only part of its queries. The rest waits in shared memory.
constexpr int kSharedSteps = 6;
// A stage is refilled once every warp has scored its keys, while some still read their values.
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
  ptx::Barrier loaded[kKeyStages], scored[kKeyStages];
};
static_assert(sizeof(Memory) <= ptx::kSharedLimit);

constexpr int kKeyLanes = kThreads / kTileKeys;  // that copy one key

template <int kDims>
__device__ __forceinline__ void copy_row(uint4* target, const Chunks& source, int key,
                                         bool is_padding) {
  const int own = threadIdx.x % kKeyLanes;
  const uint4* row = source.at(key, blockIdx.x, own);
#pragma unroll
  for (int chunk = 0; chunk < kDims / kChunkDims; chunk += kKeyLanes) {
    ptx::copy_async(target + own + chunk, row + chunk, is_padding);
  }
}

// Starts copying a tile, with zeros past the last key. A key's two parts meet only here.
__device__ __forceinline__ void start_tile(const Params& p, const Work& work, unsigned tile,
                                           Memory& memory) {
  const int first = work.begin + tile * kTileKeys;
  const int line = threadIdx.x / kKeyLanes, key = min(first + line, work.end - 1);
  const bool is_padding = first + line >= work.end;
  KeyTile& keys = memory.keys[tile % kKeyStages];
  ValueTile& values = memory.values[tile % kValueStages];
  copy_row<kNopeDim>(keys[line], p.k_nope, key, is_padding);
  copy_row<kRopeDim>(keys[line] + kNopeDim / kChunkDims, p.k_rope, key, is_padding);
  copy_row<kValueDim>(values[line], p.v, key, is_padding);
  memory.loaded[tile % kKeyStages].arrive_after_copies();
}

__device__ __forceinline__ void await_tile(unsigned tile, Memory& memory) {
  memory.loaded[tile % kKeyStages].wait(tile / kKeyStages % 2);
}

// Gives a tile's stage to a later one, once every warp has scored it.
__device__ __forceinline__ void refill(const Params& p, const Work& work, unsigned tile,
                                       Memory& memory) {
  memory.scored[tile % kKeyStages].wait(tile / kKeyStages % 2);
  start_tile(p, work, tile + kKeyStages, memory);
}

}  // namespace ddtree::prefill
