// The gated delta rule along every path of a tree, from one read of the state S.
//
// With G(i) the sum of the log decays down to node i, and w(i, j) = exp(G(i) - G(j)):
//   u(i) = beta(i) * (v(i) - exp(G(i)) S k(i) - sum over ancestors j of w(i, j) k(i).k(j) u(j))
//   o(i) = exp(G(i)) S q(i) + sum over i and its ancestors j of w(i, j) q(i).k(j) u(j)
// A block takes 32 rows of one head of one request. Its time is a chain of latencies, so half of
// its warps work on the state while the others work on the nodes.
#pragma once

#include <cmath>

#include "products.cuh"
#include "solve.cuh"

namespace ddtree::delta {

constexpr int kRecurThreads = 2 * kThreads;
static_assert(kRecurThreads / ptx::kWarpSize * kSolvedRows == kBlockRows);
constexpr float kNormFloor = 1e-6f;
constexpr float kLinearFrom = 20;  // where softplus is taken as the identity

struct RecurParams {
  const uint16_t* inputs;  // [tokens, channels]: all queries, all keys, all values
  Floats a, b;             // [tokens, heads]
  Floats a_log, dt_bias;   // [heads]
  Floats states;           // [slots, heads, value dim, kKeyDim]
  int64_t a_stride, b_stride, slot_stride;
  Indices slots;
  Trees trees;
  Steps steps;
  uint16_t* out;  // [tokens, heads, value dim]
};

template <int kNodes>
struct Memory {
  Vector vectors[2 * kNodes];  // all keys, and then all queries
  Products<kNodes> products;
  float decays[kNodes];
  bool sees[kNodes][kNodes];
};

template <int kNodes, typename T>
class Block {
 public:
  __device__ __forceinline__ Block(const RecurParams& p, Memory<kNodes>& memory)
      : p_(p), m_(memory) {}

  // Before the wait the slot may be stale, which costs a prefetch nothing.
  __device__ __forceinline__ void prefetch_state() const {
    if (threadIdx.x == 0) p_.states.prefetch(first_of_state(0), kBlockRows * kKeyDim);
  }

  __device__ __forceinline__ void run() {
    Solver<kNodes> solver(m_.products, nodes_);
    uint2 values[solver.kLaneNodes];
    start_vectors();
#pragma unroll
    for (int own = 0; own < solver.kLaneNodes; ++own) values[own] = values_of(solver.node(own));
    StateRows<T> state;
    if (warp_ < kWarps) {
      state.load(p_.states, first_of_state(warp_ * kWarpRows));
    } else {
      load_nodes(threadIdx.x - kThreads);
    }
    ptx::wait_for_copies();
    __syncthreads();
    find_lengths();
    if (warp_ < kWarps) {
      multiply_state(state);
    } else {
      add_decays(kRecurThreads - 1 - threadIdx.x);
      multiply_pairs();
    }
    __syncthreads();
    store_keys();
#pragma unroll
    for (int own = 0; own < solver.kLaneNodes; ++own) {
      const float2 low = unpack<T>(values[own].x), high = unpack<T>(values[own].y);
      Rows& rows = solver.updates[own];
      rows[0] = low.x, rows[1] = low.y, rows[2] = high.x, rows[3] = high.y;
    }
    solver.run(warp_ * kSolvedRows);
#pragma unroll
    for (int own = 0; own < solver.kLaneNodes; ++own) {
      if (solver.has(own)) store(solver.node(own), solver.updates[own], solver.outputs[own]);
    }
  }

 private:
  __device__ __forceinline__ int64_t first_of_state(int row) const {
    const int within = (head_ * s_.value_dim + first_row_ + row) * kKeyDim;
    return p_.slots[blockIdx.y] * p_.slot_stride + within;
  }

  __device__ __forceinline__ const uint16_t* input(int node) const {
    return p_.inputs + (token_ + node) * (2 * s_.key_heads * kKeyDim + s_.heads * s_.value_dim);
  }

  __device__ __forceinline__ uint2 values_of(int node) const {
    const int first = 2 * s_.key_heads * kKeyDim + head_ * s_.value_dim + first_row_;
    return reinterpret_cast<const uint2*>(input(node) + first)[warp_];
  }

  __device__ __forceinline__ void start_vectors() {
#pragma unroll 1
    for (int node = threadIdx.x / kChunks; node < nodes_; node += kRecurThreads / kChunks) {
      const int chunk = threadIdx.x % kChunks;
      const uint16_t* query = input(node) + key_head_ * kKeyDim + 8 * chunk;
      ptx::copy_async(&m_.vectors[node].chunks[chunk], query + s_.key_heads * kKeyDim, false);
      ptx::copy_async(&m_.vectors[nodes_ + node].chunks[chunk], query, false);
    }
  }

  // Every load comes before the first use of any.
  __device__ __forceinline__ void load_nodes(int thread) {
    constexpr int kPairs = ceil_div(kNodes * kNodes, kThreads);
    const int64_t token = token_ + min(thread, nodes_ - 1);
    const float a = p_.a[token * p_.a_stride + head_] + p_.dt_bias[head_];
    const float b = p_.b[token * p_.b_stride + head_], a_log = p_.a_log[head_];
    bool sees[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int node = (i * kThreads + thread) / kNodes, other = (i * kThreads + thread) % kNodes;
      sees[i] = p_.trees.sees(blockIdx.y, min(node, nodes_ - 1), other);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int node = (i * kThreads + thread) / kNodes, other = (i * kThreads + thread) % kNodes;
      if (node < nodes_) m_.sees[node][other] = sees[i];
    }
    if (thread >= nodes_) return;
    m_.decays[thread] = -expf(a_log) * (a > kLinearFrom ? a : log1pf(expf(a)));
    m_.products.betas[thread] = __fdividef(1, 1 + expf(-b));
  }

