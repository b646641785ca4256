// The gate and up projections, and their activation.
//
// A team has a warp for each chunk, so together they read whole rows of the weights. All jobs'
// groups, laid end to end, are cut into one equal share for each team, and so eight experts fill
// the GPU as well as two hundred do.
#pragma once

#include <cmath>

#include "stream.cuh"

namespace ddtree::moe {

constexpr int kGateUpWarps = 8, kGateUpStages = 2;
constexpr int kGateUpThreads = kGateUpWarps * ptx::kWarpSize;
constexpr int kLeastShare = 4;  // groups

using GateUpStream = Stream<2, kGateUpStages>;

struct GateUpMemory {
  GateUpStream::Ring rings[kGateUpWarps];
  Jobs jobs;
};

// One warp's share, and what it does with its sums.
class Share {
 public:
  __device__ __forceinline__ Share(const Params& p, const Jobs& jobs)
      : p_(p), jobs_(jobs), chunks_(p.gate_up.chunks / 2) {
    const int warp = blockIdx.x * kGateUpWarps + threadIdx.x / ptx::kWarpSize;
    const int total = jobs.count() * groups(), teams = gridDim.x * kGateUpWarps / chunks_;
    team_ = warp / chunks_;
    chunk_ = warp % chunks_;
    each_ = max(ceil_div(total, teams), kLeastShare);
    count_ = min(each_, total - team_ * each_);
  }

  __device__ __forceinline__ Course course() const {
    return {chunk_, team_ * each_ / groups(), team_ * each_ % groups(), count_, 1};
  }

  __device__ __forceinline__ void keep(int index, bool is_whole, const Product<2>& product) const {
    const Job job = jobs_[index];
    GateUp& partial = *partial_of(team_, first_team(index));
    product.for_each(job.size, [&](int column, int output, int tile, int i) {
      const Tile &gate = product.sums[0][tile], &up = product.sums[1][tile];
      const float4 values = {gate[i], up[i], gate[i + 2], up[i + 2]};
      if (is_whole) return activate(job, column, output, values);
      partial[column][8 * tile + lane() / 4] = values;
    });
  }

  // Only a share's first and last jobs can be shared with other teams. The last team to arrive
  // adds their partial sums, in the teams' order, so the bits never vary.
  __device__ __forceinline__ void finish_shared_jobs() const {
    if (count_ <= 0) return;
    const int first = course().job, last = (team_ * each_ + count_ - 1) / groups();
    __threadfence();
    __syncwarp();
    const bool is_last = lane() < 1 + (last != first) && arrive(lane() ? last : first);
    const unsigned ours = __ballot_sync(ptx::kAllLanes, is_last);
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      if (ours >> i & 1) add_up(i ? last : first);
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % ptx::kWarpSize; }
  __device__ __forceinline__ int groups() const { return p_.gate_up.groups; }
  __device__ __forceinline__ int first_team(int job) const { return job * groups() / each_; }
  __device__ __forceinline__ int last_team(int job) const {
    return ((job + 1) * groups() - 1) / each_;
  }

  // A share has at most two partial sums: one that continues a job and one that starts one.
  __device__ __forceinline__ GateUp* partial_of(int team, int jobs_first) const {
    return p_.partials + 2 * (team * chunks_ + chunk_) + (team == jobs_first);
  }

  __device__ __forceinline__ bool arrive(int job) const {
    const int others = last_team(job) - first_team(job);
    int* arrivals = p_.arrivals + first_team(job) * chunks_ + chunk_;
    if (others == 0 || atomicAdd(arrivals, 1) != others) return false;
    *arrivals = 0;
    __threadfence();
    return true;
  }

  __device__ __forceinline__ void add_up(int index) const {
    constexpr int kAtOnce = 16;
    const Job job = jobs_[index];
    const int first = first_team(index), last = last_team(index);
    for (int column = 0; column < job.size; ++column) {
      float4 sum = {0, 0, 0, 0};
      for (int team = first; team <= last; team += kAtOnce) {
        float4 parts[kAtOnce] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (team + i <= last) parts[i] = __ldcg((*partial_of(team + i, first))[column] + lane());
        }
#pragma unroll
        for (const float4& part : parts) {
          sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
      }
      activate(job, column, lane() / 8 * 16 + lane() % 8, sum);
    }
  }

  __device__ __forceinline__ void activate(const Job& job, int column, int output,
                                           const float4& values) const {
    bf16* own = p_.activations + (job.routes[column] * chunks_ + chunk_) * kChunkColumns + output;
    own[0] = __float2bfloat16(__fdividef(values.x, 1 + expf(-values.x)) * values.y);
    own[8] = __float2bfloat16(__fdividef(values.z, 1 + expf(-values.z)) * values.w);
  }

  const Params& p_;
  const Jobs& jobs_;
  int chunks_, team_, chunk_, each_, count_;
};

// Half of an SM's registers stay free for other kernels, but from sm_100 on that would spill.
__global__ void __launch_bounds__(kGateUpThreads, __CUDA_ARCH_LIST__ >= 1000 ? 1 : 2)
    ddtree_experts_gate_up(const __grid_constant__ Params p) {
  static_assert(sizeof(GateUpMemory) <= ptx::kSharedLimit);
  extern __shared__ uint4 shared[];
  auto& [rings, jobs] = ptx::shared_ref<GateUpMemory>(shared);
  ptx::wait_for_previous_kernel();
  jobs.find<kGateUpThreads>(p);

  const Share share(p, jobs);
  GateUpStream(p.gate_up, {p.x, p.top_k}, jobs, share.course(), rings[threadIdx.x / ptx::kWarpSize])
      .run(
          [&](int job, bool is_whole, const Product<2>& sums) { share.keep(job, is_whole, sums); });
  // Any sooner, the next kernel's waiting blocks would hold up the shared expert's stream.
  ptx::let_next_kernel_start();
  if (threadIdx.x < min(jobs.count(), kJobsAhead)) p.down.prefetch(jobs[threadIdx.x].expert);
  share.finish_shared_jobs();
}

}  // namespace ddtree::moe
