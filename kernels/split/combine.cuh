// Merges the pieces of split requests.
//
// Each boundary between partitions owns a fixed number of blocks and lends them to the request
// that it cuts. So a request gets blocks in proportion to its splits, and a whole one gets none.
#pragma once

#include "merge.cuh"

namespace ddtree::split {

constexpr int kCombineWarps = 4;
constexpr int kCombineThreads = kCombineWarps * ptx::kWarpSize;
constexpr int kCombineBlockColumns = 512;  // a boundary gets one block for this many
constexpr int kLoadsInFlight = 8;
constexpr int kMostSharers = 32;  // threads that share the splits of one column

// This block's part in merging one request.
struct Share {
  int block, blocks, columns;
  uint4* out;
  float* lse;  // null if not asked for

  template <typename Head, typename T>
  __device__ __forceinline__ void store(int column, const Merge<T>& merge) const {
    out[column] = merge.result();
    if (lse != nullptr && column % kRowColumns<Head> == 0) {
      lse[column / kRowColumns<Head>] = merge.natural_lse();
    }
  }
};

// A thread takes all splits of several columns.
template <typename Head, typename T, int kSplits>
__device__ __forceinline__ void merge_few(const Params& p, const Piece& piece, const Share& share) {
  constexpr int kColumns = kLoadsInFlight / kSplits;
  const int stride = share.blocks * kCombineThreads;
  for (int first = share.block * kCombineThreads + threadIdx.x; first < share.columns;
       first += kColumns * stride) {
    Fetched<Head, kSplits> fetched[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      fetched[i].load(p, piece, min(first + i * stride, share.columns - 1), 0, 1);
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      Merge<T> merge;
      fetched[i].add_to(merge);
      if (first + i * stride < share.columns) share.store<Head>(first + i * stride, merge);
    }
  }
}

// The whole block shares the splits of a few columns, so that each request to L2 is a whole line.
template <typename Head, typename T>
__device__ __forceinline__ void merge_many(const Params& p, const Piece& piece,
                                           const Share& share) {
  __shared__ float of_threads[kCombineThreads][sizeof(Merge<T>) / sizeof(float)];
  constexpr bool kMayOverrun = kRowColumns<Head> % (kCombineThreads / 2) != 0;
  int sharers = 2;  // of a column
  while (sharers < kMostSharers && sharers * kLoadsInFlight < piece.splits) sharers *= 2;
  const int width = kCombineThreads / sharers;
  for (int first = share.block * width; first < share.columns; first += share.blocks * width) {
    const int own = first + threadIdx.x % width;
    const int column = kMayOverrun ? min(own, share.columns - 1) : own;
    Merge<T> merge;
    for (int split = threadIdx.x / width; split < piece.splits; split += sharers * kLoadsInFlight) {
      Fetched<Head, kLoadsInFlight> fetched;
      fetched.load(p, piece, column, split, sharers);
      fetched.add_to(merge);
    }
    __syncwarp();
    merge.reduce(width);
    memcpy(of_threads[threadIdx.x], &merge, sizeof(merge));
    __syncthreads();
    if (threadIdx.x < width && column == own) {
      const int stride = max(width, ptx::kWarpSize);
      for (int thread = threadIdx.x + stride; thread < kCombineThreads; thread += stride) {
        Merge<T> other;
        memcpy(&other, of_threads[thread], sizeof(other));
        merge.add(other);
      }
      share.store<Head>(column, merge);
    }
    __syncthreads();
  }
}

template <typename Head, typename T>
__global__ void __launch_bounds__(kCombineThreads)
    ddtree_combine(const __grid_constant__ Params p) {
  ptx::let_next_kernel_start();
  const int partition = blockIdx.y + 1;
  const Piece piece = p.plan[partition];
  // Idle blocks wait too: later kernels take this one's end to mean that all outputs are written.
  ptx::wait_for_previous_kernel();
  if (piece.begin == 0) return;

  const int boundary = partition - piece.first_partition - 1;
  const int columns = p.rows * kRowColumns<Head>;
  const Share share = {int(boundary * gridDim.x + blockIdx.x), int((piece.splits - 1) * gridDim.x),
                       columns, reinterpret_cast<uint4*>(p.out) + int64_t{piece.request} * columns,
                       p.lse == nullptr ? nullptr : p.lse + int64_t{piece.request} * p.rows};
  if (piece.splits <= 2) {
    merge_few<Head, T, 2>(p, piece, share);
  } else if (piece.splits <= 4) {
    merge_few<Head, T, 4>(p, piece, share);
  } else if (piece.splits <= kLoadsInFlight) {
    merge_few<Head, T, kLoadsInFlight>(p, piece, share);
  } else {
    merge_many<Head, T>(p, piece, share);
  }
}

}  // namespace ddtree::split
