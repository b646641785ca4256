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
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const bool is_known = is_in_pool(p, piece, slots_[pass]);
        const auto copy = [&](const Pool& pool, Matrix<V>& matrix) {
          const void* row = &kNanRow<Head<V::kDim>>;
          if (is_known)
            row = pool.data + slots_[pass].x * pool.row_bytes + kv_head * pool.head_bytes;
          const int own = threadIdx.x % kKeyLanes;
#pragma unroll
          for (int chunk = 0; chunk < V::kRowChunks; chunk += kKeyLanes) {
            ptx::copy_async(matrix.at(key(pass), own) + chunk,
                            static_cast<const uint4*>(row) + own + chunk,
                            first + key(pass) >= piece.end);
          }
        };
        copy(p.k, stage.keys);
        copy(p.v, stage.values);
      }
      fetch(p, piece, first + V::kStageKeys);
    }
    ptx::end_copy_group();
  }

 private:
  static constexpr int kKeyLanes = V::kRowChunks < 8 ? V::kRowChunks : 8;
  static constexpr int kPassKeys = kThreads / kKeyLanes;
  static constexpr int kPasses = V::kStageKeys / kPassKeys;

  static __device__ __forceinline__ int key(int pass) {
    return pass * kPassKeys + threadIdx.x / kKeyLanes;
  }

  __device__ __forceinline__ void fetch(const Params& p, const Piece& piece, int first) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      slots_[pass] = fetch_slot(p, piece, first + key(pass));
  }

  uint2 slots_[kPasses];
};

}  // namespace ddtree::gqa
