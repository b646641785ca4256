// A warp's two products with a tile of a stage: its queries by the keys, and its weights by the
// values.
#pragma once

#include "../split/fp16_row.cuh"
#include "../split/softmax.cuh"
#include "../split/span.cuh"
#include "stage.cuh"

namespace ddtree::gqa {

// A lane has four of each span's dimensions, as two pairs. This is the first of pair `half`.
template <typename V>
__device__ __forceinline__ int span_dim(const Lane& lane, int half) {
  return V::kFp8 ? 4 * lane.pair + 2 * half : 2 * lane.pair + 8 * half;
}

template <typename V>
class Queries {
 public:
  __device__ __forceinline__ Queries(const Params& p, int request, const Rows& rows,
                                     int first_row) {
    const Lane lane;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = min(first_row + lane.row + 8 * r, p.nodes * p.group - 1);
      const int64_t token = int64_t{request} * p.nodes + row / p.group;
      const uint16_t* q = p.q.data + token * p.q.token_stride + rows.head(p, row) * p.q.head_stride;
#pragma unroll
      for (int i = 0; i < 2 * kSpans; ++i) {
        const uint16_t* pair = q + i / 2 * kSpanDims + span_dim<V>(lane, i % 2);
        words_[r][i] = __ldg(reinterpret_cast<const uint32_t*>(pair));
      }
      scales_[r] = p.score_scale;
      if constexpr (!std::is_same_v<typename V::Operand, typename V::Query>) {
        scales_[r] *= rescale_to_fp16(words_[r]);
      }
    }
  }

  __device__ __forceinline__ Scores<V::kTileKeys> score(Matrix<V>& keys, int first) const {
    const int lane = ptx::lane_index();
    Scores<V::kTileKeys> scores = {};
#pragma unroll
    for (int chunk = 0; chunk < V::kRowChunks; chunk += 2) {
#pragma unroll
      for (int step = 0; step < V::kTileKeys / 16; ++step) {
        const uint4* row = keys.at(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2);
        const uint4 m = ptx::load_matrices(row + (first + 16 * step) * V::kRowChunks);
        multiply(scores.fragments[2 * step], chunk, m.x, m.y);
        multiply(scores.fragments[2 * step + 1], chunk, m.z, m.w);
      }
    }
    scores.scale(scales_);
    return scores;
  }

 private:
  static constexpr int kSpans = V::kDim / kSpanDims;

  // With two neighbouring chunks of eight keys.
  __device__ __forceinline__ void multiply(float (&sums)[4], int chunk, uint32_t low,
                                           uint32_t high) const {
    const auto add = [&](int span, uint2 keys) {
      const uint32_t *upper = words_[0] + 2 * span, *lower = words_[1] + 2 * span;
      ptx::mma<typename V::Operand>(sums, {upper[0], lower[0], upper[1], lower[1]}, keys.x, keys.y);
    };
    if constexpr (V::kFp8) {
      add(chunk, widen_fp8(low));
      add(chunk + 1, widen_fp8(high));
    } else {
      add(chunk / 2, {low, high});
    }
  }

  uint32_t words_[2][2 * kSpans];
  float scales_[2];
};

template <typename V>
class Outputs {
 public:
  __device__ __forceinline__ void rescale(const float (&factors)[2]) {
#pragma unroll
    for (Span& span : spans_) {
#pragma unroll
      for (int i = 0; i < 8; ++i) span[i / 4][i % 4] *= factors[i / 2 % 2];
    }
  }

  __device__ __forceinline__ void add(const Scores<V::kTileKeys>& weights, Matrix<V>& values,
                                      int first) {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int step = 0; step < V::kTileKeys / 16; ++step) {
      const uint4 operand = weights.template operand<typename V::Operand>(step);
#pragma unroll
      for (int chunk = 0; chunk < V::kRowChunks; chunk += 2) {
        const uint4* row = values.at(lane % 16, chunk + lane / 16);
        const uint4 m = ptx::load_matrices<true>(row + (first + 16 * step) * V::kRowChunks);
        multiply(chunk, operand, m.x, m.y);
        multiply(chunk + 1, operand, m.z, m.w);
      }
    }
  }

  // Writes this lane's part of its row r.
  __device__ __forceinline__ void store(int r, float factor, uint4* row) const {
    const Lane lane;
#pragma unroll
    for (int i = 0; i < 2 * V::kDim / kSpanDims; ++i) {
      const Span& span = spans_[i / 2];
      const float low = V::kFp8 ? span[0][2 * r + i % 2] : span[i % 2][2 * r];
      const float high = V::kFp8 ? span[1][2 * r + i % 2] : span[i % 2][2 * r + 1];
      reinterpret_cast<uint32_t*>(row)[(i / 2 * kSpanDims + span_dim<V>(lane, i % 2)) / 2] =
          pack<typename V::Query>(low * factor, high * factor);
    }
  }

 private:
  // With one chunk of the first eight keys, and of the next eight.
  __device__ __forceinline__ void multiply(int chunk, const uint4& weights, uint32_t early,
                                           uint32_t late) {
    if constexpr (V::kFp8) {
      const uint2 first = widen_fp8(__byte_perm(early, 0, 0x3120));
      const uint2 second = widen_fp8(__byte_perm(late, 0, 0x3120));
      ptx::mma<half>(spans_[chunk][0], weights, first.x, second.x);
      ptx::mma<half>(spans_[chunk][1], weights, first.y, second.y);
    } else {
      ptx::mma<typename V::Query>(spans_[chunk / 2][chunk % 2], weights, early, late);
    }
  }

  Span spans_[V::kDim / kSpanDims] = {};
};

}  // namespace ddtree::gqa
