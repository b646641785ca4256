// Follows the target's picks from the root for as long as they are in the tree. A block a request.
#pragma once

#include "candidates.cuh"

namespace ddtree::tree {

struct AcceptParams {
  const int64_t *tokens, *parents, *picks;  // [batch, nodes]
  int nodes, max_length;
  int64_t *path, *emitted;  // [batch, max_length]
  int32_t* lengths;         // [batch]
  int64_t* bonus;           // [batch]
};

__global__ void __launch_bounds__(kThreads) ddtree_accept(AcceptParams p) {
  __shared__ int64_t pick[kMaxNodes];
  __shared__ int picked_child[kMaxNodes];
  const int64_t first = int64_t{blockIdx.x} * p.nodes;

  for (int node = threadIdx.x; node < p.nodes; node += kThreads) {
    pick[node] = p.picks[first + node];
    picked_child[node] = kMaxNodes;
  }
  __syncthreads();

  for (int node = threadIdx.x; node < p.nodes; node += kThreads) {
    const int64_t parent = p.parents[first + node], token = p.tokens[first + node];
    if (0 <= parent && parent < node && token == pick[parent]) {
      atomicMin(&picked_child[parent], node);
    }
  }
  __syncthreads();

  if (threadIdx.x != 0) return;
  int64_t* path = p.path + int64_t{blockIdx.x} * p.max_length;
  int64_t* emitted = p.emitted + int64_t{blockIdx.x} * p.max_length;
  int length = 0, last = 0;
  for (int node = 0; node < kMaxNodes && length < p.max_length; node = picked_child[node]) {
    path[length] = last = node;
    emitted[length++] = pick[node];
  }
  p.lengths[blockIdx.x] = length;
  p.bonus[blockIdx.x] = pick[last];
  for (; length < p.max_length; ++length) {
    path[length] = -1;
    emitted[length] = 0;
  }
}

}  // namespace ddtree::tree
