// Cuts a batch's keys into equal partitions on the device, so one graph serves every length.
#pragma once

#include "../ptx.cuh"
#include "params.cuh"

namespace ddtree::verify {

constexpr int kPlanThreads = 256;
// Changing request costs a block about this many tiles: it stores its outputs and loads queries.
constexpr int kRequestGapTiles = 4;

struct PlanParams {
  Indices prefix_lens;
  Piece* pieces;  // [partitions + batch]; entry partitions + b starts request b
  int* starts;    // [batch + 1], in tiles
  int batch, nodes, max_prefix_len, partitions, min_partition_tiles;

  __device__ int prefix_len(int request) const {
    const int64_t len = prefix_lens[request];
    return len >= 0 && len <= max_prefix_len ? len : -1;
  }
  __device__ int keys(int request) const { return max(prefix_len(request), 0) + nodes; }
  __device__ int end_tile(int request) const { return starts[request + 1] - kRequestGapTiles; }
};

__device__ inline void lay_out_requests(const PlanParams& p, int lane) {
  int total = 0;
  if (lane == 0) p.starts[0] = 0;
  for (int first = 0; first < p.batch; first += ptx::kWarpSize) {
    const int request = first + lane;
    int sum = request < p.batch ? ceil_div(p.keys(request), kTileKeys) + kRequestGapTiles : 0;
    for (int step = 1; step < ptx::kWarpSize; step *= 2) {
      const int earlier = __shfl_up_sync(ptx::kAllLanes, sum, step);
      if (lane >= step) sum += earlier;
    }
    if (request < p.batch) p.starts[request + 1] = total + sum;
    total += __shfl_sync(ptx::kAllLanes, sum, ptx::kWarpSize - 1);
  }
}

__device__ inline Piece cut(const PlanParams& p, int request, int partition, int partition_tiles) {
  const int start = p.starts[request];
  const int limit = (partition + 1) * partition_tiles;
  Piece piece;
  piece.request = request;
  piece.begin = max(partition * partition_tiles - start, 0) * kTileKeys;
  piece.end = min((min(limit, p.end_tile(request)) - start) * kTileKeys, p.keys(request));
  piece.prefix_len = p.prefix_len(request);
  piece.first_partition = start / partition_tiles;
  piece.splits = (p.end_tile(request) - 1) / partition_tiles - piece.first_partition + 1;
  piece.partial = piece.splits > 1 ? partial_index(partition, piece.begin == 0) : -1;
  const bool has_next = request + 1 < p.batch && p.starts[request + 1] < limit;
  piece.next = has_next ? p.partitions + request + 1 : -1;
  return piece;
}

__device__ inline int first_request_past(const PlanParams& p, int tile) {
  int low = 0, high = p.batch;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (p.end_tile(middle) > tile) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

__global__ void __launch_bounds__(kPlanThreads) ddtree_plan(const PlanParams p) {
  if (threadIdx.x < ptx::kWarpSize) lay_out_requests(p, threadIdx.x);
  __syncthreads();
  const int tiles = max(ceil_div(p.end_tile(p.batch - 1), p.partitions), p.min_partition_tiles);

  for (int partition = threadIdx.x; partition < p.partitions; partition += kPlanThreads) {
    const int request = first_request_past(p, partition * tiles);
    const bool has_work = request < p.batch && p.starts[request] < (partition + 1) * tiles;
    p.pieces[partition] = has_work ? cut(p, request, partition, tiles) : Piece{};
  }
  for (int request = threadIdx.x; request < p.batch; request += kPlanThreads) {
    p.pieces[p.partitions + request] = cut(p, request, p.starts[request] / tiles, tiles);
  }
}

}  // namespace ddtree::verify
