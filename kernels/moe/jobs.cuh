// Groups the routes by expert. Every block does so for itself, which saves a launch.
#pragma once

#include <climits>

#include "params.cuh"

namespace ddtree::moe {

// Up to eight routes of one expert.
struct Job {
  const short* routes;
  int expert, size;

  // The columns past its size repeat the last, and their results are dropped.
  __device__ __forceinline__ int route(int column) const { return routes[min(column, size - 1)]; }
};

class Jobs {
 public:
  static constexpr int kNoExpert = INT_MAX;

  // All of the block's threads call it. A route whose id is no expert's joins no job.
  template <int kThreads>
  __device__ __forceinline__ void find(const Params& p) {
    const int routes = p.tokens * p.top_k;
    for (int route = threadIdx.x; route < routes; route += kThreads) {
      const int64_t id = p.ids[route];
      experts_[route] = 0 <= id && id < p.experts ? id : kNoExpert;
    }
    __syncthreads();
    for (int route = threadIdx.x; route < routes; route += kThreads) {
      const int own = experts_[route];
      int lower = 0, earlier = 0;
#pragma unroll 8
      for (int other = 0; other < routes; ++other) {
        lower += experts_[other] < own;
        earlier += experts_[other] == own && other < route;
      }
      sorted_[lower + earlier] = route;
      starts_job_[lower + earlier] = own != kNoExpert && earlier % kJobRoutes == 0;
    }
    __syncthreads();
    if (threadIdx.x < ptx::kWarpSize) number(routes);
    __syncthreads();
  }

  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ bool has_expert(int route) const {
    return experts_[route] != kNoExpert;
  }
  __device__ __forceinline__ Job operator[](int job) const {
    const short* routes = sorted_ + starts_[job];
    return {routes, experts_[*routes], starts_[job + 1] - starts_[job]};
  }

 private:
  __device__ __forceinline__ void number(int routes) {
    int jobs = 0, routed = 0;
    for (int first = 0; first < routes; first += ptx::kWarpSize) {
      const int place = first + threadIdx.x;
      const bool starts = place < routes && starts_job_[place];
      const unsigned votes = __ballot_sync(ptx::kAllLanes, starts);
      if (starts) starts_[jobs + __popc(votes & ((1u << threadIdx.x) - 1))] = place;
      jobs += __popc(votes);
      routed += __popc(__ballot_sync(ptx::kAllLanes, place < routes && has_expert(place)));
    }
    if (threadIdx.x == 0) starts_[count_ = jobs] = routed;
  }

  int experts_[kMaxRoutes], count_;
  short sorted_[kMaxRoutes], starts_[kMaxRoutes + 1];
  bool starts_job_[kMaxRoutes];
};

}  // namespace ddtree::moe
