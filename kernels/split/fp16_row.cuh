// A row of bf16 queries as fp16, which is all that the hardware widens fp8 keys to.
#pragma once

#include "params.cuh"

namespace ddtree::split {

// bf16 has more range than fp16. Divides the row by the power of two that just makes it fit,
// and returns that. Four neighbouring lanes hold the row.
template <int kWords>
__device__ __forceinline__ float rescale_to_fp16(uint32_t (&words)[kWords]) {
  __nv_bfloat162 peaks = {};
#pragma unroll
  for (const uint32_t word : words) peaks = __hmax2(peaks, __habs2(bf16_pair(word)));
  uint32_t peak = max(bits_of(peaks) >> 16, bits_of(peaks) & 0xffffu);
  peak = max(peak, __shfl_xor_sync(ptx::kAllLanes, peak, 1));
  peak = max(peak, __shfl_xor_sync(ptx::kAllLanes, peak, 2));
  const uint32_t exponent = max(peak >> 7, 64u) - 14;  // the floor keeps the inverse finite
  const __nv_bfloat162 inverse = bf16_pair((254 - exponent) * 0x800080u);
#pragma unroll
  for (uint32_t& word : words) {
    const float2 pair = unpack<bf16>(bits_of(__hmul2(bf16_pair(word), inverse)));
    word = pack<half>(pair.x, pair.y);
  }
  return __uint_as_float(exponent << 23);
}

}  // namespace ddtree::split
