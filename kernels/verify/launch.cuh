// Host-side launches. They allocate nothing and never wait, so a CUDA graph can capture them.
#pragma once

#include "attend.cuh"
#include "combine.cuh"
#include "plan.cuh"

namespace ddtree::verify {

inline cudaError_t launch_plan(const PlanParams& p, cudaStream_t stream) {
  ddtree_plan<<<1, kPlanThreads, 0, stream>>>(p);
  return cudaGetLastError();
}

template <typename Query>
cudaError_t launch_combine(const Params& p, int partitions, cudaStream_t stream) {
  // Starting under the attention kernel's tail hides this launch. Needs sm_90 or later.
  cudaLaunchAttribute early_start = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(ceil_div(p.rows, kCombineBlockRows), partitions - 1);
  config.blockDim = dim3(kCombineWarps * ptx::kWarpSize);
  config.stream = stream;
  config.attrs = &early_start;
  config.numAttrs = __CUDA_ARCH_LIST__ >= 900;
  return cudaLaunchKernelEx(&config, ddtree_combine<Query>, p);
}

template <typename Query, typename Stored>
cudaError_t launch_attention(const Params& p, int partitions, cudaStream_t stream) {
  constexpr int kSharedBytes = sizeof(Pipeline<Variant<Query, Stored>>);
  const auto kernel = ddtree_verify_attention<Query, Stored>;
  cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (error != cudaSuccess) return error;

  const dim3 grid(ceil_div(p.rows, kMaxGroups * kGroupRows), partitions);
  kernel<<<grid, kAttendThreads, kSharedBytes, stream>>>(p);
  error = cudaGetLastError();
  if (error != cudaSuccess || partitions == 1) return error;
  return launch_combine<Query>(p, partitions, stream);
}

}  // namespace ddtree::verify
