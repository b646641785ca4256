// The PTX that only sm_90a has: a warpgroup's asynchronous MMAs, and what goes with them.
#pragma once

#include "../../ptx.cuh"
#include "../../split/span.cuh"

namespace ddtree::ptx {

constexpr int kWarpgroupThreads = 4 * kWarpSize;

// Describes a matrix in shared memory. Lengths are in bytes.
template <bool kSwizzled>
__device__ __forceinline__ uint64_t describe(const void* start, uint32_t leading, uint32_t stride) {
  const uint32_t low = shared_address(start) >> 4 | leading >> 4 << 16;
  return uint64_t{stride >> 4 | uint32_t{kSwizzled} << 30} << 32 | low;
}

__device__ __forceinline__ uint64_t moved_by(uint64_t description, uint32_t bytes) {
  return description >> 32 << 32 | static_cast<uint32_t>(description) + (bytes >> 4);
}

// Lets later MMAs read what ordinary stores and copies have put in shared memory.
__device__ __forceinline__ void show_shared_to_mmas() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The compiler must not move a use of these registers across `begin_mmas` or `wait_for_mmas`.
template <typename Array>
__device__ __forceinline__ void pin(Array& values) {
  if constexpr (std::is_array_v<Array>) {
#pragma unroll
    for (auto& value : values) pin(value);
  } else {
    asm volatile("" : "+f"(values)::"memory");
  }
}

template <typename Array>
__device__ __forceinline__ void begin_mmas(Array& sums) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_mmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wait_for_all_but_the_last_commit() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

template <typename Array>
__device__ __forceinline__ void wait_for_mmas(Array& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

#define DDTREE_FRAGMENT(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#define DDTREE_PAIR(c, i) DDTREE_FRAGMENT(c[i]), DDTREE_FRAGMENT(c[i + 1])
#define DDTREE_EIGHT(c) DDTREE_PAIR(c, 0), DDTREE_PAIR(c, 2), DDTREE_PAIR(c, 4), DDTREE_PAIR(c, 6)
#define DDTREE_FOUR_SPANS(c, i) \
  DDTREE_PAIR(c[i], 0), DDTREE_PAIR(c[i + 1], 0), DDTREE_PAIR(c[i + 2], 0), DDTREE_PAIR(c[i + 3], 0)
#define DDTREE_32_SUMS \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DDTREE_128_SUMS \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, " \
  "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
  "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, " \
  "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, " \
  "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, " \
  "%104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, " \
  "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define DDTREE_WGMMA(shape, sums, operands, ...)                                               \
  if constexpr (std::is_same_v<T, half>) {                                                     \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" sums "}, " operands    \
                 : __VA_ARGS__);                                                               \
  } else {                                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 {" sums "}, " operands  \
                 : __VA_ARGS__);                                                               \
  }

// c[64 x 64] += a[64 x 16] * b[64 x 16]', with a in registers.
template <typename T>
__device__ __forceinline__ void mma_64x64(float (&c)[8][4], const uint4& a, uint64_t b) {
  DDTREE_WGMMA("m64n64k16", DDTREE_32_SUMS, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;",
               DDTREE_EIGHT(c) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
}

// c[64 x 64] = a[64 x 16] * b[64 x 16]', added to c if `kAdds`.
template <typename T, bool kAdds>
__device__ __forceinline__ void mma_64x64(float (&c)[8][4], uint64_t a, uint64_t b) {
  DDTREE_WGMMA("m64n64k16", DDTREE_32_SUMS, "%32, %33, %34, 1, 1, 0, 0;",
               DDTREE_EIGHT(c) : "l"(a), "l"(b), "n"(int{kAdds}))
}

// c[64 x 256] += a[64 x 16] * b[16 x 256]
template <typename T>
__device__ __forceinline__ void mma_64x256(verify::Span (&c)[16], uint64_t a, uint64_t b) {
  DDTREE_WGMMA("m64n256k16", DDTREE_128_SUMS, "%128, %129, 1, 1, 1, 0, 1;",
               DDTREE_FOUR_SPANS(c, 0), DDTREE_FOUR_SPANS(c, 4), DDTREE_FOUR_SPANS(c, 8),
               DDTREE_FOUR_SPANS(c, 12) : "l"(a), "l"(b))
}

#undef DDTREE_WGMMA
#undef DDTREE_128_SUMS
#undef DDTREE_32_SUMS
#undef DDTREE_FOUR_SPANS
#undef DDTREE_EIGHT
#undef DDTREE_PAIR
#undef DDTREE_FRAGMENT

// One arrival, and a copy of a three-dimensional map's box at `row`, for which the phase waits.
// The box leaves L2 first, so that streaming keys do not push out the partial results.
__device__ __forceinline__ void arrive_and_copy_box(Barrier& barrier, void* target, int bytes,
                                                    const void* map, int row) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %2;\n"
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%1], [%3, {0, %4, 0}], [%0], policy; }" ::"r"(shared_address(&barrier)),
      "r"(shared_address(target)), "r"(bytes), "l"(map), "r"(row)
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// The reverse of `load_matrices`.
__device__ __forceinline__ void store_matrices(void* row, const uint4& m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

template <int kCount>
__device__ __forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace ddtree::ptx
