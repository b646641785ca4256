// The PTX that the kernels use. All of it runs on sm_80 and later unless a guard says otherwise.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace ddtree::ptx {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
// sm_120's limit for a block. Every architecture is held to it, so all run the same tiles.
constexpr int kSharedLimit = 101376;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Shared memory as a T. The shuffle keeps the address in a register; else it is rebuilt, slowly,
// at every use.
template <typename T>
__device__ __forceinline__ T& shared_ref(void* shared) {
  return *static_cast<T*>(
      __cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(shared), 0)));
}

// Volatile, so that what follows from it is computed where it is used and not held in registers.
__device__ __forceinline__ int lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

// Copies 16 bytes from global to shared memory, past L1. Padding is zeroed and reads nothing:
// many blocks reading one stand-in row would queue at one slice of L2.
__device__ __forceinline__ void copy_async(void* target, const void* source, bool is_padding) {
  asm volatile(
      "{ .reg .pred ignore_source;\n"
      "setp.ne.b32 ignore_source, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, ignore_source; }" ::"r"(shared_address(target)),
      "l"(source), "r"(int{is_padding})
      : "memory");
}

// The same for bytes that are read only once, which L2 then gives up first.
__device__ __forceinline__ void stream_async(void* target, const void* source) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(target)), "l"(source), "l"(policy)
               : "memory");
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void end_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// For all of this thread's groups but the latest `kPending`.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The compiler would split a store whose words come from selections.
__device__ __forceinline__ void store_whole(void* target, const uint4& words) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w));
}

__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// Starts bringing a run of whole 16-byte words into L2. Before sm_90 it does nothing.
__device__ __forceinline__ void prefetch_run(const uint4* first, int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(16 * count));
#endif
}

class Barrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  // Every lane arrives. Electing one is no faster, and racecheck cannot follow it.
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // One arrival for each calling thread, made when its earlier asynchronous copies have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  __device__ __forceinline__ void wait(uint32_t parity) {
    uint32_t done;
    do {
      asm volatile(
          "{ .reg .pred done;\n"
#if __CUDA_ARCH__ >= 900
          "mbarrier.try_wait.parity.shared.b64 done, [%1], %2;\n"
#else
          "mbarrier.test_wait.parity.shared.b64 done, [%1], %2;\n"
#endif
          "selp.u32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
    } while (!done);
  }

 private:
  uint64_t state_;
};

template <int kBarrier, int kThreads>
__device__ __forceinline__ void named_barrier_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

// Four 8 x 8 matrices of 16-bit values; lane i points at row i % 8 of matrix i / 8.
template <bool kTransposed = false>
__device__ __forceinline__ uint4 load_matrices(const void* row) {
  uint4 m;
#define DDTREE_LOAD(order)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)                                \
               : "r"(shared_address(row))                                                  \
               : "memory")
  if constexpr (kTransposed) {
    DDTREE_LOAD(".trans");
  } else {
    DDTREE_LOAD("");
  }
#undef DDTREE_LOAD
  return m;
}

// c[16 x 8] += a[16 x 16] * b[16 x 8]
template <typename T>
__device__ __forceinline__ void mma(float (&c)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#define DDTREE_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, half>) {
    DDTREE_MMA("f16");
  } else {
    DDTREE_MMA("bf16");
  }
#undef DDTREE_MMA
}

// (word & mask) | bits. Of two constants, the compiler would make two instructions.
__device__ __forceinline__ uint32_t and_or(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

__device__ __forceinline__ float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Programmatic dependent launch. Before sm_90, kernels simply run in stream order.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ddtree::ptx
