// The down projection, and each token's weighted sum over its experts.
//
// A block takes one chunk of the outputs for all jobs, so that sum never leaves shared memory.
#pragma once

#include "shared.cuh"
#include "stream.cuh"

namespace ddtree::moe {

constexpr int kDownWarps = 16;
constexpr int kDownThreads = kDownWarps * ptx::kWarpSize;
constexpr int kFewRoutes = 128;  // whose results leave room for longer rings

template <int kRoutes>
using DownStream = Stream<1, kRoutes <= kFewRoutes ? 3 : 2>;

template <int kRoutes>
struct DownMemory {
  typename DownStream<kRoutes>::Ring rings[kDownWarps];
  Jobs jobs;
  float weights[kRoutes];
  bf16 of_routes[kRoutes][kChunkColumns];
};

template <int kRoutes>
__device__ __forceinline__ void project_down(const Params& p, DownMemory<kRoutes>& memory) {
  const Jobs& jobs = memory.jobs;
  const int warp = threadIdx.x / ptx::kWarpSize;
  const int groups = ceil_div(jobs.count() - warp, kDownWarps) * p.down.groups;
  const Course course = {int(blockIdx.x), warp, 0, groups, kDownWarps};
  const Inputs activations = {reinterpret_cast<const uint4*>(p.activations), 1};
  const auto finish = [&](int index, bool, const Product<1>& product) {
    const Job job = jobs[index];
    product.for_each(job.size, [&](int column, int output, int tile, int i) {
      bf16* own = memory.of_routes[job.routes[column]] + output;
      own[0] = __float2bfloat16(product.sums[0][tile][i]);
      own[8] = __float2bfloat16(product.sums[0][tile][i + 2]);
    });
  };
  DownStream<kRoutes>(p.down, activations, jobs, course, memory.rings[warp]).run(finish);
}

template <int kRoutes>
__device__ __forceinline__ void add_routes(const Params& p, const DownMemory<kRoutes>& memory) {
  for (int at = threadIdx.x; at < p.tokens * kChunkColumns; at += kDownThreads) {
    const int token = at / kChunkColumns, output = at % kChunkColumns;
    bf16& out = p.out[(token * p.down.chunks + blockIdx.x) * kChunkColumns + output];
    const float of_shared = p.shared.down != nullptr ? __bfloat162float(out) : 0;
    float sum = 0;
#pragma unroll 8
    for (int route = token * p.top_k; route < (token + 1) * p.top_k; ++route) {
      const float term = memory.weights[route] * __bfloat162float(memory.of_routes[route][output]);
      sum += memory.jobs.has_expert(route) ? term : 0;
    }
    out = __float2bfloat16(sum * p.scale + of_shared);
  }
}

template <int kRoutes>
__global__ void __launch_bounds__(kDownThreads, 1)
    ddtree_experts_down(const __grid_constant__ Params p) {
  static_assert(sizeof(DownMemory<kRoutes>) <= ptx::kSharedLimit);
  extern __shared__ uint4 shared[];
  auto& memory = ptx::shared_ref<DownMemory<kRoutes>>(shared);
  // The routes and the shared expert's activations are there already: the kernel before lets this
  // one start only once it has waited.
  for (int route = threadIdx.x; route < p.tokens * p.top_k; route += kDownThreads) {
    memory.weights[route] = p.weights[route];
  }
  memory.jobs.template find<kDownThreads>(p);
  if (p.shared.down != nullptr) {  // from the last warp on, which has the fewest jobs
    project_shared(p, kDownWarps - 1 - threadIdx.x / ptx::kWarpSize, kDownWarps);
  }
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  project_down(p, memory);
  __syncthreads();
  add_routes(p, memory);
}

}  // namespace ddtree::moe
