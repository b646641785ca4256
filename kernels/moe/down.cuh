// The down projection, and each token's weighted sum over its experts.
//
// A block takes one chunk of the outputs for all jobs, so that sum never leaves shared memory.
#pragma once

#include "jobs.cuh"
#include "product.cuh"

namespace ddtree::moe {

constexpr bool kDownPrefetches = true;
constexpr int kDownThreads = kDownWarps * ptx::kWarpSize;

__global__ void __launch_bounds__(kDownThreads, 1)
    ddtree_experts_down(const __grid_constant__ Params p) {
  __shared__ Jobs jobs;
  __shared__ bf16 of_routes[kMaxRoutes][kChunkColumns];
  // The ids are there already: the kernel before lets this one start only once it has waited.
  jobs.find<kDownThreads>(p);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const uint32_t* activations = reinterpret_cast<const uint32_t*>(p.activations);
  for (int index = threadIdx.x / ptx::kWarpSize; index < jobs.count(); index += kDownWarps) {
    const Job job = jobs[index];
    if (kDownPrefetches && threadIdx.x % ptx::kWarpSize == 0 && index + kDownWarps < jobs.count()) {
      p.down.prefetch(jobs[index + kDownWarps].expert);
    }
    const int route = job.route(threadIdx.x % ptx::kWarpSize / 4);
    const uint32_t* inputs = activations + route * p.down.groups * (kGroupDims / 2);
    Product<1, 4> product(p.down, job.expert, blockIdx.x, inputs);
    product.sum(0, p.down.groups, 1);
    product.for_each([&](int column, int output, float sum) {
      if (column < job.size) of_routes[job.routes[column]][output] = __float2bfloat16(sum);
    });
  }
  __syncthreads();

  for (int at = threadIdx.x; at < p.tokens * kChunkColumns; at += kDownThreads) {
    const int token = at / kChunkColumns, output = at % kChunkColumns;
    float sum = 0;
    for (int route = token * p.top_k; route < (token + 1) * p.top_k; ++route) {
      if (!jobs.has_expert(route)) continue;
      sum += p.weights[route] * __bfloat162float(of_routes[route][output]);
    }
    p.out[(token * p.down.chunks + blockIdx.x) * kChunkColumns + output] =
        __float2bfloat16(sum * p.scale);
  }
}

}  // namespace ddtree::moe
