// Top-k and log-sum-exp. A row's vocabulary is cut into parts, one a block, so that even a single
// request's few rows fill the GPU; the parts' lists are then merged.
#pragma once

#include <cfloat>

#include "candidates.cuh"

namespace ddtree::tree {

constexpr int kThreadKeys = 16;
constexpr int kBlockKeys = kThreads * kThreadKeys;
static_assert(kMaxBudget <= kThreads);

using ThreadKeys = Key[kThreadKeys];

// In a fixed order, so that every rank of a server gets the same bits.
template <typename Fold>
__device__ __forceinline__ float fold_block(float value, Fold fold) {
  __shared__ float of_warp[kThreads / kWarpSize];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = fold(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp) value = fold(value, of_warp[warp]);
  __syncthreads();
  return value;
}

template <int kCount>
__device__ __forceinline__ float block_log_sum_exp(const float (&values)[kCount]) {
  float top = -FLT_MAX;  // finite, so that a row of -inf gives -inf and not NaN
#pragma unroll
  for (int i = 0; i < kCount; ++i) top = fmaxf(top, values[i]);
  top = fold_block(top, [](float a, float b) { return fmaxf(a, b); });
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum += expf(values[i] - top);
  return top + logf(fold_block(sum, [](float a, float b) { return a + b; }));
}

__device__ __forceinline__ int count_above(const Key* keys, int count, Key key) {
  int above = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) above += keys[i] > key;
  return above;
}

// The k-th best of the threads' own best keys bounds the k-th best of all from below. Few keys
// pass that bar, so they can be ranked by counting.
__device__ __forceinline__ void write_best(const ThreadKeys& keys, int k, Key* out) {
  __shared__ Key leaders[kThreads], passed[kBlockKeys], bar;
  __shared__ int passed_count;
  const int thread = threadIdx.x;

  Key leader = kNoKey;
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) leader = keys[i] > leader ? keys[i] : leader;
  leaders[thread] = leader;
  if (thread == 0) {
    bar = kNoKey + 1;
    passed_count = 0;
  }
  __syncthreads();

  if (leader != kNoKey && count_above(leaders, kThreads, leader) == k - 1) bar = leader;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    if (keys[i] >= bar) passed[atomicAdd(&passed_count, 1)] = keys[i];
  }
  __syncthreads();

  for (int i = thread; i < passed_count; i += kThreads) {
    const int rank = count_above(passed, passed_count, passed[i]);
    if (rank < k) out[rank] = passed[i];
  }
  if (passed_count <= thread && thread < k) out[thread] = kNoKey;
}

// NaN counts as -inf, +inf as the largest float, and -0 as 0.
__device__ __forceinline__ float tidy(float logit) {
  return logit != logit ? -INFINITY : fminf(logit, FLT_MAX) + 0.0f;
}

// Grid (rows, parts).
template <typename Logit>
__global__ void __launch_bounds__(kThreads)
    ddtree_select(const Logit* logits, int64_t row_stride, int vocab, int first_token, Lists out) {
  const int row = blockIdx.x, part = blockIdx.y;
  float values[kThreadKeys];
  ThreadKeys keys;
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    // Neighbours go to different threads: frequent tokens have neighbouring ids.
    const int column = part * kBlockKeys + i * kThreads + threadIdx.x;
    const bool exists = column < vocab;
    values[i] = exists ? tidy(static_cast<float>(logits[row * row_stride + column])) : -INFINITY;
    keys[i] = exists ? make_key(values[i], first_token + column) : kNoKey;
  }
  const float lse = block_log_sum_exp(values);
  if (threadIdx.x == 0) out.set_lse(part, row, lse);
  write_best(keys, out.length, out.keys(part, row));
}

__host__ __device__ constexpr int lists_per_block(int length) {
  return kBlockKeys / length < kThreads ? kBlockKeys / length : kThreads;
}

// Grid (rows, out.parts).
__global__ void __launch_bounds__(kThreads) ddtree_merge(Lists in, Lists out) {
  const int row = blockIdx.x, part = blockIdx.y, thread = threadIdx.x;
  const int most = lists_per_block(in.length), first = part * most;
  const int lists = in.parts - first < most ? in.parts - first : most;
  ThreadKeys keys;
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    // The lists' heads come first, so that they become different threads' leaders.
    const int at = i * kThreads + thread, rank = at / lists;
    keys[i] = rank < in.length ? in.keys(first + at % lists, row)[rank] : kNoKey;
  }
  const float values[] = {thread < lists ? in.lse(first + thread, row) : -INFINITY};
  const float lse = block_log_sum_exp(values);
  if (thread == 0) out.set_lse(part, row, lse);
  write_best(keys, out.length, out.keys(part, row));
}

}  // namespace ddtree::tree
