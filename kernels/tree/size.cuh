// Cuts each request's tree to the nodes that pay, inside a step of one width. A block a request.
//
// The other nodes repeat the root: its token, its position and its row of the mask. So every layer
// routes them to the root's experts, and they wake none of their own.
#pragma once

#include "candidates.cuh"

namespace ddtree::tree {

struct SizeParams {
  const int64_t *drafted_tokens, *drafted_parents, *drafted_depths;  // [batch, drafted]
  const float* drafted_log_probs;
  const uint8_t* drafted_mask;
  int drafted, width;
  const float* node_cost;
  int64_t *tokens, *parents, *depths;  // [batch, width]
  float* log_probs;                    // [batch, drafted]
  uint8_t* mask;
  int32_t* sizes;  // [batch]
};

// Nodes come likeliest first, so tokens over time rises up to some size and then falls.
__device__ inline int best_size(const float* chances, int nodes, float node_cost) {
  float tokens = 1;
  int size = 1;
  while (size < nodes && chances[size] * (1 + node_cost * (size - 1)) > tokens * node_cost) {
    tokens += chances[size++];
  }
  return size;
}

__global__ void __launch_bounds__(kThreads) ddtree_size(SizeParams p) {
  __shared__ float chances[kMaxNodes];
  const int64_t from = int64_t{blockIdx.x} * p.drafted, to = int64_t{blockIdx.x} * p.width;
  for (int node = threadIdx.x; node < p.drafted; node += kThreads) {
    chances[node] = expf(p.drafted_log_probs[from + node]);
  }
  __syncthreads();
  const int size = best_size(chances, p.drafted, *p.node_cost);
  if (threadIdx.x == 0) p.sizes[blockIdx.x] = min(size, p.width);
  const auto source = [&](int node) { return from + (node < size ? node : 0); };

  for (int node = threadIdx.x; node < p.drafted; node += kThreads) {
    p.log_probs[from + node] = node < size ? p.drafted_log_probs[from + node] : -INFINITY;
    if (node >= p.width) continue;
    p.tokens[to + node] = p.drafted_tokens[source(node)];
    p.parents[to + node] = p.drafted_parents[source(node)];
    p.depths[to + node] = p.drafted_depths[source(node)];
  }
  for (int cell = threadIdx.x; cell < p.width * p.width; cell += kThreads) {
    p.mask[to * p.width + cell] =
        p.drafted_mask[source(cell / p.width) * p.drafted + cell % p.width];
  }
}

}  // namespace ddtree::tree
