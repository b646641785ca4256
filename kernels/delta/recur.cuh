// The gated delta rule along every path of a tree, from one read of the state S.
//
// With G(i) the sum of the log decays down to node i, and w(i, j) = exp(G(i) - G(j)):
//   u(i) = beta(i) * (v(i) - exp(G(i)) S k(i) - sum over ancestors j of w(i, j) k(i).k(j) u(j))
//   o(i) = exp(G(i)) S q(i) + sum over i and its ancestors j of w(i, j) q(i).k(j) u(j)
// A block takes 32 rows of one head of one request.
#pragma once

#include <cmath>

#include "products.cuh"

namespace ddtree::delta {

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
  Vector queries[kNodes], keys[kNodes];
  // The weight of u(j) in u(i) is at [i][j], and that in o(i) at [j][i].
  float weights[kNodes][kNodes];
  float updates[kNodes][kBlockRows + 8], outputs[kNodes][kBlockRows + 8];
  float query_scales[kNodes], key_scales[kNodes], betas[kNodes];
  float decays[kNodes], path_decays[kNodes];
  bool sees[kNodes][kNodes];
};

template <int kNodes, typename T>
class Block {
 public:
  __device__ __forceinline__ Block(const RecurParams& p, Memory<kNodes>& memory)
      : p_(p), m_(memory) {}

  __device__ __forceinline__ void run() {
    start_vectors();
    const int64_t row = head_ * s_.value_dim + first_row_ + warp_ * kWarpRows;
    const StateRows<T> state(p_.states, p_.slots[blockIdx.y] * p_.slot_stride + row * kKeyDim);
    load_rest();
    ptx::wait_for_copies();
    __syncthreads();
    find_scales();
    __syncthreads();
    multiply_state(state);
    multiply_pairs();
    __syncthreads();
    if (warp_ == 0) solve();
    __syncthreads();
    store();
  }

 private:
  __device__ __forceinline__ const uint16_t* input(int node) const {
    return p_.inputs + (token_ + node) * (2 * s_.key_heads * kKeyDim + s_.heads * s_.value_dim);
  }

  __device__ __forceinline__ void start_vectors() {
    for (int at = threadIdx.x; at < nodes_ * kChunks; at += kThreads) {
      const int node = at / kChunks, chunk = at % kChunks;
      const uint16_t* query = input(node) + s_.key_head(head_) * kKeyDim + 8 * chunk;
      ptx::copy_async(&m_.queries[node].chunks[chunk], query, false);
      ptx::copy_async(&m_.keys[node].chunks[chunk], query + s_.key_heads * kKeyDim, false);
    }
  }

  __device__ __forceinline__ void load_rest() {
    const int value = 2 * s_.key_heads * kKeyDim + head_ * s_.value_dim + first_row_ + lane_;
#pragma unroll 4
    for (int node = warp_; node < nodes_; node += kWarps) {
      m_.updates[node][lane_] = unpack<T>(__ldg(input(node) + value)).x;
    }
#pragma unroll 4
    for (int at = threadIdx.x; at < nodes_ * nodes_; at += kThreads) {
      m_.sees[at / nodes_][at % nodes_] = p_.trees.sees(blockIdx.y, at / nodes_, at % nodes_);
    }
    if (const int node = threadIdx.x; node < nodes_) {
      const float a = p_.a[(token_ + node) * p_.a_stride + head_] + p_.dt_bias[head_];
      m_.decays[node] = -expf(p_.a_log[head_]) * (a > kLinearFrom ? a : log1pf(expf(a)));
      m_.betas[node] = 1 / (1 + expf(-p_.b[(token_ + node) * p_.b_stride + head_]));
    }
  }

  // Four lanes share a vector.
  __device__ __forceinline__ float inverse_length(const Vector& vector) const {
    float sum = 0;
#pragma unroll
    for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
      const uint4 eight = vector.of_lane(chunk);
      const uint32_t words[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
      for (const uint32_t word : words) {
        const float2 pair = unpack<T>(word);
        sum += pair.x * pair.x + pair.y * pair.y;
      }
    }
    sum += __shfl_xor_sync(ptx::kAllLanes, sum, 1);
    sum += __shfl_xor_sync(ptx::kAllLanes, sum, 2);
    return rsqrtf(sum + kNormFloor);
  }

  __device__ __forceinline__ void find_scales() {
    for (int first = 0; first < nodes_; first += kThreads / 4) {
      const int own = first + threadIdx.x / 4, node = min(own, nodes_ - 1);
      const float of_query = inverse_length(m_.queries[node]) * rsqrtf(kKeyDim);
      const float of_key = inverse_length(m_.keys[node]);
      if (own != node || lane_ % 4 != 0) continue;
      float sum = 0;
#pragma unroll 4
      for (int other = 0; other <= node; ++other)
        sum += m_.sees[node][other] ? m_.decays[other] : 0;
      m_.query_scales[node] = of_query;
      m_.key_scales[node] = of_key;
      m_.path_decays[node] = sum;
    }
  }

