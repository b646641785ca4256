// The entry points for INT4 experts. They allocate nothing and never wait.
#include "../binding.cuh"
#include "down.cuh"
#include "gate_up.cuh"

namespace ddtree::moe {
namespace {

Projection projection(const TensorView& words, const TensorView& scales) {
  return {data<uint4>(words), data<uint4>(scales), int(scales.size(1)),
          int(scales.size(2)) / kChunkColumns};
}

void apply_experts(TensorView x, TensorView ids, TensorView weights, TensorView gate_up_words,
                   TensorView gate_up_scales, TensorView down_words, TensorView down_scales,
                   double scale, TensorView activations, TensorView partials, TensorView arrivals,
                   TensorView out, int64_t stream) {
  Params p;
  p.x = data<uint32_t>(x);
  p.ids = indices(ids);
  p.weights = data<float>(weights);
  p.gate_up = projection(gate_up_words, gate_up_scales);
  p.down = projection(down_words, down_scales);
  p.experts = down_words.size(0);
  p.tokens = ids.size(0);
  p.top_k = ids.size(1);
  p.scale = scale;
  p.activations = data<bf16>(activations);
  p.partials = data<GateUp>(partials);
  p.arrivals = data<int>(arrivals);
  p.out = data<bf16>(out);
  check(launch_early(ddtree_experts_gate_up, dim3(arrivals.size(0)), kGateUpThreads, 0, stream, p));
  check(launch_early(ddtree_experts_down, dim3(p.down.chunks), kDownThreads, 0, stream, p));
}

int64_t blocks_an_sm() { return kGateUpBlocksAnSm; }

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(apply_experts, apply_experts);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(blocks_an_sm, blocks_an_sm);

}  // namespace ddtree::moe
