// Moves KV rows in every layer at once, as if all were read before any is written.
#pragma once

#include "../layer.cuh"

namespace ddtree::defrag {

constexpr int kPermuteThreads = 1024;
constexpr int kSlabColumns = 128 / sizeof(uint4);  // a cache line of each row
constexpr int kRowsAtOnce = kPermuteThreads / kSlabColumns;
constexpr int kRowsHeld = 8;
constexpr int kMostMoves = kRowsAtOnce * kRowsHeld;

// Grid (slabs, layers). A block holds its slab of all the moving rows in registers, so rows may
// trade places with no scratch memory and no free slot.
__global__ void __launch_bounds__(kPermuteThreads, 1)
    ddtree_permute_rows(const Layer* layers, const int32_t* sources, const int32_t* targets,
                        int moves) {
  const Layer layer = layers[blockIdx.y];
  const int64_t columns = layer.row_bytes / sizeof(uint4);
  if (blockIdx.x * kSlabColumns >= columns) return;
  const int column = blockIdx.x * kSlabColumns + threadIdx.x % kSlabColumns;
  const int first = threadIdx.x / kSlabColumns;
  if (column >= columns) moves = 0;
  uint4* pool = reinterpret_cast<uint4*>(layer.address) + column;

  uint4 held[kRowsHeld] = {};
#pragma unroll
  for (int i = 0; i < kRowsHeld; ++i) {
    const int move = first + i * kRowsAtOnce;
    if (move < moves) held[i] = pool[sources[move] * columns];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRowsHeld; ++i) {
    const int move = first + i * kRowsAtOnce;
    if (move < moves) pool[targets[move] * columns] = held[i];
  }
}

}  // namespace ddtree::defrag