  // Four lanes share a vector.
  __device__ __forceinline__ void find_lengths() {
#pragma unroll 1
    for (int first = 8 * warp_; first < 2 * nodes_; first += kRecurThreads / 4) {
      const int vector = first + lane_ / 4;
      const float sum = squared_length<T>(m_.vectors[min(vector, 2 * nodes_ - 1)]);
      if (vector >= 2 * nodes_ || lane_ % 4 != 0) continue;
      m_.products.inverse_lengths[vector] = rsqrtf(sum + kNormFloor);
    }
  }

  __device__ __forceinline__ void add_decays(int node) {
    if (node >= nodes_) return;
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kNodes; ++other) {
      const float decay = m_.decays[other];
      sum += m_.sees[node][other] ? decay : 0;
    }
    m_.products.path_decays[node] = sum;
  }

  __device__ __forceinline__ void multiply_state(const StateRows<T>& state) {
#pragma unroll 1
    for (int first = 0; first < 2 * nodes_; first += kTileVectors) {
      float sums[4];
      state.multiply_into(sums, m_.vectors, first, 2 * nodes_);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int vector = first + tile_vector(i), row = warp_ * kWarpRows + tile_column(i);
        if (vector < 2 * nodes_) m_.products.with_state[vector][row] = sums[i];
      }
    }
  }

  // A tile is sixteen vectors by eight keys, and the warps take turns.
  __device__ __forceinline__ void multiply_pairs() {
    const int across = ceil_div(nodes_, 8);
    int row = 0, column = warp_ - kWarps;
#pragma unroll 1
    for (;; column += kWarps) {
      for (; column >= across; column -= across) ++row;
      if (row * kTileVectors >= 2 * nodes_) return;
      multiply_tile(row * kTileVectors, column * 8);
    }
  }

  __device__ __forceinline__ void multiply_tile(int first, int first_key) {
    uint4 keys[kLaneChunks];
#pragma unroll
    for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
      keys[chunk] = m_.vectors[min(first_key + lane_ / 4, nodes_ - 1)].of_lane(chunk);
    }
    float sums[4] = {};
    multiply<T>(sums, m_.vectors, first, 2 * nodes_, keys);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int vector = first + tile_vector(i), other = first_key + tile_column(i);
      if (vector >= 2 * nodes_ || other >= nodes_) continue;
      const bool sees = m_.sees[vector < nodes_ ? vector : vector - nodes_][other];
      m_.products.with_keys[other][vector] = sees && vector != other ? sums[i] : 0;
    }
  }

  // The warps of all blocks with this key head take turns.
  __device__ __forceinline__ void store_keys() const {
    const int blocks = gridDim.x / s_.key_heads, turn = blockIdx.x - key_head_ * blocks;
#pragma unroll 1
    for (int node = turn + blocks * warp_; node < nodes_; node += blocks * 2 * kWarps) {
      const uint2 four = reinterpret_cast<const uint2*>(m_.vectors[node].chunks)[lane_];
      const float2 low = unpack<T>(four.x), high = unpack<T>(four.y);
      const float scale = m_.products.inverse_lengths[node];
      float* key = s_.keys + ((token_ + node) * s_.key_heads + key_head_) * kKeyDim;
      reinterpret_cast<float4*>(key)[lane_] = {low.x * scale, low.y * scale, high.x * scale,
                                               high.y * scale};
    }
  }

  __device__ __forceinline__ void store(int node, const Rows& u, const Rows& o) const {
    const int64_t head = (token_ + node) * s_.heads + head_;
    const int64_t at = (head * s_.value_dim + first_row_) / kSolvedRows + warp_;
    reinterpret_cast<uint2*>(p_.out)[at] = {pack<T>(o[0], o[1]), pack<T>(o[2], o[3])};
    reinterpret_cast<float4*>(s_.updates)[at] = {u[0], u[1], u[2], u[3]};
    if (first_row_ == 0 && warp_ == 0) s_.decays[head] = m_.decays[node];
  }

  const RecurParams& p_;
  Memory<kNodes>& m_;
  const Steps& s_ = p_.steps;
  const int nodes_ = p_.trees.nodes;
  const int64_t token_ = int64_t{blockIdx.y} * nodes_;
  const int head_ = blockIdx.x / s_.row_tiles(), key_head_ = s_.key_head(head_);
  const int first_row_ = blockIdx.x % s_.row_tiles() * kBlockRows;
  // The shuffle tells the compiler that a warp takes one branch.
  const int warp_ = __shfl_sync(ptx::kAllLanes, threadIdx.x / ptx::kWarpSize, 0);
  const int lane_ = ptx::lane_index();
};

template <int kNodes, typename T>
__global__ void __launch_bounds__(kRecurThreads, kNodes < kMaxNodes ? 2 : 1)
    ddtree_delta_recur(const __grid_constant__ RecurParams p) {
  static_assert(sizeof(Memory<kNodes>) <= ptx::kSharedLimit && kNodes <= kThreads);
  extern __shared__ uint4 shared[];
  Block<kNodes, T> block(p, ptx::shared_ref<Memory<kNodes>>(shared));
  block.prefetch_state();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  block.run();
}

}  // namespace ddtree::delta