  __device__ __forceinline__ void multiply_state(const StateRows<T>& state) {
    for (int first = 0; first < nodes_; first += kTileNodes) {
      float of_keys[4], of_queries[4];
      state.multiply_into(of_keys, m_.keys, first, nodes_);
      state.multiply_into(of_queries, m_.queries, first, nodes_);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int node = first + tile_node(i), row = warp_ * kWarpRows + tile_column(i);
        if (node >= nodes_) continue;
        const float kept = expf(m_.path_decays[node]);
        float& update = m_.updates[node][row];
        update = m_.betas[node] * (update - kept * m_.key_scales[node] * of_keys[i]);
        m_.outputs[node][row] = kept * m_.query_scales[node] * of_queries[i];
      }
    }
  }

  // The warps take turns with the tiles that reach the diagonal or lie below it.
  __device__ __forceinline__ void multiply_pairs() {
    int tile = 0;
    for (int first = 0; first < nodes_; first += kTileNodes) {
      for (int column = 0; column < min(first + kTileNodes, nodes_); column += 8) {
        if (tile++ % kWarps == warp_) multiply_tile(first, column);
      }
    }
  }

  __device__ __forceinline__ void multiply_tile(int first, int first_column) {
    uint4 columns[kLaneChunks];
#pragma unroll
    for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
      columns[chunk] = m_.keys[min(first_column + lane_ / 4, nodes_ - 1)].of_lane(chunk);
    }
    float of_keys[4] = {}, of_queries[4] = {};
    multiply<T>(of_keys, m_.keys, first, nodes_, columns);
    multiply<T>(of_queries, m_.queries, first, nodes_, columns);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int node = first + tile_node(i), other = first_column + tile_column(i);
      if (node >= nodes_ || other > node) continue;
      const float kept = expf(m_.path_decays[node] - m_.path_decays[other]);
      const float weight = m_.sees[node][other] ? kept * m_.key_scales[other] : 0;
      m_.weights[node][other] = weight * m_.betas[node] * m_.key_scales[node] * of_keys[i];
      m_.weights[other][node] = weight * m_.query_scales[node] * of_queries[i];  // and the diagonal
    }
  }

  // A lane has one row of the state, which depends on no other.
  __device__ __forceinline__ void solve() {
    for (int node = 1; node < nodes_; ++node) {
      float sum = 0;
#pragma unroll 8
      for (int other = 0; other < node; ++other) {
        sum += m_.weights[node][other] * m_.updates[other][lane_];
      }
      m_.updates[node][lane_] -= sum;
    }
  }

  __device__ __forceinline__ void store() const {
    const bool has_head = first_row_ == 0;
    const bool has_key = has_head && head_ % (s_.heads / s_.key_heads) == 0;
    for (int node = warp_; node < nodes_; node += kWarps) {
      float sum = m_.outputs[node][lane_];
#pragma unroll 8
      for (int other = 0; other <= node; ++other) {
        sum += m_.weights[other][node] * m_.updates[other][lane_];
      }
      const int64_t head = (token_ + node) * s_.heads + head_;
      p_.out[head * s_.value_dim + first_row_ + lane_] = pack<T>(sum, 0);
      s_.updates[head * s_.value_dim + first_row_ + lane_] = m_.updates[node][lane_];
      if (has_head && lane_ == 0) s_.decays[head] = m_.decays[node];
      if (has_key) {
        const uint2 four = reinterpret_cast<const uint2*>(m_.keys[node].chunks)[lane_];
        const float2 low = unpack<T>(four.x), high = unpack<T>(four.y);
        const float scale = m_.key_scales[node];
        float* key = s_.keys + ((token_ + node) * s_.key_heads + s_.key_head(head_)) * kKeyDim;
        reinterpret_cast<float4*>(key)[lane_] = {low.x * scale, low.y * scale, high.x * scale,
                                                 high.y * scale};
      }
    }
  }

  const RecurParams& p_;
  Memory<kNodes>& m_;
  const Steps& s_ = p_.steps;
  const int nodes_ = p_.trees.nodes;
  const int64_t token_ = int64_t{blockIdx.y} * nodes_;
  const int head_ = blockIdx.x / s_.row_tiles();
  const int first_row_ = blockIdx.x % s_.row_tiles() * kBlockRows;
  // The shuffle tells the compiler that a warp takes one branch.
  const int warp_ = __shfl_sync(ptx::kAllLanes, threadIdx.x / ptx::kWarpSize, 0);
  const int lane_ = ptx::lane_index();
};

template <int kNodes, typename T>
__global__ void __launch_bounds__(kThreads)
    ddtree_delta_recur(const __grid_constant__ RecurParams p) {
  static_assert(sizeof(Memory<kNodes>) <= ptx::kSharedLimit && kNodes <= kThreads);
  extern __shared__ uint4 shared[];
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  Block<kNodes, T>(p, ptx::shared_ref<Memory<kNodes>>(shared)).run();
}

}  // namespace ddtree::delta
