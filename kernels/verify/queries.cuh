// Sixteen rows of queries, held in one warp's registers, and their product with a tile of keys.
//
// A dot product does not care in which order it meets the dimensions. So each lane takes whole
// 16-byte chunks of a key, and the same dimensions of its queries, and every load is 16 bytes.
#pragma once

#include "pipeline.cuh"

namespace ddtree::verify {

// The part of one row of queries that a lane holds, in global memory.
template <typename V>
class QueryRow {
 public:
  static constexpr int kLoads = kKeyDim / 8 / 4;  // eight values a load, four lanes a row

  __device__ __forceinline__ QueryRow(const Params& p, int request, int row, const Lane& lane) {
    const int64_t token = int64_t{request} * p.nodes + row / p.heads;
    const auto start = [&](const QueryPart& q) {
      const int64_t offset = token * q.token_stride + row % p.heads * q.head_stride;
      return reinterpret_cast<const uint4*>(q.data + offset) + lane.pair * kLoadsPerChunk;
    };
    latent_ = start(p.q_latent);
    rope_ = start(p.q_rope);
  }

  __device__ __forceinline__ uint4 load(int i) const {
    const int at = i / kLoadsPerChunk * 4 * kLoadsPerChunk + i % kLoadsPerChunk;
    return __ldg(at < kLatentDim / 8 ? latent_ + at : rope_ + (at - kLatentDim / 8));
  }

  // bf16 has more range than fp16. Divided by this power of two, the row just fits in fp16.
  __device__ __forceinline__ float fp16_divisor() const {
    uint32_t peaks = 0;
#pragma unroll 9  // unrolled whole, it keeps the row in registers and spills
    for (int i = 0; i < kLoads; ++i) {
      const uint4 eight = load(i);
      const uint32_t words[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
      for (const uint32_t word : words) peaks = __vmaxu2(peaks, word & 0x7fff7fffu);
    }
    uint32_t peak = max(peaks >> 16, peaks & 0xffffu);
    peak = max(peak, __shfl_xor_sync(ptx::kAllLanes, peak, 1));
    peak = max(peak, __shfl_xor_sync(ptx::kAllLanes, peak, 2));
    const uint32_t exponent = max(peak >> 7, 64u);  // the floor keeps 1 / divisor finite
    return __uint_as_float((exponent - 14) << 23);
  }

 private:
  static constexpr int kLoadsPerChunk = V::kChunkDims / 8;
  const uint4 *latent_, *rope_;
};

template <typename V>
class Queries {
 public:
  // Loads this lane's row r (0 or 1). Returns the factor that turns its products into scores.
  __device__ __forceinline__ float load(const Params& p, int request, int r, int row,
                                        const Lane& lane) {
    constexpr bool kNarrows = !std::is_same_v<typename V::Query, typename V::Operand>;
    const QueryRow<V> source(p, request, min(row, p.rows - 1), lane);
    const float divisor = kNarrows ? source.fp16_divisor() : 1.0f;
    const float factor = __uint_as_float((254u << 23) - __float_as_uint(divisor));  // 1 / divisor
    // Zeroing rows past the end also gives each word a register of its own. Without that, the
    // compiler leaves them where they were loaded and moves all of them again for every tile.
    const uint32_t keep = static_cast<uint32_t>((row - p.rows) >> 31);
#pragma unroll
    for (int i = 0; i < QueryRow<V>::kLoads; ++i) {
      const uint4 eight = source.load(i);
      const uint32_t words[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const float2 pair = unpack<bf16>(words[w]);
        words_[r][4 * i + w] =
            kNarrows ? pack<half>(pair.x * factor, pair.y * factor) : words[w] & keep;
      }
    }
    return p.score_scale * divisor;
  }

  // products[h] is the MMA C fragment for keys 8h to 8h + 7. Calls `near_end` on the way.
  template <typename Callback>
  __device__ __forceinline__ void multiply(Stage<V>& stage, const Lane& lane,
                                           float (&products)[2][4], Callback near_end) const {
    // Independent sums hide the latency of an MMA. With fp8, the conversions do some of that.
    constexpr int kChains = V::kFp8 ? 2 : 3;
    constexpr int kStepsPerChunk = V::kChunkDims / 4;
    float sums[kChains][2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < V::kRowChunks / 4; ++chunk) {
      if (chunk == V::kRowChunks / 4 - 1) near_end();
      uint2 keys[2][kStepsPerChunk];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        to_operands(stage.key(8 * h + lane.row)[4 * chunk + lane.pair], keys[h]);
      }
#pragma unroll
      for (int i = 0; i < kStepsPerChunk; ++i) {
        const int step = chunk * kStepsPerChunk + i;
        const uint4 queries = {words_[0][2 * step], words_[1][2 * step], words_[0][2 * step + 1],
                               words_[1][2 * step + 1]};
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          ptx::mma<typename V::Operand>(sums[step % kChains][h], queries, keys[h][i].x,
                                        keys[h][i].y);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      products[i / 4][i % 4] = sums[0][i / 4][i % 4];
#pragma unroll
      for (int c = 1; c < kChains; ++c) products[i / 4][i % 4] += sums[c][i / 4][i % 4];
    }
  }

 private:
  static __device__ __forceinline__ void to_operands(const uint4 chunk,
                                                     uint2 (&steps)[V::kChunkDims / 4]) {
    if constexpr (V::kFp8) {
      steps[0] = widen_fp8(chunk.x);
      steps[1] = widen_fp8(chunk.y);
      steps[2] = widen_fp8(chunk.z);
      steps[3] = widen_fp8(chunk.w);
    } else {
      steps[0] = {chunk.x, chunk.y};
      steps[1] = {chunk.z, chunk.w};
    }
  }

  uint32_t words_[2][4 * QueryRow<V>::kLoads];
};

}  // namespace ddtree::verify
