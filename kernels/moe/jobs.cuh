// Groups the routes by expert. Every block does so for itself, which saves a launch.
#pragma once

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
  // All of the block's threads call it. A route whose id is no expert's joins no job.
  template <int kThreads>
  __device__ __forceinline__ void find(const Params& p) {
    const int routes = p.tokens * p.top_k;
    for (int route = threadIdx.x; route < ceil_div(routes, 4) * 4; route += kThreads) {
      const int64_t id = route < routes ? p.ids[route] : -1;
      keys_[route] = (0 <= id && id < p.experts ? id : kNoExpert) * kKeyRoutes + route;
    }
    __syncthreads();
    for (int route = threadIdx.x; route < routes; route += kThreads) {
      const uint32_t own = keys_[route], experts_least = own - route;
      int place = 0, experts_place = 0;
#pragma unroll 4
      for (int other = 0; other < routes; other += 4) {
        const uint4 keys = *reinterpret_cast<const uint4*>(keys_ + other);
        place += count_below(keys, own);
        experts_place += count_below(keys, experts_least);
      }
      sorted_[place] = route;
      starts_job_[place] = has_expert(route) && (place - experts_place) % kJobRoutes == 0;
    }
    __syncthreads();
    if (threadIdx.x < ptx::kWarpSize) number(routes);
    __syncthreads();
  }

  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ bool has_expert(int route) const {
    return expert_of(route) != kNoExpert;
  }
  __device__ __forceinline__ Job operator[](int job) const {
    const short* routes = sorted_ + starts_[job];
    return {routes, expert_of(*routes), starts_[job + 1] - starts_[job]};
  }

 private:
  // A route's key orders it by its expert, and then by its own number.
  static constexpr int kKeyRoutes = 512, kNoExpert = 1 << 22;
  static_assert(kMaxRoutes <= kKeyRoutes && kMaxRoutes % 4 == 0);

  __device__ __forceinline__ int expert_of(int route) const { return keys_[route] / kKeyRoutes; }

  static __device__ __forceinline__ int count_below(const uint4& keys, uint32_t bound) {
    return (keys.x < bound) + (keys.y < bound) + (keys.z < bound) + (keys.w < bound);
  }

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

  alignas(16) uint32_t keys_[kMaxRoutes];
  int count_;
  short sorted_[kMaxRoutes], starts_[kMaxRoutes + 1];
  bool starts_job_[kMaxRoutes];
};

}  // namespace ddtree::moe
