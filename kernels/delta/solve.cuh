// A warp's updates and outputs in a few rows of a state, with a lane for each node.
//
// Nodes come after their ancestors. So when a node's turn comes its update is final, and it passes
// that on to all of its descendants at once.
#pragma once

#include <cmath>

#include "params.cuh"

namespace ddtree::delta {

constexpr int kSolvedRows = 4;
using Rows = float[kSolvedRows];

// Of the vectors as they came, all keys and then all queries.
template <int kNodes>
struct Products {
  float with_state[2 * kNodes][kBlockRows + 4];
  float with_keys[kNodes][2 * kNodes];  // zero unless the key's update reaches the vector's node
  float inverse_lengths[2 * kNodes];
  float path_decays[kNodes], betas[kNodes];
};

__device__ __forceinline__ float kept_after(float decay) {
  return ptx::exp2(decay * float(M_LOG2E));
}

template <int kNodes>
class Solver {
 public:
  static constexpr int kLaneNodes = ceil_div(kNodes, ptx::kWarpSize);
  Rows updates[kLaneNodes], outputs[kLaneNodes];

  __device__ __forceinline__ Solver(const Products<kNodes>& products, int nodes)
      : of_(products), nodes_(nodes) {}

  // Lanes past the last node repeat it.
  __device__ __forceinline__ int node(int own) const { return min(unclamped(own), nodes_ - 1); }
  __device__ __forceinline__ bool has(int own) const { return unclamped(own) < nodes_; }

  // `updates` must hold the nodes' values.
  __device__ __forceinline__ void run(int first_row) {
#pragma unroll
    for (int own = 0; own < kLaneNodes; ++own) start(own, first_row);
#pragma unroll
    for (int own = 0; own < kLaneNodes; ++own) {
      const int lanes = min(nodes_ - own * ptx::kWarpSize, ptx::kWarpSize);
#pragma unroll 4
      for (int lane = 0; lane < lanes; ++lane) pass_on(own, lane);
      const float scale = of_.inverse_lengths[nodes_ + node(own)] * rsqrtf(kKeyDim);
#pragma unroll
      for (float& output : outputs[own]) output *= scale;
    }
  }

 private:
  static __device__ __forceinline__ int unclamped(int own) {
    return own * ptx::kWarpSize + threadIdx.x % ptx::kWarpSize;
  }

  __device__ __forceinline__ void start(int own, int first_row) {
    const int at = node(own);
    decays_[own] = of_.path_decays[at];
    gains_[own] = of_.betas[at] * of_.inverse_lengths[at];
    const float kept = kept_after(decays_[own]);
#pragma unroll
    for (int row = 0; row < kSolvedRows; ++row) {
      const float recalled = kept * of_.with_state[at][first_row + row];
      updates[own][row] = of_.betas[at] * updates[own][row] - gains_[own] * recalled;
      outputs[own][row] = kept * of_.with_state[nodes_ + at][first_row + row];
    }
  }

  __device__ __forceinline__ void pass_on(int its, int lane) {
    const int other = its * ptx::kWarpSize + lane;
    Rows passed;
#pragma unroll
    for (int row = 0; row < kSolvedRows; ++row) {
      passed[row] = __shfl_sync(ptx::kAllLanes, updates[its][row], lane);
    }
#pragma unroll
    for (int own = its; own < kLaneNodes; ++own) {
      // Off the path the difference can be large, and infinity times zero is not zero.
      const float kept = kept_after(fminf(decays_[own] - of_.path_decays[other], 0));
      const float weight = kept * of_.inverse_lengths[other];
      const float of_key = weight * gains_[own] * of_.with_keys[other][node(own)];
      const float of_query = weight * of_.with_keys[other][nodes_ + node(own)];
#pragma unroll
      for (int row = 0; row < kSolvedRows; ++row) {
        updates[own][row] -= of_key * passed[row];
        outputs[own][row] += of_query * passed[row];
      }
    }
  }

  const Products<kNodes>& of_;
  const int nodes_;
  float decays_[kLaneNodes], gains_[kLaneNodes];
};

}  // namespace ddtree::delta
