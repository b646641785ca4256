// A sliding window, measured from a node's depth.
#pragma once

#include "../split/warp.cuh"
#include "params.cuh"

namespace ddtree::gqa {

// The earlier nodes that a node sees. That is its depth in a tree, and its place in a block whose
// nodes all see each other.
__device__ __forceinline__ int depth_of(const Params& p, int request, int node) {
  if (p.mask == nullptr) return node;
  const uint8_t* row = p.mask + (int64_t{request} * p.nodes + node) * p.nodes;
  int depth = 0;
#pragma unroll 4
  for (int earlier = 0; earlier < node; ++earlier) depth += __ldg(row + earlier);
  return depth;
}

// The keys of the prefix that no node sees. The plan leaves them out.
__device__ __forceinline__ int keys_before_window(const Params& p, const Piece& piece) {
  return max(piece.prefix_len - p.window, 0);
}

// As `Scores::hidden`. Only a tile near the window's edge has any such keys.
template <int kKeys>
__device__ __forceinline__ uint32_t outside_window(const Params& p, const Piece& piece,
                                                   int first_key, int first_row) {
  const int ahead = first_key - max(piece.prefix_len, 0);
  if (p.nodes - 1 - min(ahead, 0) <= p.window) return 0;
  const Lane lane;
  uint32_t bits = 0;
#pragma unroll 1
  for (int r = 0; r < 2; ++r) {
    const int node = min((first_row + lane.row + 8 * r) / p.group, p.nodes - 1);
    const int depth = depth_of(p, piece.request, node);
#pragma unroll 1
    for (int k = 0; k < kKeys / 4; ++k) {
      int place = ahead + 8 * (k / 2) + 2 * lane.pair + k % 2;
      if (place > 0 && place < p.nodes) place = depth_of(p, piece.request, place);
      bits |= uint32_t{abs(depth - place) > p.window} << (2 * k + r);
    }
  }
  return bits;
}

}  // namespace ddtree::gqa
