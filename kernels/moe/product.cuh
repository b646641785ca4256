// A warp's product of some chunks of an expert's weights with a job's inputs.
//
// The weights are the MMA's sixteen rows and the routes its eight columns, so a small batch wastes
// little of it.
#pragma once

#include "params.cuh"

namespace ddtree::moe {

// Sixteen outputs of eight routes: outputs g and g + 8 of routes t and t + 1, as an MMA has them.
using Tile = float[4];
constexpr int kChunkTiles = kChunkColumns / 16;

// bf16 has a step of 1 from 128 on, so one `or` makes 128 + nibble. The weight is nibble - 8.
constexpr uint32_t kTwice128 = 0x43004300u, kTwiceMinus136 = 0xc308c308u;

__device__ __forceinline__ uint4 offset_weights(uint32_t word) {
  const auto pair = [&](int nibble) { return ptx::and_or(word >> 4 * nibble, 0xf000f, kTwice128); };
  return {pair(0), pair(2), pair(1), pair(3)};
}

__device__ __forceinline__ uint32_t word_of(const uint4& words, int tile) {
  return tile == 0 ? words.x : tile == 1 ? words.y : tile == 2 ? words.z : words.w;
}

// A lane's part of one group of inputs, in `kChunks` chunks of the outputs.
template <int kChunks>
struct Operands {
  uint4 words[kChunks][2], scales[kChunks], inputs;
};

template <int kChunks>
struct Product {
  Tile sums[kChunks][kChunkTiles] = {};

  // Every sum starts from the product that takes the offset out again. It is scaled in float32,
  // so no weight is ever rounded.
  __device__ __forceinline__ void add(const Operands<kChunks>& group) {
    const uint4& x = group.inputs;
    const uint4 offsets = {kTwiceMinus136, kTwiceMinus136, kTwiceMinus136, kTwiceMinus136};
    Tile start = {};
    ptx::mma<bf16>(start, offsets, x.x, x.y);
    ptx::mma<bf16>(start, offsets, x.z, x.w);
#pragma unroll
    for (int at = 0; at < kChunks * kChunkTiles; ++at) {
      const int c = at / kChunkTiles, tile = at % kChunkTiles;
      Tile own = {start[0], start[1], start[2], start[3]};
      ptx::mma<bf16>(own, offset_weights(word_of(group.words[c][0], tile)), x.x, x.y);
      ptx::mma<bf16>(own, offset_weights(word_of(group.words[c][1], tile)), x.z, x.w);
      const float2 scales = unpack<bf16>(word_of(group.scales[c], tile));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[c][tile][i] += own[i] * (i < 2 ? scales.x : scales.y);
    }
  }

  // Calls `visit(column, output, tile, i)` for this lane's sums in the first `columns`. Each is
  // `sums[c][tile][i]` for that output of a chunk, and `sums[c][tile][i + 2]` for eight further.
  template <typename Visit>
  static __device__ __forceinline__ void for_each(int columns, Visit visit) {
    const int lane = threadIdx.x % ptx::kWarpSize;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = 2 * (lane % 4) + i;
      if (column >= columns) continue;
#pragma unroll
      for (int tile = 0; tile < kChunkTiles; ++tile) visit(column, 16 * tile + lane / 4, tile, i);
    }
  }
};

}  // namespace ddtree::moe
