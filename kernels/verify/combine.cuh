// Merges the pieces of split requests.
//
// Each boundary between partitions owns a fixed number of warps and lends them to the request
// that it cuts. So a request gets warps in proportion to its splits, and a whole one gets none.
#pragma once

#include <cmath>

#include "../ptx.cuh"
#include "params.cuh"

namespace ddtree::verify {

constexpr int kCombineWarps = 4;
constexpr int kCombineBlockRows = 8;  // a boundary gets one block for this many rows
constexpr int kColumnDims = 8;        // one 16-byte load
constexpr int kRowColumns = kLatentDim / kColumnDims;
constexpr int kLoadsInFlight = 8;

// One column of one row, summed over some of the splits.
template <typename T>
struct Merge {
  float reference = kNoScore;
  float sum = 0.0f;
  float values[kColumnDims] = {};

  __device__ __forceinline__ void rebase(float higher) {
    const float factor = ptx::exp2(reference - higher);
    reference = higher;
    sum *= factor;
#pragma unroll
    for (float& value : values) value *= factor;
  }

  __device__ __forceinline__ void add(const uint4& column, float log_sum) {
    const float weight = ptx::exp2(log_sum - reference);
    const uint32_t words[] = {column.x, column.y, column.z, column.w};
    sum += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<T>(words[i]);
      values[2 * i] += weight * pair.x;
      values[2 * i + 1] += weight * pair.y;
    }
  }

  // Sums over the lanes that lie a multiple of `stride` apart.
  __device__ __forceinline__ void reduce(int stride) {
    float highest = reference;
    for (int step = stride; step < ptx::kWarpSize; step *= 2) {
      highest = fmaxf(highest, __shfl_xor_sync(ptx::kAllLanes, highest, step));
    }
    rebase(highest);
    for (int step = stride; step < ptx::kWarpSize; step *= 2) {
      sum += __shfl_xor_sync(ptx::kAllLanes, sum, step);
#pragma unroll
      for (float& value : values) value += __shfl_xor_sync(ptx::kAllLanes, value, step);
    }
  }

  __device__ __forceinline__ uint4 result() const {
    const float inverse = sum == 0.0f ? 0.0f : __fdividef(1.0f, sum);
    const auto word = [&](int i) { return pack<T>(values[i] * inverse, values[i + 1] * inverse); };
    return {word(0), word(2), word(4), word(6)};
  }
};

// Adds splits `first`, `first + stride` and so on, with all of their loads in flight together.
template <typename T>
__device__ __forceinline__ void add_splits(Merge<T>& merge, const Params& p, const Piece& piece,
                                           int column, int first, int stride) {
  uint4 columns[kLoadsInFlight] = {};
  float log_sums[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const int split = first + i * stride;
    const int64_t first_row =
        int64_t{partial_index(piece.first_partition + split, split == 0)} * p.rows;
    log_sums[i] = -INFINITY;
    if (split < piece.splits) {
      columns[i] = reinterpret_cast<const uint4*>(p.partial_out)[first_row * kRowColumns + column];
      log_sums[i] = p.partial_log_sum[first_row + column / kRowColumns];
    }
  }
  float highest = merge.reference;
#pragma unroll
  for (const float log_sum : log_sums) highest = fmaxf(highest, log_sum);
  merge.rebase(highest);
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) merge.add(columns[i], log_sums[i]);
}

template <typename T>
__global__ void __launch_bounds__(kCombineWarps* ptx::kWarpSize)
    ddtree_combine(const __grid_constant__ Params p) {
  const int partition = blockIdx.y + 1;
  const Piece piece = p.plan[partition];
  // Idle blocks wait too: later kernels take this one's end to mean that all outputs are written.
  ptx::wait_for_previous_kernel();
  if (piece.begin == 0) return;

  int split_lanes = 1;
  while (split_lanes < ptx::kWarpSize && split_lanes * kLoadsInFlight < piece.splits) {
    split_lanes *= 2;
  }
  const int warp_columns = ptx::kWarpSize / split_lanes;
  const int lane = threadIdx.x % ptx::kWarpSize;
  const int boundary = partition - piece.first_partition - 1;
  const int warp =
      (boundary * gridDim.x + blockIdx.x) * kCombineWarps + threadIdx.x / ptx::kWarpSize;
  const int warps = (piece.splits - 1) * gridDim.x * kCombineWarps;
  const int columns = p.rows * kRowColumns;
  uint4* out = reinterpret_cast<uint4*>(p.out) + int64_t{piece.request} * columns;

  for (int first = warp * warp_columns; first < columns; first += warps * warp_columns) {
    const int column = first + lane % warp_columns;
    Merge<T> merge;
    for (int split = 0; split < piece.splits; split += split_lanes * kLoadsInFlight) {
      add_splits(merge, p, piece, column, split + lane / warp_columns, split_lanes);
    }
    merge.reduce(warp_columns);
    if (lane < warp_columns) out[column] = merge.result();
  }
}

}  // namespace ddtree::verify
