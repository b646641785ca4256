// Takes the place of kernels/ptx.cuh, for the threads of cuda_threads.h.
#pragma once

#include <type_traits>

#include "cuda_intrinsics.h"

// As the kernels declare it. `shared_ref` gives the real memory.
namespace ddtree::verify::mma {
inline thread_local uint4 shared[1];
}
namespace ddtree::delta {
inline thread_local uint4 shared[1];
}
namespace ddtree::moe {
inline thread_local uint4 shared[1];
}
namespace ddtree::prefill {
inline thread_local uint4 shared[1];
}
namespace ddtree::gqa {
inline thread_local uint4 shared[1];
}

namespace ddtree::ptx {

constexpr int kWarpSize = simulation::kLanes;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kSharedLimit = simulation::kMostSharedBytes;

inline void require_aligned(const void* address) {
  simulation::require(reinterpret_cast<uintptr_t>(address) % sizeof(uint4) == 0,
                      "a 16-byte access is misaligned");
}

inline void require_shared(const void* address) {
  const std::vector<uint4>& memory = simulation::dynamic_shared;
  require_aligned(address);
  simulation::require(address >= memory.data() && address < memory.data() + memory.size(),
                      "an access lies outside the block's shared memory");
}

template <typename T>
T& shared_ref(void*) {
  std::vector<uint4>& memory = simulation::dynamic_shared;
  simulation::require(sizeof(T) <= memory.size() * sizeof(uint4), "too little shared memory");
  return *reinterpret_cast<T*>(memory.data());
}

inline int lane_index() { return simulation::lane(); }

// The target holds NaN until the copy lands, which shows a read that comes too early or too late.
inline void copy_async(void* target, const void* source, bool is_padding) {
  require_shared(target);
  require_aligned(source);
  std::memset(target, 0xff, sizeof(uint4));
  static constexpr uint4 kZeros = {};
  if (is_padding) source = &kZeros;
  simulation::block.in_flight.push_back([=] { std::memcpy(target, source, sizeof(uint4)); });
}

inline void stream_async(void* target, const void* source) { copy_async(target, source, false); }

inline void wait_for_copies() {
  int landed = 0;
  simulation::block.in_flight.push_back([&] { landed = 1; });
  simulation::wait_for_change(landed, 0);
}

inline void end_copy_group() {
  simulation::Thread& self = simulation::threads[threadIdx.x];
  ++self.copy_groups;
  simulation::block.in_flight.push_back([&self] { ++self.landed_groups; });
}

template <int kPending>
void wait_for_copy_groups() {
  simulation::Thread& self = simulation::threads[threadIdx.x];
  while (self.copy_groups - self.landed_groups > kPending) {
    simulation::wait_for_change(self.landed_groups, self.landed_groups);
  }
}

inline void store_whole(void* target, const uint4& words) {
  require_aligned(target);
  std::memcpy(target, &words, sizeof(words));
}

// An mbarrier. As on a GPU, a thread that sleeps through two phases misses both.
class alignas(8) Barrier {
 public:
  void init(int arrivals) {
    expected_ = pending_ = arrivals;
    parity_ = 0;
  }

  void arrive() {
    require_initialised();
    if (--pending_ > 0) return;
    pending_ = expected_;
    parity_ ^= 1;
  }

  void arrive_after_copies() {
    simulation::block.in_flight.push_back([this] { arrive(); });
  }

  void wait(uint32_t parity) {
    require_initialised();
    simulation::wait_for_change(parity_, parity);
  }

 private:
  void require_initialised() const {
    simulation::require(expected_ > 0, "an mbarrier is used before it is initialised");
  }

  int16_t expected_, pending_;
  int parity_;  // of the phase that is not yet complete
};
static_assert(sizeof(Barrier) == sizeof(uint64_t));

template <int kBarrier, int kThreads>
void named_barrier_sync() {
  simulation::wait(simulation::block.barriers[kBarrier], kThreads);
}

// Lane i points at row i % 8 of matrix i / 8, and gets two neighbours from row i / 4 of each
// matrix, or from that column.
template <bool kTransposed = false>
[[gnu::noinline]] uint4 load_matrices(const void* row) {
  struct Registers {
    const uint16_t* row;
    uint16_t pairs[4][2];
  };
  require_shared(row);
  const auto execute = [](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const int matrix = i / 2, line = lane / 4, place = 2 * (lane % 4) + i % 2;
        of(lane).pairs[matrix][i % 2] =
            kTransposed ? of(8 * matrix + place).row[line] : of(8 * matrix + line).row[place];
      }
    }
  };
  const Registers loaded =
      simulation::across_warp(Registers{static_cast<const uint16_t*>(row)}, execute);
  uint4 matrices;
  std::memcpy(&matrices, loaded.pairs, sizeof(matrices));
  return matrices;
}

// Every value of a 16-bit float type, by its bits.
template <typename T>
inline const std::vector<float> kValues = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = simulation::bit_cast<T>(uint16_t(bits));
  return values;
}();

// m16n8k16. With g = lane / 4 and t = 2 * (lane % 4), a lane's words each hold two neighbours:
//   a: (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8), along the row
//   b: (t, g), (t + 8, g), down the column
// Its sums are (g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1).
template <typename T>
[[gnu::noinline]] void mma(float (&c)[4], const uint4& a, uint32_t b0, uint32_t b1) {
  struct Registers {
    uint32_t a[4], b[2];
    float* c;
  };
  simulation::across_warp(Registers{{a.x, a.y, a.z, a.w}, {b0, b1}, c}, [](auto of) {
    const float* values = kValues<T>.data();
    float left[16][16], right[16][8], product[16][8] = {};
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int g = lane / 4, t = 2 * (lane % 4);
      for (int i = 0; i < 4; ++i) {
        left[g + i % 2 * 8][t + i / 2 * 8] = values[of(lane).a[i] & 0xffff];
        left[g + i % 2 * 8][t + i / 2 * 8 + 1] = values[of(lane).a[i] >> 16];
      }
      for (int i = 0; i < 2; ++i) {
        right[t + 8 * i][g] = values[of(lane).b[i] & 0xffff];
        right[t + 8 * i + 1][g] = values[of(lane).b[i] >> 16];
      }
    }
    for (int m = 0; m < 16; ++m) {
      for (int k = 0; k < 16; ++k) {
        for (int n = 0; n < 8; ++n) product[m][n] += left[m][k] * right[k][n];
      }
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int g = lane / 4, t = 2 * (lane % 4);
      for (int i = 0; i < 4; ++i) of(lane).c[i] += product[g + i / 2 * 8][t + i % 2];
    }
  });
}

inline uint32_t and_or(uint32_t word, uint32_t mask, uint32_t bits) { return (word & mask) | bits; }

inline float exp2(float x) {
  const float y = std::exp2(x);
  return std::fpclassify(y) == FP_SUBNORMAL ? 0.0f : y;
}

// Kernels run one after another, as before sm_90.
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}

// It reads both ends, so that a run far outside its tensor faults here too.
inline void prefetch_run(const uint4* first, int count) {
  simulation::require(count > 0, "an empty prefetch");
  [[maybe_unused]] volatile uint32_t ends = first->x + first[count - 1].w;
}

}  // namespace ddtree::ptx
