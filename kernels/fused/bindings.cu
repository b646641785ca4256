// The entry points for a layer's small products. They allocate nothing and never wait.
#include <algorithm>

#include "../binding.cuh"
#include "../split/results.cuh"
#include "project.cuh"
#include "route.cuh"
#include "values.cuh"

namespace ddtree::fused {
namespace {

Run run_of(const Optional<TensorView>& weights) {
  if (!weights.has_value()) return {};
  return {data<uint4>(weights.value()), int(weights.value().numel() / kWordValues)};
}

void project(TensorView x, TensorView weights, TensorView out, bool adds,
             Optional<TensorView> ahead, Optional<TensorView> further_ahead, int64_t stream) {
  ProjectParams p;
  p.x = data<bf16>(x);
  p.token_stride = x.stride(0);
  p.head_stride = x.stride(1);
  p.weights = data<bf16>(weights);
  p.out = data<bf16>(out);
  p.tokens = x.size(0);
  p.outputs = weights.size(1);
  p.inputs = weights.size(2);
  p.adds = adds;
  p.ahead[0] = run_of(ahead);
  p.ahead[1] = run_of(further_ahead);
  // As few as can hold a row, so that all of `o_proj`'s blocks fit the card at once.
  p.sharers = 1;
  while (p.sharers < kWarps && p.inputs > p.sharers * kWarpValues) p.sharers *= 2;
  const dim3 grid(ceil_div(p.outputs * p.sharers, kWarps * kTileRows), weights.size(0));
  check(launch_early(ddtree_fused_project, grid, kThreads, 0, stream, p));
}

void queries(TensorView x, TensorView query_gain, TensorView latent_gain, double epsilon,
             TensorView weights, TensorView angles, TensorView positions, TensorView pool,
             TensorView slots, int shards, int shard, TensorView out, int64_t stream) {
  QueryParams p;
  p.x = data<bf16>(x);
  p.token_stride = x.stride(0);
  p.tokens = x.size(0);
  p.outputs = weights.size(0);
  p.rank = weights.size(1);
  p.query_gain = data<bf16>(query_gain);
  p.latent_gain = data<bf16>(latent_gain);
  p.epsilon = epsilon;
  p.weights = data<bf16>(weights);
  p.angles = data<float>(angles);
  p.positions_known = angles.size(0);
  p.positions = indices(positions);
  p.slots = indices(slots);
  p.queries = data<bf16>(out);
  p.pool = data<char>(pool);
  p.pool_rows = pool.size(0);
  p.pool_row_bytes = pool.stride(0) * pool.dtype().bits / 8;
  p.fp8_pool = pool.dtype().bits == 8;
  p.shards = shards;
  p.shard = shard;
  const int blocks = p.outputs / kTileRows + ceil_div(p.tokens, kWarps);
  check(launch_early(ddtree_fused_queries, blocks, kThreads, 0, stream, p));
}

// `latents` is [batch, nodes, heads, 512]. The next four are the plan's and attention's.
void values(TensorView latents, Optional<TensorView> lse, TensorView pieces, TensorView partial_out,
            TensorView partial_lse, TensorView weights, TensorView out, int sm_count,
            int64_t stream) {
  ValueParams p = {split::results_of(pieces, partial_out, partial_lse, latents, lse)};
  p.plan += pieces.size(0) - latents.size(0);
  p.weights = data<bf16>(weights);
  p.values = data<bf16>(out);
  p.tokens = out.size(0);
  p.block_tokens = std::min(ceil_div(p.tokens, std::max(sm_count / p.heads, 1)), kTileTokens);
  const dim3 grid(ceil_div(p.tokens, p.block_tokens), p.heads);
  check(launch_early(ddtree_fused_values, grid, kValueWarps * ptx::kWarpSize, 0, stream, p));
}

void route(TensorView x, TensorView router, TensorView bias, int groups_kept, bool renormalizes,
           double scale, TensorView gate_up, TensorView partial, TensorView ids,
           TensorView weights, TensorView activations, int64_t stream) {
  RouteParams p;
  p.x = data<bf16>(x);
  p.router = data<bf16>(router);
  p.gate_up = data<bf16>(gate_up);
  p.tokens = x.size(0);
  p.hidden = x.size(1);
  p.neurons = activations.size(1);
  p.router_pairs = ceil_div(router.size(0), kTileRows) * kTilePairs;
  p.top_k = {data<float>(bias), int(router.size(0)), int(ids.size(1)), groups_kept,
             renormalizes,      float(scale),        data<int>(ids),   data<float>(weights)};
  p.activations = data<bf16>(activations);
  p.partial = {data<uint64_t>(partial), ceil_div(p.hidden, kSliceValues), p.tokens,
               p.router_pairs + p.neurons};
  const int blocks = p.multiplying_blocks() + 2 * p.tokens;
  check(launch_early(ddtree_fused_route, blocks, kThreads, 0, stream, p));
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(project, project);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(queries, queries);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(values, values);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(route, route);

}  // namespace ddtree::fused
