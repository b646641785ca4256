// The arithmetic of merging partial outputs, eight dimensions at a time.
#pragma once

#include <cmath>

#include "params.cuh"

namespace ddtree::split {

constexpr int kColumnDims = 8;  // one 16-byte load
template <typename Head>
constexpr int kRowColumns = Head::kValueDim / kColumnDims;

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

  __device__ __forceinline__ void add(const uint4& column, float lse) {
    const float weight = ptx::exp2(lse - reference);
    const uint32_t words[] = {column.x, column.y, column.z, column.w};
    sum += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<T>(words[i]);
      values[2 * i] += weight * pair.x;
      values[2 * i + 1] += weight * pair.y;
    }
  }

  __device__ __forceinline__ void add(Merge other) {
    rebase(fmaxf(reference, other.reference));
    other.rebase(reference);
    sum += other.sum;
#pragma unroll
    for (int i = 0; i < kColumnDims; ++i) values[i] += other.values[i];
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

  __device__ __forceinline__ float lse() const { return reference + __log2f(sum); }
  __device__ __forceinline__ float natural_lse() const { return lse() * kLn2; }
};

// One column of some splits, with all of their loads in flight together.
template <typename Head, int kLoads>
class Fetched {
  static_assert(Head::kValueDim % kColumnDims == 0);

 public:
  // Of splits `first`, `first + stride` and so on.
  __device__ __forceinline__ void load(const Params& p, const Piece& piece, int column, int first,
                                       int stride) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int split = first + i * stride;
      const int64_t first_row =
          int64_t{partial_index(piece.first_partition + split, split == 0)} * p.rows;
      columns_[i] = {};
      lses_[i] = -INFINITY;
      if (split < piece.splits) {
        const uint4* partial = reinterpret_cast<const uint4*>(p.partial_out);
        columns_[i] = partial[first_row * kRowColumns<Head> + column];
        lses_[i] = p.partial_lse[first_row + column / kRowColumns<Head>];
      }
    }
  }

  template <typename T>
  __device__ __forceinline__ void add_to(Merge<T>& merge) const {
    float highest = merge.reference;
#pragma unroll
    for (const float lse : lses_) highest = fmaxf(highest, lse);
    merge.rebase(highest);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) merge.add(columns_[i], lses_[i]);
  }

 private:
  uint4 columns_[kLoads];
  float lses_[kLoads];
};

}  // namespace ddtree::split
