// A product for each head: it absorbs queries, and is `o_proj`. After Marlin's experts, it adds the
// shared expert's output to theirs.
#pragma once

#include "../prefetch.cuh"
#include "tile.cuh"

namespace ddtree::fused {

struct ProjectParams {
  const bf16* x;  // [tokens, heads, inputs]
  int64_t token_stride, head_stride;
  const bf16* weights;  // [heads, outputs, inputs]
  bf16* out;            // [tokens, heads, outputs]
  int tokens, inputs, outputs;
  int sharers;  // warps for a tile
  bool adds;    // to what `out` holds
  Run ahead[2];
};

// Block (x, y) takes `kWarps / sharers` tiles of head y.
__global__ void __launch_bounds__(kThreads, 2)
    ddtree_fused_project(const __grid_constant__ ProjectParams p) {
  __shared__ Sums<> sums;
  const int head = blockIdx.y;
  const int output = (blockIdx.x * kWarps + warp_index()) / p.sharers * kTileRows + 2 * Lane().row;
  const bf16* row = p.weights + int64_t{head * p.outputs + min(output, p.outputs - 2)} * p.inputs;
  const Tile<> tile(row, row + p.inputs, {p.inputs, warp_index() % p.sharers, p.sharers});
  wait_and_let_next_start();

  sums.multiply(tile, p.x + head * p.head_stride, p.token_stride, p.tokens);
  __syncthreads();
  if (threadIdx.x == kThreads - 1) {
    const int block = head * gridDim.x + blockIdx.x;
    for (const Run& run : p.ahead) run.prefetch(block, gridDim.x * gridDim.y);
  }
  if (output >= p.outputs) return;
  sums.add_up(p.sharers, p.tokens, [&](int token, float2 sum) {
    uint32_t& pair = pair_at(p.out + (token * gridDim.y + head) * p.outputs + output);
    const float2 before = unpack<bf16>(p.adds ? pair : 0);
    pair = pack<bf16>(before.x + sum.x, before.y + sum.y);
  });
}

}  // namespace ddtree::fused
