// A warp's product of some chunks of an expert's weights with a job's inputs.
//
// The weights are the MMA's sixteen rows and the routes its eight columns, so a small batch wastes
// little of it. They go from global memory straight to registers, since each is used once.
#pragma once

#include "params.cuh"

namespace ddtree::moe {

// Sixteen outputs of eight routes: outputs g and g + 8 of routes t and t + 1, as an MMA has them.
using Tile = float[4];
constexpr int kChunkTiles = kChunkColumns / 16;

// bf16 has a step of 1 from 128 on, so one `or` makes 128 + nibble. The weight is nibble - 8.
constexpr uint32_t kTwice128 = 0x43004300u, kTwiceMinus136 = 0xc308c308u;

__device__ __forceinline__ uint4 offset_weights(uint32_t word) {
  const auto pair = [&](int nibble) { return (word >> 4 * nibble & 0x000f000fu) | kTwice128; };
  return {pair(0), pair(2), pair(1), pair(3)};
}

__device__ __forceinline__ uint32_t word_of(const uint4& words, int tile) {
  return tile == 0 ? words.x : tile == 1 ? words.y : tile == 2 ? words.z : words.w;
}

// `kChunks` chunks that lie evenly over the outputs: gate's and up's, or one of down's.
template <int kChunks, int kGroupsInFlight>
class Product {
 public:
  // `inputs` is the row of this lane's column, which is route `lane / 4`.
  __device__ __forceinline__ Product(const Projection& of, int expert, int chunk,
                                     const uint32_t* inputs)
      : chunks_(of.chunks), inputs_(inputs + lane() % 4) {
    const int64_t first_group = int64_t{expert} * of.groups;
    words_ = of.words + (2 * first_group * of.chunks + chunk) * ptx::kWarpSize + lane();
    scales_ = of.scales + (first_group * of.chunks + chunk) * 8 + lane() / 4;
  }

  // Over groups `first`, `first + stride` and so on.
  __device__ __forceinline__ void sum(int first, int end, int stride) {
    Group ring[kGroupsInFlight];
#pragma unroll
    for (int i = 0; i < kGroupsInFlight; ++i) {
      if (first + i * stride < end) load(ring[i], first + i * stride);
    }
    for (int at = first; at < end; at += kGroupsInFlight * stride) {
#pragma unroll
      for (int i = 0; i < kGroupsInFlight; ++i) {
        const int ahead = at + (i + kGroupsInFlight) * stride;
        if (at + i * stride < end) add(ring[i]);
        if (ahead < end) load(ring[i], ahead);
      }
    }
  }

  // Calls `visit(column, output, value)` for each of this lane's sums.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int tile = 0; tile < kChunks * kChunkTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(2 * (lane() % 4) + i % 2, 16 * tile + 8 * (i / 2) + lane() / 4, sums_[tile][i]);
      }
    }
  }

 private:
  struct Group {
    uint4 words[kChunks][2], scales[kChunks];
    uint32_t inputs[4];
  };

  static __device__ __forceinline__ int lane() { return threadIdx.x % ptx::kWarpSize; }

  __device__ __forceinline__ void load(Group& into, int group) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const int chunk = c * (chunks_ / kChunks);
      into.words[c][0] = __ldg(words_ + (2 * group * chunks_ + chunk) * ptx::kWarpSize);
      into.words[c][1] = __ldg(words_ + ((2 * group + 1) * chunks_ + chunk) * ptx::kWarpSize);
      into.scales[c] = __ldg(scales_ + (group * chunks_ + chunk) * 8);
    }
    // Not `__ldg`, which may move ahead of the wait for the kernel that writes them.
#pragma unroll
    for (int i = 0; i < 4; ++i) into.inputs[i] = inputs_[group * kGroupDims / 2 + 4 * i];
  }

  // Every sum starts from the product that takes the offset out again. It is scaled in float32,
  // so no weight is ever rounded.
  __device__ __forceinline__ void add(const Group& group) {
    const uint32_t(&x)[4] = group.inputs;
    const uint4 offsets = {kTwiceMinus136, kTwiceMinus136, kTwiceMinus136, kTwiceMinus136};
    Tile start = {};
    ptx::mma<bf16>(start, offsets, x[0], x[1]);
    ptx::mma<bf16>(start, offsets, x[2], x[3]);
#pragma unroll
    for (int at = 0; at < kChunks * kChunkTiles; ++at) {
      const int c = at / kChunkTiles, tile = at % kChunkTiles;
      Tile own = {start[0], start[1], start[2], start[3]};
      ptx::mma<bf16>(own, offset_weights(word_of(group.words[c][0], tile)), x[0], x[1]);
      ptx::mma<bf16>(own, offset_weights(word_of(group.words[c][1], tile)), x[2], x[3]);
      const float2 scales = unpack<bf16>(word_of(group.scales[c], tile));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums_[at][i] += own[i] * (i < 2 ? scales.x : scales.y);
    }
  }

  int chunks_;
  const uint32_t* inputs_;
  const uint4 *words_, *scales_;
  Tile sums_[kChunks * kChunkTiles] = {};
};

}  // namespace ddtree::moe
