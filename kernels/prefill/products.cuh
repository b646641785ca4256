// A warp's two products with a tile: its queries by the keys, and its weights by the values.
#pragma once

#include "../split/softmax.cuh"
#include "stage.cuh"

namespace ddtree::prefill {

using split::Lane;
using TileScores = split::Scores<kTileKeys>;

template <typename T>
class Queries {
  static constexpr int kKeyChunks = std::extent_v<KeyTile, 1>;
  static constexpr int kHeldSteps = kKeySteps - kSharedSteps;

 public:
  // Rows past the block's last query repeat it.
  __device__ __forceinline__ Queries(const Params& p, const Work& work, int first_row,
                                     Memory& memory) {
    const Lane lane;
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      const auto pairs_of = [&](int r) {
        const int row = min(first_row + 16 * tile + lane.row + 8 * r, work.tokens - 1);
        const uint4* q = p.q.at(work.first_token + row, blockIdx.x, 0);
        return reinterpret_cast<const uint32_t*>(q) + lane.pair;
      };
      const uint32_t *upper = pairs_of(0), *lower = pairs_of(1);
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        const uint4 fragment = {__ldg(upper + 8 * step), __ldg(lower + 8 * step),
                                __ldg(upper + 8 * step + 4), __ldg(lower + 8 * step + 4)};
        if (step < kHeldSteps) {
          held_[step][tile] = fragment;
        } else {
          memory.queries[step - kHeldSteps][tile][threadIdx.x] = fragment;
        }
      }
    }
  }

  __device__ __forceinline__ void score(const Memory& memory, const KeyTile& keys,
                                        TileScores (&scores)[kWarpTiles]) const {
    const int lane = ptx::lane_index();
    const uint4* own = &keys[lane / 16 * 8 + lane % 8][lane / 8 % 2];  // for `ldmatrix`
#pragma unroll
    for (int step = 0; step < kSharedSteps; ++step) {
      const auto& both = memory.queries[step];
      const uint4 q[kWarpTiles] = {both[0][threadIdx.x], both[1][threadIdx.x]};
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16) {
        multiply(q, own, kHeldSteps + step, key, scores);
      }
    }
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
#pragma unroll
      for (int step = 0; step < kHeldSteps; ++step) multiply(held_[step], own, step, key, scores);
    }
  }

 private:
  // Sixteen dimensions of the sixteen keys from `key` on.
  static __device__ __forceinline__ void multiply(const uint4 (&q)[kWarpTiles], const uint4* own,
                                                  int step, int key,
                                                  TileScores (&scores)[kWarpTiles]) {
    const uint4 m = ptx::load_matrices(own + key * kKeyChunks + 2 * step);
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      ptx::mma<T>(scores[tile].fragments[key / 8], q[tile], m.x, m.y);
      ptx::mma<T>(scores[tile].fragments[key / 8 + 1], q[tile], m.z, m.w);
    }
  }

  uint4 held_[kHeldSteps][kWarpTiles];
};

template <typename T>
class Outputs {
 public:
  __device__ __forceinline__ void rescale(int tile, const float (&factors)[2]) {
#pragma unroll
    for (float (&sums)[4] : sums_[tile]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] *= factors[i / 2];
    }
  }

  // Adds the sixteen keys from 16 * `step` on.
  __device__ __forceinline__ void add(const TileScores (&weights)[kWarpTiles],
                                      const ValueTile& values, int step) {
    const int lane = threadIdx.x % ptx::kWarpSize;
#pragma unroll
    for (int chunk = 0; chunk < kValueDim / kChunkDims; chunk += 2) {
      const uint4 m = ptx::load_matrices<true>(&values[16 * step + lane % 16][chunk + lane / 16]);
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const uint4 operand = weights[tile].template operand<T>(step);
        ptx::mma<T>(sums_[tile][chunk], operand, m.x, m.y);
        ptx::mma<T>(sums_[tile][chunk + 1], operand, m.z, m.w);
      }
    }
  }

  // Writes this lane's part of its row r of a tile.
  __device__ __forceinline__ void store(int tile, int r, float factor, uint16_t* row) const {
    uint32_t* pairs = reinterpret_cast<uint32_t*>(row) + Lane{}.pair;
#pragma unroll
    for (int chunk = 0; chunk < kValueDim / kChunkDims; ++chunk) {
      const float* sums = sums_[tile][chunk] + 2 * r;
      pairs[4 * chunk] = pack<T>(sums[0] * factor, sums[1] * factor);
    }
  }

 private:
  float sums_[kWarpTiles][kValueDim / kChunkDims][4] = {};
};

}  // namespace ddtree::prefill
