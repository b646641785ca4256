// Sixteen rows of queries, held in one warp's registers, and their product with a tile of keys.
//
// A dot product does not care in which order it meets the dimensions. So each lane takes whole
// 16-byte chunks of a key, and the same dimensions of its queries, and every load is 16 bytes.
#pragma once

#include "../addresses.cuh"
#include "pipeline.cuh"

namespace ddtree::verify::mma {

template <typename V>
class Queries {
 public:
  __device__ __forceinline__ Queries(const Params& p, int request, int first_row,
                                     const Lane& lane) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + lane.row + 8 * r;
      const uint4* latent = query_address(p, p.q_latent, request, min(row, p.rows - 1)) + lane.pair;
      const uint4* rope = query_address(p, p.q_rope, request, min(row, p.rows - 1)) + lane.pair;
      // Zeroing rows past the end also gives each word a register of its own. Without that, the
      // compiler leaves them where they were loaded and moves all of them again for every tile.
      const uint32_t keep = static_cast<uint32_t>((row - p.rows) >> 31);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint4 eight =
            __ldg(i < kLatentLoads ? latent + 4 * i : rope + 4 * (i - kLatentLoads));
        words_[r][i] = {eight.x & keep, eight.y & keep, eight.z & keep, eight.w & keep};
      }
    }
  }

  // products[h] is the MMA C fragment for keys 8h to 8h + 7. Calls `midway` on the way.
  template <typename Callback>
  __device__ __forceinline__ void multiply(Stage<V>& stage, const Lane& lane,
                                           float (&products)[2][4], Callback midway) const {
    constexpr int kChains = 3;  // independent sums hide the latency of an MMA
    float sums[kChains][2][4] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint4 keys[] = {stage.key(lane.row)[4 * i + lane.pair],
                            stage.key(8 + lane.row)[4 * i + lane.pair]};
      if (i == kLoads / 2) midway();
      const uint4 &upper = words_[0][i], &lower = words_[1][i];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        ptx::mma<typename V::Operand>(sums[2 * i % kChains][h],
                                      {upper.x, lower.x, upper.y, lower.y}, keys[h].x, keys[h].y);
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        ptx::mma<typename V::Operand>(sums[(2 * i + 1) % kChains][h],
                                      {upper.z, lower.z, upper.w, lower.w}, keys[h].z, keys[h].w);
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
  // Eight values a load, and four lanes a row.
  static constexpr int kLoads = V::Head::kKeyDim / 32, kLatentLoads = V::Head::kValueDim / 32;
  uint4 words_[2][kLoads];
};

}  // namespace ddtree::verify::mma
