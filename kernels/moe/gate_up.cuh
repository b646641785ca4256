// The gate and up projections, and their activation.
//
// A unit is one job's chunk of both. The units' groups, laid end to end, are cut into one equal
// share for each block, so eight experts fill the GPU as well as two hundred do.
#pragma once

#include <cmath>

#include "jobs.cuh"
#include "product.cuh"

namespace ddtree::moe {

constexpr int kGateUpWarps = 8, kGateUpBlocksAnSm = 2;
constexpr int kPrefetchedJobs = 16;
constexpr int kGateUpThreads = kGateUpWarps * ptx::kWarpSize;

// The part of a unit that lies in this block's share.
struct Piece {
  Job job;
  int chunk, begin, end;        // groups
  int first_block, last_block;  // of the unit

  // A share holds at most two unfinished pieces: one that continues a unit and one that starts one.
  __device__ __forceinline__ int partial(int block) const {
    return 2 * block + (block == first_block);
  }
};

// Calls `visit(column, output)` for each value that this thread finishes.
template <typename Visit>
__device__ __forceinline__ void for_own_outputs(const Piece& piece, Visit visit) {
  for (int at = threadIdx.x; at < piece.job.size * kChunkColumns; at += kGateUpThreads) {
    visit(at / kChunkColumns, at % kChunkColumns);
  }
}

__device__ __forceinline__ void activate(const Params& p, const Piece& piece, int column,
                                         int output, float2 gate_up) {
  const int row = piece.job.route(column) * p.down.groups * kGroupDims;
  p.activations[row + piece.chunk * kChunkColumns + output] =
      __float2bfloat16(gate_up.x / (1 + expf(-gate_up.x)) * gate_up.y);
}

// The last block to arrive adds the pieces. It does so in their order, so the bits never vary.
__device__ __forceinline__ void finish_if_last(const Params& p, const Piece& piece) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    int* arrivals = p.arrivals + piece.first_block;
    is_last = atomicAdd(arrivals, 1) == piece.last_block - piece.first_block;
    if (is_last) *arrivals = 0;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  for_own_outputs(piece, [&](int column, int output) {
    float2 sum = {0, 0};
#pragma unroll 4
    for (int block = piece.first_block; block <= piece.last_block; ++block) {
      const float* values = p.partials[piece.partial(block)][column] + output;
      sum = {sum.x + __ldcg(values), sum.y + __ldcg(values + kChunkColumns)};
    }
    activate(p, piece, column, output, sum);
  });
}

using WarpSums = float[kGateUpWarps][kJobRoutes][2 * kChunkColumns + 4];  // free of bank conflicts

__device__ __forceinline__ void multiply(const Params& p, const Piece& piece, WarpSums& of_warps) {
  const int warp = threadIdx.x / ptx::kWarpSize, lane = threadIdx.x % ptx::kWarpSize;
  const int token = piece.job.route(lane / 4) / p.top_k;
  const uint32_t* inputs = p.x + token * p.gate_up.groups * (kGroupDims / 2);
  Product<2, 2> product(p.gate_up, piece.job.expert, piece.chunk, inputs);
  product.sum(piece.begin + warp, piece.end, kGateUpWarps);
  product.for_each([&](int column, int output, float sum) { of_warps[warp][column][output] = sum; });
}

__device__ __forceinline__ void finish(const Params& p, const Piece& piece,
                                       const WarpSums& of_warps) {
  const bool is_whole = piece.first_block == piece.last_block;
  for_own_outputs(piece, [&](int column, int output) {
    float2 sum = {0, 0};
#pragma unroll
    for (const auto& own : of_warps) {
      sum = {sum.x + own[column][output], sum.y + own[column][output + kChunkColumns]};
    }
    if (is_whole) return activate(p, piece, column, output, sum);
    float* values = p.partials[piece.partial(blockIdx.x)][column] + output;
    values[0] = sum.x;
    values[kChunkColumns] = sum.y;
  });
  if (!is_whole) finish_if_last(p, piece);
}

__global__ void __launch_bounds__(kGateUpThreads, kGateUpBlocksAnSm)
    ddtree_experts_gate_up(const __grid_constant__ Params p) {
  __shared__ Jobs jobs;
  __shared__ Piece piece;  // here, because the product needs all of the registers
  __shared__ WarpSums of_warps;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  jobs.find<kGateUpThreads>(p);

  const int chunks = p.gate_up.chunks / 2, groups = p.gate_up.groups;
  const int total = jobs.count() * chunks * groups;
  const int share = max(ceil_div(total, gridDim.x), kGateUpWarps);
  const int end = min(int(blockIdx.x + 1) * share, total);
  for (int at = blockIdx.x * share; at < end; at += groups - at % groups) {
    if (threadIdx.x == 0) {
      const int unit = at / groups, first = unit * groups;
      piece = {jobs[unit / chunks],        unit % chunks, at - first,
               min(end - first, groups), first / share, (first + groups - 1) / share};
    }
    __syncthreads();
    multiply(p, piece, of_warps);
    // Memory would else stand idle until the down projection has started.
    const bool is_last = at + groups - at % groups >= end;
    if (is_last && threadIdx.x < min(jobs.count(), kPrefetchedJobs)) {
      p.down.prefetch(jobs[threadIdx.x].expert);
    }
    __syncthreads();
    finish(p, piece, of_warps);
    __syncthreads();
  }
}

}  // namespace ddtree::moe
