// Keys and values in shared memory, and the whole block's gathering of them from the pools.
#pragma once

#include "../split/addresses.cuh"
#include "params.cuh"

namespace ddtree::gqa {

// There is no room to pad the rows. So a row's chunks are permuted, and any one chunk of eight
// neighbouring keys lies in eight different banks.
template <typename V>
struct Matrix {
  uint4 chunks[V::kStageKeys][V::kRowChunks];

  __device__ __forceinline__ uint4* at(int key, int chunk) {
    const int twist = V::kRowChunks >= 8 ? key & 7 : key >> 1 & 3;
    return &chunks[key][(chunk & ~7) + ((chunk & 7) ^ twist)];
  }
};

template <typename V>
struct Stage {
  Matrix<V> keys, values;
};

// Slot numbers are fetched one stage ahead of the copies.
template <typename V>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Params& p, const Piece& piece) {
    fetch(p, piece, piece.begin);
  }

  // Starts the stage from key `first` on as one copy group, which is empty past the piece's end.
  __device__ __forceinline__ void start(const Params& p, const Piece& piece, int kv_head, int first,
                                        Stage<V>& stage) {
    if (first < piece.end) {
      const uint4 *keys[kPasses], *values[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const bool is_known = is_in_pool(p, piece, slots_[pass]);
        const auto row_in = [&](const Pool& pool) {
          const void* row = pool.data + slots_[pass].x * pool.row_bytes + kv_head * pool.head_bytes;
          return static_cast<const uint4*>(is_known ? row : &kNanRow<Head<V::kDim>>) + own();
        };
        keys[pass] = row_in(p.k);
        values[pass] = row_in(p.v);
      }
      // Queued behind these copies, it would hold back the next ones until these had landed.
      fetch(p, piece, first + V::kStageKeys);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const bool is_padding = first + key(pass) >= piece.end;
        copy(stage.keys.at(key(pass), own()), keys[pass], is_padding);
        copy(stage.values.at(key(pass), own()), values[pass], is_padding);
      }
    }
    ptx::end_copy_group();
  }

 private:
  static constexpr int kKeyLanes = V::kRowChunks < 8 ? V::kRowChunks : 8;
  static constexpr int kPassKeys = kThreads / kKeyLanes;
  static constexpr int kPasses = V::kStageKeys / kPassKeys;

  static __device__ __forceinline__ int own() { return threadIdx.x % kKeyLanes; }
  static __device__ __forceinline__ int key(int pass) {
    return pass * kPassKeys + threadIdx.x / kKeyLanes;
  }

  static __device__ __forceinline__ void copy(uint4* target, const uint4* row, bool is_padding) {
#pragma unroll
    for (int chunk = 0; chunk < V::kRowChunks; chunk += kKeyLanes) {
      ptx::copy_async(target + chunk, row + chunk, is_padding);
    }
  }

  __device__ __forceinline__ void fetch(const Params& p, const Piece& piece, int first) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      slots_[pass] = fetch_slot(p, piece, first + key(pass));
  }

  uint2 slots_[kPasses];
};

}  // namespace ddtree::gqa
