// A slice of the dimensions of all of a block's queries, held as fp16 in one warp's registers,
// and their product with a tile of fp8 keys. Lanes take whole chunks, as in queries.cuh.
#pragma once

#include "../../split/fp16_row.cuh"
#include "../../split/softmax.cuh"
#include "../addresses.cuh"
#include "pipeline.cuh"

namespace ddtree::verify::mma {

template <typename V, int kGroups, int kSlices>
class Fp8Queries {
 public:
  // A lane's chunks of a key. The last one is rope, and a slice that runs past it repeats it.
  static constexpr int kLastChunk = V::kRowChunks / 4 - 1;
  static constexpr int kChunks = ceil_div(kLastChunk + 1, kSlices);
  static_assert(V::Head::kRopeDim == 4 * V::kChunkDims);

  __device__ __forceinline__ Fp8Queries(const Params& p, int request, int slice, int first_row,
                                        const Lane& lane) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      load_row(p, request, slice, first_row + 8 * i + lane.row, lane, i / 2, i % 2);
    }
  }

  // Adds this lane's chunk of the slice.
  __device__ __forceinline__ void multiply(Stage<V>& stage, int slice, int chunk, const Lane& lane,
                                           Scores<kTileKeys> (&products)[kGroups]) const {
    const int column =
        4 * (is_repeat(slice, chunk) ? kLastChunk : kChunks * slice + chunk) + lane.pair;
    const uint4 early = stage.key(lane.row)[column], late = stage.key(8 + lane.row)[column];
    const uint32_t stored[2][4] = {{early.x, early.y, early.z, early.w},
                                   {late.x, late.y, late.z, late.w}};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int step = 4 * chunk + i / 2;
      const uint2 keys = widen_fp8(stored[i % 2][i / 2]);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint32_t *upper = words_[group][0] + 2 * step, *lower = words_[group][1] + 2 * step;
        ptx::mma<half>(products[group].fragments[i % 2], {upper[0], lower[0], upper[1], lower[1]},
                       keys.x, keys.y);
      }
    }
  }

  float scales[kGroups][2];  // from products to scores

 private:
  static constexpr int kWords = 8 * kChunks;

  static __device__ __forceinline__ bool is_repeat(int slice, int chunk) {
    return kChunks * (kSlices - 1) + chunk > kLastChunk && slice == kSlices - 1;
  }

  __device__ __forceinline__ void load_row(const Params& p, int request, int slice, int row,
                                           const Lane& lane, int group, int r) {
    const uint4* latent = query_address(p, p.q_latent, request, min(row, p.rows - 1));
    const uint4* rope = query_address(p, p.q_rope, request, min(row, p.rows - 1));
    uint32_t (&words)[kWords] = words_[group][r];
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const bool is_rope = kChunks * (kSlices - 1) + i / 2 >= kLastChunk && slice == kSlices - 1;
      const uint4* chunks = is_rope ? rope : latent + 8 * (kChunks * slice + i / 2);
      const uint4 eight = is_repeat(slice, i / 2) ? uint4{} : __ldg(chunks + 2 * lane.pair + i % 2);
      words[4 * i] = eight.x, words[4 * i + 1] = eight.y;
      words[4 * i + 2] = eight.z, words[4 * i + 3] = eight.w;
    }
    scales[group][r] = p.score_scale;
    if constexpr (std::is_same_v<typename V::Query, bf16>) {
      scales[group][r] *= rescale_to_fp16(words);
    } else {
      const uint32_t keep = static_cast<uint32_t>((row - p.rows) >> 31);  // see queries.cuh
#pragma unroll
      for (uint32_t& word : words) word &= keep;
    }
  }

  uint32_t words_[kGroups][2][kWords];
};

}  // namespace ddtree::verify::mma
