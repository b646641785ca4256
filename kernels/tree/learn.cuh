// Adds a step's outcome to the counts.
#pragma once

#include "scale.cuh"

namespace ddtree::tree {

struct LearnParams {
  const int64_t *tokens, *parents, *depths;  // [batch, nodes]
  const uint8_t* mask;                       // [batch, nodes, nodes]
  const Promise* promises;                   // [batch, nodes]
  const int64_t *path, *emitted;             // [batch, max_length]
  int batch, nodes, max_length;
  Counts* counts;  // [kCells]
};

// The target picked this node's token, but did not verify it. What would have followed is unknown,
// so each path through it counts as having come by the chance that it had from there.
__device__ __forceinline__ void credit_descendants(const LearnParams& p, int first, int node) {
  const int reached = max(p.promises[first + node].of_path, 1);
  for (int below = node + 1; below < p.nodes; ++below) {
    if (!p.mask[int64_t{first + below} * p.nodes + node]) continue;
    const Promise promise = p.promises[first + below];
    atomicAdd(&p.counts[tenth_of(promise)].came, promise.of_path * kOne / reached);
  }
}

// One block. The target's pick at a parent judges all of its children, verified or not.
__global__ void __launch_bounds__(kThreads) ddtree_learn(LearnParams p) {
  for (int at = threadIdx.x; at < p.batch * p.nodes; at += kThreads) {
    const Promise promise = p.promises[at];
    if (promise.cell < 0) continue;
    const int node = at % p.nodes, depth = p.depths[at];
    const int64_t place = int64_t{at / p.nodes} * p.max_length + depth - 1;
    const bool is_judged = depth <= p.max_length && p.path[place] == p.parents[at];
    const bool came = is_judged && p.emitted[place] == p.tokens[at];
    const auto count = [&](int cell, int promised) {
      atomicAdd(&p.counts[cell].nodes, kOne);
      atomicAdd(&p.counts[cell].promised, promised);
      if (came) atomicAdd(&p.counts[cell].came, kOne);
    };
    count(tenth_of(promise), promise.of_path);
    if (!is_judged) continue;
    count(group_of(promise.cell), promise.prior);
    count(promise.cell, promise.prior);
    count(level_of(promise), promise.of_cell);
    if (came && (depth == p.max_length || p.path[place + 1] != node)) {
      credit_descendants(p, at - node, node);
    }
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell < kCells; cell += kThreads) {
    const Counts counts = p.counts[cell];
    if (counts.nodes > (cell < kFirstTenth ? kMemory : kTenthMemory)) {
      p.counts[cell] = {counts.nodes / 2, counts.promised / 2, counts.came / 2};
    }
  }
}

}  // namespace ddtree::tree
