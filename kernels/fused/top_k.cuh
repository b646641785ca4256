// A warp picks one token's experts: the best by sigmoid plus bias, weighted by the sigmoid alone.
#pragma once

#include <climits>

#include "tile.cuh"

namespace ddtree::fused {

constexpr int kLaneExperts = 12;  // a lane has experts `lane`, `lane + 32` and so on
constexpr int kMostExperts = kLaneExperts * ptx::kWarpSize;
constexpr int kExcluded = INT_MIN;

struct TopK {
  const float* bias;
  int experts, count;
  int groups_kept;  // of the groups of 32 experts; 0 if there are no groups
  bool renormalizes;
  float scale;
  int* ids;        // [tokens, count]
  float* weights;  // [tokens, count]
};

// Between a float's bits and an int of the same order, in both directions.
__device__ __forceinline__ int reordered(int bits) { return bits < 0 ? bits ^ INT_MAX : bits; }

// Even a NaN, which padding may hold, must not look excluded: the picks would not be experts.
__device__ __forceinline__ int key_of(float value) {
  return max(reordered(__float_as_int(value)), kExcluded + 1);
}

// A group's score is the sum of its two best. Of equal groups the first wins.
__device__ __forceinline__ void keep_best_groups(int (&keys)[kLaneExperts], int groups, int kept) {
  const int lane = Lane().index;
  int own = kExcluded;  // the score of group `lane`
#pragma unroll
  for (int group = 0; group < kLaneExperts; ++group) {
    if (group >= groups) continue;
    const int best = __reduce_max_sync(ptx::kAllLanes, keys[group]);
    const int holder = __reduce_min_sync(ptx::kAllLanes, keys[group] == best ? lane : INT_MAX);
    const int second = __reduce_max_sync(ptx::kAllLanes, lane == holder ? kExcluded : keys[group]);
    const float sum = __int_as_float(reordered(best)) + __int_as_float(reordered(second));
    if (lane == group) own = key_of(sum);
  }
  int better = 0;
  for (int group = 0; group < groups; ++group) {
    const int other = __shfl_sync(ptx::kAllLanes, own, group);
    better += other > own || (other == own && group < lane);
  }
  const unsigned winners = __ballot_sync(ptx::kAllLanes, better < kept);
#pragma unroll
  for (int group = 0; group < kLaneExperts; ++group) {
    if ((winners >> group & 1) == 0) keys[group] = kExcluded;
  }
}

// A token's, in shared memory.
struct Scores {
  float sigmoids[kMostExperts];
  int keys[kMostExperts];

  __device__ __forceinline__ void keep(int expert, float sigmoid, float bias) {
    sigmoids[expert] = sigmoid;
    keys[expert] = key_of(sigmoid + bias);
  }
};

// Of equal experts the first wins. Lane k keeps the k-th pick.
__device__ __forceinline__ void pick(const TopK& p, int token, const Scores& scores) {
  const int lane = Lane().index;
  int keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const int expert = i * ptx::kWarpSize + lane;
    keys[i] = expert < p.experts ? scores.keys[expert] : kExcluded;
  }
  if (p.groups_kept != 0) keep_best_groups(keys, p.experts / ptx::kWarpSize, p.groups_kept);

  int id = 0;
#pragma unroll 1
  for (int k = 0; k < p.count; ++k) {
    int key = kExcluded, expert = 0;
#pragma unroll
    for (const int own : keys) key = max(key, own);
    const int best = __reduce_max_sync(ptx::kAllLanes, key);
#pragma unroll
    for (int i = kLaneExperts - 1; i >= 0; --i) {
      if (keys[i] == key) expert = i * ptx::kWarpSize + lane;
    }
    const int winner = __reduce_min_sync(ptx::kAllLanes, key == best ? expert : INT_MAX);
    if (lane == k) id = winner;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (i * ptx::kWarpSize == winner - lane) keys[i] = kExcluded;
    }
  }
  float weight = lane < p.count ? scores.sigmoids[id] : 0;
  if (p.renormalizes) weight = __fdividef(weight, sum_over_lanes(weight, ptx::kWarpSize) + 1e-20f);
  if (lane < p.count) {
    p.ids[token * p.count + lane] = id;
    p.weights[token * p.count + lane] = weight * p.scale;
  }
}

}  // namespace ddtree::fused
