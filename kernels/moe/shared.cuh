// The shared expert's down projection, in the kernel of the routed experts', which saves a launch.
#pragma once

#include "../fused/tile.cuh"
#include "params.cuh"

namespace ddtree::moe {

// Writes the block's chunk of it to `out`. Each of `warps` takes 16 outputs of some tokens, so a
// batch of up to eight tokens needs only the first four.
__device__ __forceinline__ void project_shared(const Params& p, int warp, int warps) {
  constexpr int kTiles = kChunkColumns / fused::kTileRows, kTokens = fused::kTileTokens;
  const fused::Lane lane;
  const int neurons = p.shared.neurons, shares = ceil_div(neurons, fused::kWarpValues);
  const int output = blockIdx.x * kChunkColumns + warp % kTiles * fused::kTileRows + 2 * lane.row;
  const bf16* row = p.shared.down + int64_t{output} * neurons;
  for (int tile = warp / kTiles; tile * kTokens < p.tokens; tile += warps / kTiles) {
    float4 sum = {0, 0, 0, 0};
    for (int share = 0; share < shares; ++share) {
      const fused::Tile<> weights(row, row + neurons, {neurons, share, shares});
      const auto inputs = weights.inputs(p.shared.activations, neurons, tile, p.tokens);
      const float4 own = weights.times(inputs);
      sum = {sum.x + own.x, sum.y + own.y, sum.z + own.z, sum.w + own.w};
    }
    const int token = tile * kTokens + 2 * lane.pair, hidden = p.down.chunks * kChunkColumns;
    bf16* out = p.out + token * hidden + output;
    if (token < p.tokens) fused::pair_at(out) = pack<bf16>(sum.x, sum.y);
    if (token + 1 < p.tokens) fused::pair_at(out + hidden) = pack<bf16>(sum.z, sum.w);
  }
}

}  // namespace ddtree::moe
