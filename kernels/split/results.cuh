// The parameters that merging the splits needs, from the tensors of an attention's results.
#pragma once

#include "../binding.cuh"
#include "params.cuh"

namespace ddtree::split {

// `out` is [batch, nodes, heads, value dim].
inline Params results_of(TensorView pieces, TensorView partial_out, TensorView partial_lse,
                         TensorView out, const Optional<TensorView>& lse) {
  Params p = {};
  p.plan = data<Piece>(pieces);
  p.out = data<uint16_t>(out);
  p.lse = data_or_null<float>(lse);
  p.partial_out = data<uint16_t>(partial_out);
  p.partial_lse = data<float>(partial_lse);
  p.nodes = out.size(1);
  p.heads = out.size(2);
  p.rows = p.nodes * p.heads;
  return p;
}

}  // namespace ddtree::split
