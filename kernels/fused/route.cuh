// The router and the first half of the shared expert, which read the same inputs.
//
// Their tiles are too few to fill a card, so up to four blocks divide each one's inputs. The last
// blocks of the grid, two for each token, poll for those partial sums and add them in a fixed
// order. They cannot fill a card, so the blocks that they wait for always get to run.
#pragma once

#include "top_k.cuh"

namespace ddtree::fused {

constexpr int kSliceValues = kWarps * kWarpValues, kMostSlices = 4;
constexpr int kTilePairs = kTileRows / 2;  // two experts, or a neuron's gate and up

// [slices, tokens, pairs], and zero between launches. A pair of sums is stored inverted, in one
// word, so it is its own flag and needs no fence. No arithmetic gives a NaN with all bits set.
struct PartialSums {
  volatile uint64_t* words;
  int slices, tokens, pairs;

  __device__ __forceinline__ volatile uint64_t& at(int slice, int token, int pair) const {
    return words[(slice * tokens + token) * pairs + pair];
  }

  __device__ __forceinline__ void put(int slice, int token, int pair, float2 sums) const {
    at(slice, token, pair) = ~(uint64_t{__float_as_uint(sums.y)} << 32 | __float_as_uint(sums.x));
  }

  __device__ __forceinline__ float2 take_total(int token, int pair) const {
    uint64_t parts[kMostSlices];
    for (bool has_all = false; !has_all;) {
      has_all = true;
#pragma unroll
      for (int slice = 0; slice < kMostSlices; ++slice) {
        parts[slice] = slice < slices ? at(slice, token, pair) : ~uint64_t{0};
        has_all &= parts[slice] != 0;
      }
    }
    float2 total = {0, 0};
#pragma unroll
    for (int slice = 0; slice < kMostSlices; ++slice) {
      total.x += __uint_as_float(~parts[slice]);
      total.y += __uint_as_float(~parts[slice] >> 32);
      if (slice < slices) at(slice, token, pair) = 0;
    }
    return total;
  }
};

struct RouteParams {
  const bf16* x;        // [tokens, hidden]
  const bf16* router;   // [experts, hidden]
  const bf16* gate_up;  // [2 * neurons, hidden], the gates first
  int tokens, hidden, neurons, router_pairs;
  TopK top_k;
  bf16* activations;  // [tokens, neurons]
  PartialSums partial;

  __host__ __device__ int multiplying_blocks() const {
    return partial.pairs / kTilePairs * partial.slices;
  }
};

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

// The router's tiles come first.
__device__ __forceinline__ void multiply_slice(const RouteParams& p, int tile_index, int slice) {
  __shared__ Sums<> sums;
  const int pair = tile_index * kTilePairs + Lane().row, neuron = pair - p.router_pairs;
  const auto row = [&](int half) {
    return neuron < 0 ? p.router + min(2 * pair + half, p.top_k.experts - 1) * p.hidden
                      : p.gate_up + (half * p.neurons + neuron) * p.hidden;
  };
  const int share = slice * kWarps + warp_index(), shares = p.partial.slices * kWarps;
  const Tile<> tile(row(0), row(1), {p.hidden, share, shares});
  wait_and_let_next_start();

  sums.multiply(tile, p.x, p.hidden, p.tokens);
  __syncthreads();
  sums.add_up(kWarps, p.tokens,
              [&](int token, float2 sum) { p.partial.put(slice, token, pair, sum); });
}

__device__ __forceinline__ void pick_experts(const RouteParams& p, int token) {
  __shared__ Scores scores;
  const int pair = threadIdx.x, last = p.top_k.experts - 1;
  const float2 bias = {p.top_k.bias[min(2 * pair, last)], p.top_k.bias[min(2 * pair + 1, last)]};
  wait_and_let_next_start();

  if (pair < p.router_pairs) {
    const float2 logits = p.partial.take_total(token, pair);
    scores.keep(2 * pair, sigmoid(logits.x), bias.x);
    scores.keep(2 * pair + 1, sigmoid(logits.y), bias.y);
  }
  __syncthreads();
  if (warp_index() == 0) pick(p.top_k, token, scores);
}

__device__ __forceinline__ void activate(const RouteParams& p, int token) {
  wait_and_let_next_start();
  for (int neuron = threadIdx.x; neuron < p.neurons; neuron += kThreads) {
    const auto [gate, up] = p.partial.take_total(token, p.router_pairs + neuron);
    p.activations[token * p.neurons + neuron] = __float2bfloat16(gate * sigmoid(gate) * up);
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    ddtree_fused_route(const __grid_constant__ RouteParams p) {
  const int past_tiles = int(blockIdx.x) - p.multiplying_blocks();
  if (past_tiles < 0) {
    multiply_slice(p, blockIdx.x / p.partial.slices, blockIdx.x % p.partial.slices);
  } else if (past_tiles < p.tokens) {
    pick_experts(p, past_tiles);
  } else {
    activate(p, past_tiles - p.tokens);
  }
}

}  // namespace ddtree::fused
