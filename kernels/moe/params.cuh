// What the kernels for INT4 experts agree on.
#pragma once

#include <cstdint>

#include "../prefetch.cuh"

namespace ddtree::moe {

// A route is one of a token's choices, numbered token * top_k + choice.
constexpr int kMaxRoutes = 320;
constexpr int kJobRoutes = 8;      // an MMA's columns
constexpr int kJobsAhead = 4;      // whose down projections are prefetched
constexpr int kChunkColumns = 64;  // outputs whose weights for 16 inputs are one load of a warp

// One projection of all experts, as Marlin repacks it.
struct Projection {
  const uint4* words;   // [experts, inputs / 16, outputs / 64, 32 lanes]
  const uint4* scales;  // [experts, inputs / 32, outputs / 64, 8 rows of an MMA]
  int groups, chunks;   // a group is 32 inputs, which share a scale

  // One thread of each block calls it, and together they bring an expert into L2.
  __device__ __forceinline__ void prefetch(int expert) const {
    const auto share = [&](const uint4* of_all, int each) {
      Run{of_all + int64_t{expert} * each, each}.prefetch(blockIdx.x, gridDim.x);
    };
    share(words, 2 * groups * chunks * ptx::kWarpSize);
    share(scales, groups * chunks * 8);
  }
};

// A job's values in one chunk. Each holds an output's gate and up, and those of eight further.
using GateUp = float4[kJobRoutes][kChunkColumns / 2];

// Null if the caller adds the shared expert itself.
struct SharedExpert {
  const bf16* activations;  // [tokens, neurons]
  const bf16* down;         // [hidden, neurons]
  int neurons;
};

struct Params {
  const uint4* x;  // [tokens, hidden] in bf16
  Indices ids;     // [routes]
  const float* weights;
  Projection gate_up, down;
  SharedExpert shared;
  int experts, tokens, top_k;
  float scale;
  bf16* activations;  // [routes, intermediate]
  GateUp* partials;   // [2 * warps]
  int* arrivals;      // [warps], zero between launches
  bf16* out;          // [tokens, hidden]
};

}  // namespace ddtree::moe
