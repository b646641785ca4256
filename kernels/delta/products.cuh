// A warp's products of queries and keys, with each other and with the state.
//
// A lane takes eight neighbouring dimensions of every 32, on both sides of an MMA, so that all
// its loads are whole.
#pragma once

#include "params.cuh"

namespace ddtree::delta {

constexpr int kChunks = kKeyDim / 8;
constexpr int kLaneChunks = kChunks / 4;
constexpr int kTileVectors = 16;

// A query or a key in 16 bits, padded against bank conflicts.
struct Vector {
  uint4 chunks[kChunks + 4];

  __device__ __forceinline__ const uint4& of_lane(int chunk) const {
    return chunks[4 * chunk + ptx::lane_index() % 4];
  }
};

// The four lanes that share the vector all get it.
template <typename T>
__device__ __forceinline__ float squared_length(const Vector& vector) {
  float sums[4] = {};
#pragma unroll
  for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
    const uint4 eight = vector.of_lane(chunk);
    const uint32_t words[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<T>(words[i]);
      sums[i] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, sums[i]));
    }
  }
  float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  sum += __shfl_xor_sync(ptx::kAllLanes, sum, 1);
  return sum + __shfl_xor_sync(ptx::kAllLanes, sum, 2);
}

// A lane has sums i = 0 to 3 of a tile of sixteen vectors by eight columns.
__device__ __forceinline__ int tile_vector(int i) { return ptx::lane_index() / 4 + i / 2 * 8; }
__device__ __forceinline__ int tile_column(int i) { return ptx::lane_index() % 4 * 2 + i % 2; }

// Adds the product of the vectors from `first` on with a lane's `columns`.
template <typename T>
__device__ __forceinline__ void multiply(float (&sums)[4], const Vector* vectors, int first,
                                         int count, const uint4 (&columns)[kLaneChunks]) {
#pragma unroll
  for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
    const uint4 upper = vectors[min(first + tile_vector(0), count - 1)].of_lane(chunk);
    const uint4 lower = vectors[min(first + tile_vector(2), count - 1)].of_lane(chunk);
    const uint4& column = columns[chunk];
    ptx::mma<T>(sums, {upper.x, lower.x, upper.y, lower.y}, column.x, column.y);
    ptx::mma<T>(sums, {upper.z, lower.z, upper.w, lower.w}, column.z, column.w);
  }
}

// Eight rows of a state. Three terms of 16 bits keep all of float32's precision.
template <typename T>
class StateRows {
 public:
  __device__ __forceinline__ void load(const Floats& states, int64_t first) {
    const int lane = ptx::lane_index();
    float4 fours[2 * kLaneChunks];
    states.load(fours, first + lane / 4 * kKeyDim + lane % 4 * 8,
                [](int i) { return i / 2 * 32 + i % 2 * 4; });
#pragma unroll
    for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
      float4 &low = fours[2 * chunk], &high = fours[2 * chunk + 1];
#pragma unroll
      for (auto& term : terms_) {
        term[chunk] = {take(low.x, low.y), take(low.z, low.w), take(high.x, high.y),
                       take(high.z, high.w)};
      }
    }
  }

  __device__ __forceinline__ void multiply_into(float (&sums)[4], const Vector* vectors, int first,
                                                int count) const {
    float parts[kTerms][4] = {};
#pragma unroll
    for (int t = 0; t < kTerms; ++t) multiply<T>(parts[t], vectors, first, count, terms_[t]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = parts[0][i] + (parts[1][i] + parts[2][i]);
  }

 private:
  static constexpr int kTerms = 3;

  // Rounds two values to 16 bits, and leaves them what that lost.
  static __device__ __forceinline__ uint32_t take(float& low, float& high) {
    const uint32_t pair = pack<T>(low, high);
    const float2 taken = unpack<T>(pair);
    low -= taken.x;
    high -= taken.y;
    return pair;
  }

  uint4 terms_[kTerms][kLaneChunks];
};

}  // namespace ddtree::delta
