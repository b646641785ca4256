// The device functions that nvcc provides, for the threads of cuda_threads.h.
#pragma once

#include "cuda_threads.h"

// After cuda_threads.h, which sets how the C library's headers are read.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

namespace simulation {

template <typename To, typename From>
To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To bits;
  std::memcpy(&bits, &value, sizeof(To));
  return bits;
}

inline int lane() { return threadIdx.x % kLanes; }

inline void require_all_lanes(unsigned mask) {
  require(mask == ~0u, "only whole warps are simulated");
}

template <typename T>
T shuffle(unsigned mask, T value, int source) {
  struct Registers {
    T given, got;
    int source;
  };
  require_all_lanes(mask);
  const auto execute = [](auto of) {
    for (int lane = 0; lane < kLanes; ++lane) of(lane).got = of(of(lane).source).given;
  };
  return across_warp(Registers{value, value, source & (kLanes - 1)}, execute).got;
}

template <typename Combine>
int reduce(unsigned mask, int value, Combine combine) {
  require_all_lanes(mask);
  return across_warp(value, [&](auto of) {
    for (int lane = 1; lane < kLanes; ++lane) of(0) = combine(of(0), of(lane));
    for (int lane = 1; lane < kLanes; ++lane) of(lane) = of(0);
  });
}

}  // namespace simulation

inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }
inline unsigned max(unsigned a, unsigned b) { return std::max(a, b); }

inline void __syncthreads() {
  simulation::wait(simulation::block.barriers[0], simulation::threads.size());
}
inline void __syncwarp() {
  simulation::across_warp(0, [](auto) {});
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source) {
  return simulation::shuffle(mask, value, source);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return simulation::shuffle(mask, value, simulation::lane() ^ distance);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = simulation::lane();
  return simulation::shuffle(mask, value, lane < distance ? lane : lane - distance);
}

inline int __reduce_add_sync(unsigned mask, int value) {
  return simulation::reduce(mask, value, std::plus<int>());
}
inline int __reduce_max_sync(unsigned mask, int value) {
  return simulation::reduce(mask, value, [](int a, int b) { return max(a, b); });
}
inline int __reduce_min_sync(unsigned mask, int value) {
  return simulation::reduce(mask, value, [](int a, int b) { return min(a, b); });
}
inline bool __any_sync(unsigned mask, bool holds) {
  return simulation::reduce(mask, holds, std::logical_or<int>());
}

inline unsigned __ballot_sync(unsigned mask, bool holds) {
  return simulation::reduce(mask, unsigned{holds} << simulation::lane(), std::bit_or<int>());
}
inline int __clz(unsigned bits) { return bits == 0 ? 32 : __builtin_clz(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline void __threadfence() {}  // blocks run one after another
template <typename T>
T __ldcg(const T* global) {
  return *global;
}

inline int atomicAdd(int* cell, int value) { return (*cell += value) - value; }
inline void atomicMax(int* cell, int value) { *cell = std::max(*cell, value); }
inline void atomicMin(int* cell, int value) { *cell = std::min(*cell, value); }

template <typename T>
T __ldg(const T* global) {
  simulation::require(reinterpret_cast<uintptr_t>(global) % alignof(T) == 0, "a misaligned load");
  return *global;
}

inline unsigned __float_as_uint(float value) { return simulation::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return simulation::bit_cast<int>(value); }
inline float __int_as_float(int value) { return simulation::bit_cast<float>(value); }
inline float __uint_as_float(unsigned value) { return simulation::bit_cast<float>(value); }
inline float __fdividef(float a, float b) { return a / b; }
#define rsqrtf(x) (1 / std::sqrt(float(x)))
#define __log2f log2f  // glibc declares that name, and does not export it

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << std::min(shift, 32u) >> 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return chosen;
}
