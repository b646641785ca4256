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

struct Kernel {
  void (*function)(Params);
  int threads, shared_bytes;

  // Both take the same split of L1 and shared memory, so an SM need not change it between them.
  void launch(int blocks, int64_t stream, const Params& p) const {
    check(
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    check(cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
    check(launch_early(function, dim3(blocks), threads, shared_bytes, stream, p));
  }
};

// Two of its blocks on one SM would leave another SM idle. So it asks for over half of the SM's
// shared memory, which is more than it needs.
Kernel gate_up() {
  constexpr bool kHas228KB = __CUDA_ARCH_LIST__ == 900 || __CUDA_ARCH_LIST__ / 100 == 10;
  return {ddtree_experts_gate_up, kGateUpThreads, kHas228KB ? 114 << 10 : 82 << 10};
}

template <int kRoutes>
Kernel down_for() {
  return {ddtree_experts_down<kRoutes>, kDownThreads, sizeof(DownMemory<kRoutes>)};
}

Kernel down(int routes) {
  return routes <= kFewRoutes ? down_for<kFewRoutes>() : down_for<kMaxRoutes>();
}

void apply_experts(TensorView x, TensorView ids, TensorView weights, TensorView gate_up_words,
                   TensorView gate_up_scales, TensorView down_words, TensorView down_scales,
                   double scale, Optional<TensorView> shared_activations,
                   Optional<TensorView> shared_down, TensorView activations, TensorView partials,
                   TensorView arrivals, TensorView out, int64_t stream) {
  Params p;
  p.x = data<uint4>(x);
  p.ids = indices(ids);
  p.weights = data<float>(weights);
  p.gate_up = projection(gate_up_words, gate_up_scales);
  p.down = projection(down_words, down_scales);
  p.shared = {data_or_null<bf16>(shared_activations), data_or_null<bf16>(shared_down),
              shared_down.has_value() ? int(shared_down.value().size(1)) : 0};
  p.experts = down_words.size(0);
  p.tokens = ids.size(0);
  p.top_k = ids.size(1);
  p.scale = scale;
  p.activations = data<bf16>(activations);
  p.partials = data<GateUp>(partials);
  p.arrivals = data<int>(arrivals);
  p.out = data<bf16>(out);
  gate_up().launch(arrivals.size(0) / kGateUpWarps, stream, p);
  down(p.tokens * p.top_k).launch(p.down.chunks, stream, p);
}

int64_t warps_an_sm() { return kGateUpWarps; }

// The compiler's report covers static shared memory only.
int64_t dynamic_shared_bytes(bool is_down, int routes) {
  return is_down ? down(routes).shared_bytes : sizeof(GateUpMemory);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(apply_experts, apply_experts);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(warps_an_sm, warps_an_sm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(dynamic_shared_bytes, dynamic_shared_bytes);

}  // namespace ddtree::moe
