// Reads a chunk of a prefix from the pool, in the model's dtype, for the product that expands it.
#pragma once

#include "params.cuh"

namespace ddtree::prefill {

constexpr int kReadThreads = 256;
constexpr int kLatentChunks = kLatentDim / kChunkDims, kRopeChunks = kRopeDim / kChunkDims;
constexpr int kKeyChunks = kLatentChunks + kRopeChunks;

struct ReadParams {
  const char* pool;
  int64_t pool_rows, row_bytes;
  Indices slots;
  int64_t keys;
  uint4 *latents, *rope;
};

template <typename T, typename Stored>
__device__ __forceinline__ uint4 load_chunk(const char* row, int chunk) {
  if constexpr (std::is_same_v<Stored, fp8>) {
    const uint2 stored = reinterpret_cast<const uint2*>(row)[chunk];
    const uint2 low = widen_fp8(stored.x), high = widen_fp8(stored.y);
    const auto convert = [](uint32_t halves) {
      const float2 pair = unpack<half>(halves);
      return pack<T>(pair.x, pair.y);
    };
    return {convert(low.x), convert(low.y), convert(high.x), convert(high.y)};
  } else {
    return reinterpret_cast<const uint4*>(row)[chunk];
  }
}

// A slot outside the pool gives NaN, so its request's output shows the fault.
template <typename T, typename Stored>
__global__ void __launch_bounds__(kReadThreads) ddtree_prefill_read(const ReadParams p) {
  const int64_t own = int64_t{blockIdx.x} * kReadThreads + threadIdx.x, key = own / kKeyChunks;
  if (key >= p.keys) return;
  const int chunk = own % kKeyChunks;
  const int64_t slot = p.slots[key];
  uint4 values = {~0u, ~0u, ~0u, ~0u};
  if (slot >= 0 && slot < p.pool_rows) {
    values = load_chunk<T, Stored>(p.pool + slot * p.row_bytes, chunk);
  }
  if (chunk < kLatentChunks) {
    p.latents[key * kLatentChunks + chunk] = values;
  } else {
    p.rope[key * kRopeChunks + chunk - kLatentChunks] = values;
  }
}

}  // namespace ddtree::prefill
