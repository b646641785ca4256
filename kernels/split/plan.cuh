// Cuts a batch's keys into equal partitions on the device, so one graph serves every length.
#pragma once

#include "params.cuh"

namespace ddtree::split {

constexpr int kPlanThreads = 256;
constexpr int kPlanWarps = kPlanThreads / ptx::kWarpSize;
// Changing request costs a block about this many tiles: it stores its outputs and loads queries.
constexpr int kRequestGapTiles = 4;

struct PlanParams {
  Indices prefix_lens;
  Piece* pieces;  // [partitions + batch]; entry partitions + b starts request b
  int* starts;    // [batch + 1], in tiles
  int batch, nodes, max_prefix_len, partitions, tile_keys, min_partition_tiles;
  int window;  // a longer prefix counts as its last so many keys

  __device__ int prefix_len(int request) const {
    const int64_t len = prefix_lens[request];
    return len >= 0 && len <= max_prefix_len ? len : -1;
  }
  __device__ int keys(int request) const {
    return min(max(prefix_len(request), 0), window) + nodes;
  }
  __device__ int tiles(int request) const { return ceil_div(keys(request), tile_keys); }
  __device__ int end_tile(int request) const { return starts[request] + tiles(request); }
};

template <typename Count>
__device__ inline int sum_over_requests(const PlanParams& p, int lane, Count count) {
  int sum = 0;
  for (int request = lane; request < p.batch; request += ptx::kWarpSize) sum += count(request);
  return __reduce_add_sync(ptx::kAllLanes, sum);
}

struct Layout {
  int partition_tiles;
  bool aligned;  // each request starts a partition; else they follow one another, with gaps
};

// Aligned if that makes partitions about as short, since no block then changes request. Each warp
// tries one length.
__device__ inline Layout choose_layout(const PlanParams& p, int warp, int lane) {
  __shared__ bool fits[kPlanWarps];
  const int tiles = sum_over_requests(p, lane, [&](int request) { return p.tiles(request); });
  const int least = ceil_div(tiles, ceil_div(tiles, p.min_partition_tiles));
  const int packed = max(ceil_div(tiles + (p.batch - 1) * kRequestGapTiles, p.partitions), least);
  const auto length = [&](int trial) { return max(packed + 1 - trial, least); };
  const auto needed = [&](int request) { return ceil_div(p.tiles(request), length(warp)); };
  const bool own_fits = sum_over_requests(p, lane, needed) <= p.partitions;
  if (lane == 0) fits[warp] = own_fits;
  __syncthreads();
  for (int trial = kPlanWarps - 1; trial >= 0; --trial) {
    if (fits[trial]) return {length(trial), true};
  }
  return {packed, false};
}

__device__ inline void lay_out_requests(const PlanParams& p, const Layout& layout, int lane) {
  const auto extent = [&](int tiles) {
    const int whole = layout.partition_tiles;
    return layout.aligned ? ceil_div(tiles, whole) * whole : tiles + kRequestGapTiles;
  };
  int total = 0;
  if (lane == 0) p.starts[0] = 0;
  for (int first = 0; first < p.batch; first += ptx::kWarpSize) {
    const int request = first + lane;
    int sum = request < p.batch ? extent(p.tiles(request)) : 0;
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
  piece.begin = max(partition * partition_tiles - start, 0) * p.tile_keys;
  piece.end = min((min(limit, p.end_tile(request)) - start) * p.tile_keys, p.keys(request));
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
  const int warp = threadIdx.x / ptx::kWarpSize, lane = threadIdx.x % ptx::kWarpSize;
  const Layout layout = choose_layout(p, warp, lane);
  if (warp == 0) lay_out_requests(p, layout, lane);
  __syncthreads();
  const int tiles = layout.partition_tiles;

  for (int partition = threadIdx.x; partition < p.partitions; partition += kPlanThreads) {
    const int request = first_request_past(p, partition * tiles);
    const bool has_work = request < p.batch && p.starts[request] < (partition + 1) * tiles;
    p.pieces[partition] = has_work ? cut(p, request, partition, tiles) : Piece{};
  }
  for (int request = threadIdx.x; request < p.batch; request += kPlanThreads) {
    p.pieces[p.partitions + request] = cut(p, request, p.starts[request] / tiles, tiles);
  }
}

}  // namespace ddtree::split
