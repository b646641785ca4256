// Runs CUDA kernels on a CPU: blocks one after another, each thread a coroutine that runs until
// its next barrier. It checks indexing, logic and missing barriers, and says nothing about speed.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)
#define cudaLaunchKernelEx simulation::launch
#define cudaGetErrorString(error) "a launch that no GPU would accept"

inline uint3 threadIdx, blockIdx;

namespace simulation {

constexpr int kStackBytes = 1 << 15;

struct Barrier {
  int arrived = 0, phase = 0;
};

struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  const Barrier* barrier;  // it may run once this has left `phase`
  int phase;
  bool done;
};

inline std::vector<Thread> threads;
inline ucontext_t scheduler;
inline std::function<void()> body;
inline Barrier block_barrier, warp_barriers[32];
inline uint32_t mailboxes[1024];

inline void wait(Barrier& barrier, int members) {
  Thread& self = threads[threadIdx.x];
  self.barrier = &barrier;
  self.phase = barrier.phase;
  if (++barrier.arrived == members) barrier = {0, barrier.phase + 1};
  swapcontext(&self.context, &scheduler);
}

inline void sync_warp() { wait(warp_barriers[threadIdx.x / 32], 32); }

// Every lane gets `read(the warp's 32 values)`.
template <typename T, typename Read>
T exchange(T value, Read read) {
  T values[32];
  std::memcpy(&mailboxes[threadIdx.x], &value, sizeof(T));
  sync_warp();
  std::memcpy(values, &mailboxes[threadIdx.x / 32 * 32], sizeof(values));
  sync_warp();
  return read(values);
}

// In a shuffled order, so that a read that no barrier protects sees stale data.
inline void run_block() {
  static std::mt19937 random(0);
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, kStackBytes};
    thread.context.uc_link = &scheduler;
    thread.barrier = nullptr;
    thread.done = false;
    makecontext(&thread.context, [] { body(), threads[threadIdx.x].done = true; }, 0);
  }
  std::vector<unsigned> order(threads.size());
  std::iota(order.begin(), order.end(), 0);
  for (bool moved = true; moved;) {
    moved = false;
    std::shuffle(order.begin(), order.end(), random);
    for (unsigned index : order) {
      Thread& thread = threads[index];
      if (thread.done || (thread.barrier && thread.barrier->phase == thread.phase)) continue;
      threadIdx.x = index;
      swapcontext(&scheduler, &thread.context);
      moved = true;
    }
  }
  for (const Thread& thread : threads) {
    if (!thread.done) throw std::runtime_error("a barrier was never reached by all its threads");
  }
}

template <typename... Parameters, typename... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                   Arguments... arguments) {
  const dim3 grid = config->gridDim;
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535) return cudaErrorInvalidConfiguration;
  threads.resize(config->blockDim.x);
  body = [&] { kernel(arguments...); };
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
  }
  return cudaSuccess;
}

template <typename To, typename From>
To bit_cast(From value) {
  To bits;
  std::memcpy(&bits, &value, sizeof(To));
  return bits;
}

}  // namespace simulation

inline void __syncthreads() {
  simulation::wait(simulation::block_barrier, simulation::threads.size());
}
inline void __syncwarp() { simulation::sync_warp(); }
inline float __shfl_xor_sync(unsigned, float value, int distance) {
  return simulation::exchange(value, [&](float* all) { return all[threadIdx.x % 32 ^ distance]; });
}
inline int __reduce_max_sync(unsigned, int value) {
  return simulation::exchange(value, [](int* all) { return *std::max_element(all, all + 32); });
}
inline int __reduce_min_sync(unsigned, int value) {
  return simulation::exchange(value, [](int* all) { return *std::min_element(all, all + 32); });
}
inline int atomicAdd(int* cell, int value) { return (*cell += value) - value; }
inline void atomicMin(int* cell, int value) { *cell = std::min(*cell, value); }
inline int __float_as_int(float value) { return simulation::bit_cast<int>(value); }
inline float __int_as_float(int value) { return simulation::bit_cast<float>(value); }
