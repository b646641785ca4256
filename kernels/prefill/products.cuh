// A warp's two products with a tile: its queries by the keys, and its weights by the values.
#pragma once

#include "../split/softmax.cuh"
#include "stage.cuh"

namespace ddtree::prefill {

using split::Lane;
using TileScores = split::Scores<kTileKeys>;
using Weights = uint4[kTileKeys / 16][kWarpTiles];  // MMA A fragments, for each sixteen keys

template <typename T>
class Queries {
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
        const uint16_t* q = p.q.at(work.first_token + row, blockIdx.x);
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
    const int lane = threadIdx.x % ptx::kWarpSize;
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      uint4 q[kWarpTiles];
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        q[tile] = step < kHeldSteps ? held_[step][tile]
                                    : memory.queries[step - kHeldSteps][tile][threadIdx.x];
      }
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16) {
        const uint4 m =
            ptx::load_matrices(&keys[key + lane / 16 * 8 + lane % 8][2 * step + lane / 8 % 2]);
#pragma unroll
        for (int tile = 0; tile < kWarpTiles; ++tile) {
          ptx::mma<T>(scores[tile].fragments[key / 8], q[tile], m.x, m.y);
          ptx::mma<T>(scores[tile].fragments[key / 8 + 1], q[tile], m.z, m.w);
        }
      }
    }
  }

 private:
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

  __device__ __forceinline__ void add(const Weights& weights, const ValueTile& values) {
    const int lane = threadIdx.x % ptx::kWarpSize;
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
#pragma unroll
      for (int chunk = 0; chunk < kValueDim / kChunkDims; chunk += 2) {
        const uint4 m = ptx::load_matrices<true>(&values[16 * step + lane % 16][chunk + lane / 16]);
#pragma unroll
        for (int tile = 0; tile < kWarpTiles; ++tile) {
          ptx::mma<T>(sums_[tile][chunk], weights[step][tile], m.x, m.y);
          ptx::mma<T>(sums_[tile][chunk + 1], weights[step][tile], m.z, m.w);
        }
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
