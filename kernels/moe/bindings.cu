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

void launch(void (*kernel)(Params), int blocks, int threads, int shared_bytes, int64_t stream,
            const Params& p) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  check(launch_early(kernel, dim3(blocks), threads, shared_bytes, stream, p));
}

void apply_experts(TensorView x, TensorView ids, TensorView weights, TensorView gate_up_words,
                   TensorView gate_up_scales, TensorView down_words, TensorView down_scales,
                   double scale, TensorView activations, TensorView partials, TensorView arrivals,
                   TensorView out, int64_t stream) {
  Params p;
  p.x = data<uint4>(x);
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
  const int blocks = arrivals.size(0) / kGateUpWarps;
  launch(ddtree_experts_gate_up, blocks, kGateUpThreads, sizeof(GateUpMemory), stream, p);
  launch(ddtree_experts_down, p.down.chunks, kDownThreads, sizeof(DownMemory), stream, p);
}

int64_t warps_an_sm() { return kGateUpWarps; }

// The compiler's report covers static shared memory only.
int64_t dynamic_shared_bytes(bool is_down) {
  return is_down ? sizeof(DownMemory) : sizeof(GateUpMemory);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(apply_experts, apply_experts);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(warps_an_sm, warps_an_sm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(dynamic_shared_bytes, dynamic_shared_bytes);

}  // namespace ddtree::moe
