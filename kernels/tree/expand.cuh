// Best-first growth of one request's tree, a block each.
//
// Every node offers its likeliest child that is not in the tree yet. The best offer joins, and of
// equal offers the earliest node's. A child is never likelier than its parent or an earlier sibling,
// so the first k nodes are the k likeliest paths.
//
// A position has one list, or in a lattice one for each of the `fan` tokens that may come before it.
// There the tokens count from 0 at each position, and the root reads the first list.
#pragma once

#include "candidates.cuh"

namespace ddtree::tree {

struct ExpandParams {
  Lists lists;  // one part, with batch * max_depth * fan rows
  const int64_t* root_tokens;
  int64_t root_stride;
  int max_depth, fan, nodes;
  int64_t *tokens, *parents, *depths;  // [batch, nodes]
  float* log_probs;                    // [batch, nodes]
  uint8_t* mask;                       // [batch, nodes, nodes]
};

constexpr int kNoOffer = INT32_MIN;  // below ordered(-inf)

struct Growth {
  int parent[kMaxNodes], depth[kMaxNodes];
  int token[kMaxNodes];
  float log_prob[kMaxNodes];
  int children[kMaxNodes];
  int offer[kMaxNodes];  // ordered(the next child's log-probability)
  int offered_token[kMaxNodes];

  __device__ __forceinline__ void renew_offer(const ExpandParams& p, int node) {
    offer[node] = kNoOffer;
    if (depth[node] >= p.max_depth || children[node] >= p.lists.length) return;
    const int row = (blockIdx.x * p.max_depth + depth[node]) * p.fan + (p.fan > 1) * token[node];
    const Key key = p.lists.keys(0, row)[children[node]];
    if (key == kNoKey) return;
    const float logit = logit_of(key);
    const float step = logit == -INFINITY ? logit : fminf(logit - p.lists.lse(0, row), 0.0f);
    offer[node] = ordered(log_prob[node] + step);
    offered_token[node] = token_of(key);
  }

  __device__ __forceinline__ void add_root(const ExpandParams& p) {
    parent[0] = -1;
    token[0] = depth[0] = children[0] = 0;
    log_prob[0] = 0;
    renew_offer(p, 0);
  }

  __device__ __forceinline__ void add_child(const ExpandParams& p, int node, int of) {
    parent[node] = of;
    depth[node] = depth[of] + 1;
    token[node] = offered_token[of];
    log_prob[node] = unordered(offer[of]);
    children[node] = 0;
    ++children[of];
    renew_offer(p, of);
    renew_offer(p, node);
  }

  // When every path is in the tree: a twin of the root's child 0, which acceptance finds first.
  __device__ __forceinline__ void add_filler(int node) {
    parent[node] = token[node] = 0;
    depth[node] = 1;
    log_prob[node] = -INFINITY;
    offer[node] = kNoOffer;
  }

  // Called by one whole warp.
  __device__ __forceinline__ void grow(const ExpandParams& p) {
    const int lane = threadIdx.x;
    if (lane == 0) add_root(p);
    for (int node = 1; node < p.nodes; ++node) {
      __syncwarp();
      int own_best = kNoOffer, own_bidder = 0;
      for (int bidder = lane; bidder < node; bidder += kWarpSize) {
        if (offer[bidder] > own_best) {
          own_best = offer[bidder];
          own_bidder = bidder;
        }
      }
      const int best = __reduce_max_sync(kWholeWarp, own_best);
      const int winner = __reduce_min_sync(kWholeWarp, own_best == best ? own_bidder : kMaxNodes);
      __syncwarp();
      if (lane == 0) best == kNoOffer ? add_filler(node) : add_child(p, node, winner);
    }
  }
};

__global__ void __launch_bounds__(kThreads) ddtree_expand(ExpandParams p) {
  __shared__ Growth tree;
  const int64_t first = int64_t{blockIdx.x} * p.nodes;
  uint8_t* mask = p.mask + first * p.nodes;

  if (threadIdx.x < kWarpSize) {
    tree.grow(p);
  } else {
    constexpr int kOthers = kThreads - kWarpSize;
    for (int cell = threadIdx.x - kWarpSize; cell < p.nodes * p.nodes; cell += kOthers) {
      mask[cell] = 0;
    }
  }
  __syncthreads();

  for (int node = threadIdx.x; node < p.nodes; node += kThreads) {
    p.tokens[first + node] = node ? tree.token[node] : p.root_tokens[blockIdx.x * p.root_stride];
    p.parents[first + node] = tree.parent[node];
    p.depths[first + node] = tree.depth[node];
    p.log_probs[first + node] = tree.log_prob[node];
    for (int seen = node; seen >= 0; seen = tree.parent[seen]) mask[node * p.nodes + seen] = 1;
  }
}

}  // namespace ddtree::tree
