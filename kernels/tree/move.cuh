// Moves the KV rows of an accepted path to its request's first node slots, in every layer at once.
#pragma once

#include "../layer.cuh"

namespace ddtree::tree {

struct MoveParams {
  const Layer* layers;
  const int64_t* slots;  // [batch, nodes], with rows slots_stride apart
  int64_t slots_stride;
  const int64_t* path;  // [batch, max_length], rising, then -1
  int nodes, max_length;
};

constexpr int kMoveThreads = 128;
constexpr int kRowsInFlight = 8;

// Grid (batch, layers). A row may be both a source and a target, but path[i] >= i, so it is read
// no later than it is written. One thread owns a column of all rows, and so needs no barrier.
__global__ void __launch_bounds__(kMoveThreads) ddtree_move_accepted(MoveParams p) {
  const Layer layer = p.layers[blockIdx.y];
  const int64_t* slots = p.slots + blockIdx.x * p.slots_stride;
  const int64_t* path = p.path + int64_t{blockIdx.x} * p.max_length;
  uint4* pool = reinterpret_cast<uint4*>(layer.address);
  const int columns = layer.row_bytes / sizeof(uint4);
  const auto in_pool = [&](int64_t slot) { return 0 <= slot && slot < layer.rows; };

  // Place 0 moves too when the path is one rank's share, which need not start at the root.
  for (int first = 0; first < p.max_length; first += kRowsInFlight) {
    int64_t source[kRowsInFlight], target[kRowsInFlight];
    bool moves[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int place = first + i;
      const int64_t node = place < p.max_length ? path[place] : -1;
      const bool displaced = place < node && node < p.nodes;
      source[i] = displaced ? slots[node] : -1;
      target[i] = displaced ? slots[place] : -1;
      moves[i] = in_pool(source[i]) && in_pool(target[i]);
    }
    for (int column = threadIdx.x; column < columns; column += kMoveThreads) {
      uint4 held[kRowsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (moves[i]) held[i] = pool[source[i] * columns + column];
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (moves[i]) pool[target[i] * columns + column] = held[i];
      }
    }
  }
}

}  // namespace ddtree::tree
