// Conversions between fp32 and packed pairs of narrow floats, and index arrays of either width.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace ddtree {

using bf16 = __nv_bfloat16;
using fp8 = __nv_fp8_e4m3;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <typename Pair>
__device__ __forceinline__ uint32_t bits_of(const Pair& pair) {
  uint32_t bits;
  memcpy(&bits, &pair, sizeof(bits));
  return bits;
}

__device__ __forceinline__ __nv_bfloat162 bf16_pair(uint32_t bits) {
  __nv_bfloat162 pair;
  memcpy(&pair, &bits, sizeof(bits));
  return pair;
}

template <typename T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    return bits_of(__floats2half2_rn(low, high));
  } else {
    return bits_of(__floats2bfloat162_rn(low, high));
  }
}

template <typename T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, half>) {
    return {__half2float(__ushort_as_half(pair)), __half2float(__ushort_as_half(pair >> 16))};
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

// Four e4m3 values as two fp16 pairs. Exact, and one instruction a pair from sm_89 on.
__device__ __forceinline__ uint2 widen_fp8(uint32_t four) {
#if __CUDA_ARCH__ >= 890
  uint2 pairs;
  asm("{ .reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\n"
      "cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
#else
  return {bits_of(__nv_cvt_fp8x2_to_halfraw2(four & 0xffffu, __NV_E4M3)),
          bits_of(__nv_cvt_fp8x2_to_halfraw2(four >> 16, __NV_E4M3))};
#endif
}

// An int32 or int64 array. Choosing at run time halves the number of kernels to compile.
struct Indices {
  const void* data;
  bool is_int64;

  __device__ __forceinline__ int64_t operator[](int64_t at) const {
    return is_int64 ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }
};

}  // namespace ddtree
