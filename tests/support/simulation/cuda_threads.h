// Runs CUDA kernels on a CPU: blocks one after another, each thread a coroutine that runs until it
// must wait. It checks indexing, logic and missing barriers, and says nothing about speed.
#pragma once

#undef _FORTIFY_SOURCE  // it forbids a jump to another stack

#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ thread_local  // as `static`, but it may follow `extern`
#define __launch_bounds__(...)
#define __grid_constant__
#define cudaLaunchKernelEx simulation::launch
#define cudaFuncSetAttribute simulation::set_attribute
#define cudaGetLastError() cudaSuccess
#define cudaGetErrorString(error) "a launch that no GPU would accept"

inline uint3 threadIdx, blockIdx;
inline dim3 gridDim;

namespace simulation {

constexpr int kLanes = 32;
constexpr int kStackBytes = 1 << 16;
constexpr int kDefaultSharedBytes = 48 * 1024, kMostSharedBytes = 101376;  // on sm_120

inline void require(bool holds, const char* fault) {
  if (!holds) throw std::runtime_error(fault);
}

struct Thread {
  jmp_buf resume;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  const int* watched;  // it may run once this differs from `seen`
  int seen;
  bool started, done;
  int copy_groups, landed_groups;

  bool can_run() const { return !done && (watched == nullptr || *watched != seen); }
};

struct Barrier {
  int arrived = 0, phase = 0;
};

struct Warp {
  Barrier barrier;
  const void* instruction;  // that the lanes at the barrier have reached
  void* registers[kLanes];
};

struct Block {
  Barrier barriers[16];
  Warp warps[32];
  std::deque<std::function<void()>> in_flight;  // asynchronous operations, oldest first
  std::exception_ptr fault;
};

inline std::vector<Thread> threads;
inline Block block;
inline jmp_buf scheduler;
inline std::function<void()> body;
inline std::mt19937 random;
inline std::vector<uint4> dynamic_shared;
inline std::map<const void*, int> granted_shared_bytes;

// Jumps, because `swapcontext` makes a system call and every MMA switches 64 times.
[[gnu::noinline]] inline void wait_for_change(const int& watched, int seen) {
  Thread& self = threads[threadIdx.x];
  self.watched = &watched;
  self.seen = seen;
  if (_setjmp(self.resume) == 0) _longjmp(scheduler, 1);
}

inline void wait(Barrier& barrier, int members) {
  const int phase = barrier.phase;
  if (++barrier.arrived == members) barrier = {0, phase + 1};
  wait_for_change(barrier.phase, phase);
}

// A warp-wide instruction: the last lane to arrive calls `execute` on every lane's registers.
template <typename Registers, typename Execute>
Registers across_warp(Registers own, Execute execute) {
  static char instruction;
  Warp& warp = block.warps[threadIdx.x / kLanes];
  if (warp.barrier.arrived == 0) warp.instruction = &instruction;
  require(warp.instruction == &instruction, "a warp's lanes reached different instructions");
  warp.registers[threadIdx.x % kLanes] = &own;
  if (warp.barrier.arrived == kLanes - 1) {
    execute([&](int lane) -> Registers& { return *static_cast<Registers*>(warp.registers[lane]); });
  }
  wait(warp.barrier, kLanes);
  return own;
}

inline void thread_main() {
  try {
    body();
  } catch (...) {
    block.fault = std::current_exception();
  }
  threads[threadIdx.x].done = true;
  _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void run_thread(unsigned index) {
  threadIdx.x = index;
  if (_setjmp(scheduler) != 0) return;
  Thread& thread = threads[threadIdx.x];
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {thread.stack.data(), 0, kStackBytes};
  start.uc_link = nullptr;
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

// Some take one instruction and some run until they block, so warps drift as far apart as their
// barriers let them.
inline int turn_length() { return 1 << random() % 12; }

inline bool run_warp(unsigned warp) {
  std::array<unsigned, kLanes> order;
  std::iota(order.begin(), order.end(), warp * kLanes);
  std::shuffle(order.begin(), order.end(), random);
  const int length = turn_length();
  for (int step = 0; step < length; ++step) {
    bool moved = false;
    for (unsigned index : order) {
      if (index >= threads.size() || !threads[index].can_run()) continue;
      run_thread(index);
      if (block.fault) std::rethrow_exception(block.fault);
      moved = true;
    }
    if (!moved) return step > 0;
  }
  return true;
}

inline bool land_copies() {
  const bool moved = !block.in_flight.empty();
  for (int left = turn_length(); left > 0 && !block.in_flight.empty(); --left) {
    block.in_flight.front()();
    block.in_flight.pop_front();
  }
  return moved;
}

// In a shuffled order, so that a read that no barrier protects sees stale data.
inline void run_block() {
  block = {};
  std::fill(dynamic_shared.begin(), dynamic_shared.end(), uint4{~0u, ~0u, ~0u, ~0u});  // NaN
  for (Thread& thread : threads) {
    thread.watched = nullptr;
    thread.started = thread.done = false;
    thread.copy_groups = thread.landed_groups = 0;
  }
  std::vector<unsigned> warps((threads.size() + kLanes - 1) / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  for (bool moved = true; moved;) {
    moved = land_copies();
    std::shuffle(warps.begin(), warps.end(), random);
    for (unsigned warp : warps) moved |= run_warp(warp);
  }
  for (const Thread& thread : threads) {
    require(thread.done, "a barrier was never reached by all its threads");
  }
}

template <typename Kernel>
cudaError_t set_attribute(Kernel kernel, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > kMostSharedBytes) {
    return cudaErrorInvalidValue;
  }
  granted_shared_bytes[reinterpret_cast<const void*>(kernel)] = value;
  return cudaSuccess;
}

template <typename... Parameters, typename... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                   Arguments... arguments) {
  if (kernel == nullptr) return cudaErrorInvalidDeviceFunction;
  gridDim = config->gridDim;
  if (gridDim.x == 0 || gridDim.y == 0 || gridDim.y > 65535) return cudaErrorInvalidConfiguration;
  const int granted = granted_shared_bytes[reinterpret_cast<const void*>(kernel)];
  if (config->dynamicSmemBytes > std::max(granted, kDefaultSharedBytes)) {
    return cudaErrorInvalidValue;
  }
  dynamic_shared.resize(config->dynamicSmemBytes / sizeof(uint4));
  threads.resize(config->blockDim.x);
  body = [&] { kernel(arguments...); };
  random.seed(0);  // so that a failure does not depend on which tests ran before
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
  }
  return cudaSuccess;
}

// Stands for `kernel<<<grid, threads, shared_bytes, stream>>>`, which is not C++.
template <typename Kernel>
auto configured(Kernel kernel, dim3 grid, dim3 threads, size_t shared_bytes, cudaStream_t stream) {
  return [=](auto... arguments) {
    const cudaLaunchConfig_t config = {grid, threads, shared_bytes, stream};
    require(launch(&config, kernel, arguments...) == cudaSuccess, cudaGetErrorString(0));
  };
}

}  // namespace simulation
