// The host's side of a split attention. It allocates nothing and never waits, so a CUDA graph can
// capture it.
#pragma once

#include "combine.cuh"
#include "plan.cuh"
#include "results.cuh"

namespace ddtree::split {

// pieces [partitions + batch, 8] and starts [batch + 1], both int32.
inline void launch_plan(TensorView prefix_lens, TensorView pieces, TensorView starts, int nodes,
                        int max_prefix_len, int min_partition_keys, int tile_keys, int window,
                        int64_t stream) {
  static_assert(sizeof(Piece) == 8 * sizeof(int));
  PlanParams p;
  p.prefix_lens = indices(prefix_lens);
  p.pieces = data<Piece>(pieces);
  p.starts = data<int>(starts);
  p.batch = prefix_lens.size(0);
  p.nodes = nodes;
  p.max_prefix_len = max_prefix_len;
  p.partitions = pieces.size(0) - p.batch;
  p.tile_keys = tile_keys;
  p.min_partition_tiles = ceil_div(min_partition_keys, tile_keys);
  p.window = window;
  launch_grid(ddtree_plan, 1, kPlanThreads, stream, p);
}

inline QueryPart query_part(const TensorView& q) {
  return {data<uint16_t>(q), q.stride(0), q.stride(1)};
}

inline Params params_of(TensorView pool, TensorView slots, const Optional<TensorView>& mask,
                        TensorView pieces, TensorView partial_out, TensorView partial_lse,
                        TensorView out, const Optional<TensorView>& lse, double score_scale,
                        double value_scale) {
  Params p = results_of(pieces, partial_out, partial_lse, out, lse);
  p.pool_rows = pool.size(0);
  p.slots = indices(slots);
  p.slots_stride = slots.stride(0);
  p.mask = data_or_null<uint8_t>(mask);
  p.score_scale = score_scale * M_LOG2E;
  p.value_scale = value_scale;
  return p;
}

template <typename Head, typename T>
cudaError_t launch_combine(const Params& p, int partitions, int64_t stream) {
  if (partitions == 1) return cudaSuccess;
  const dim3 boundaries(ceil_div(p.rows * kRowColumns<Head>, kCombineBlockColumns), partitions - 1);
  return launch_early(ddtree_combine<Head, T>, boundaries, kCombineThreads, 0, stream, p);
}

}  // namespace ddtree::split
