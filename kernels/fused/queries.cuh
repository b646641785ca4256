// From the down-projection's output: both norms, `q_b`, RoPE, and the KV store.
#pragma once

#include "tile.cuh"

namespace ddtree::fused {

constexpr int kNopeDim = 128, kRopeDim = 64, kHeadDim = kNopeDim + kRopeDim, kLatentDim = 512;
constexpr int kQueryChunks = 6;  // for a rank of up to 1,536. More would spill.
using QueryRow = Words<kQueryChunks>;

struct QueryParams {
  const bf16* x;  // [tokens, rank + 576]
  int64_t token_stride;
  int tokens, rank, outputs;
  const bf16 *query_gain, *latent_gain;
  float epsilon;
  const bf16* weights;  // [outputs, rank]
  const float* angles;  // [positions, 64]: cosines, then sines
  int positions_known;
  Indices positions, slots;  // older than the previous kernel, so they are read before it ends
  bf16* queries;  // [tokens, outputs]
  char* pool;
  int64_t pool_rows, pool_row_bytes;
  bool fp8_pool;
  int shards, shard;
};

// The cosine and the sine for a pair of neighbouring dimensions.
__device__ __forceinline__ float2 angle_of(const QueryParams& p, int token, int pair) {
  const int position = min(max(int(p.positions[token]), 0), p.positions_known - 1);
  const float* own = p.angles + int64_t{position} * kRopeDim + pair;
  return {own[0], own[kRopeDim / 2]};
}

__device__ __forceinline__ float2 rotate(float2 values, float2 angle) {
  return {values.x * angle.x - values.y * angle.y, values.y * angle.x + values.x * angle.y};
}

__device__ __forceinline__ float square(uint32_t pair) {
  const float2 values = unpack<bf16>(pair);
  return values.x * values.x + values.y * values.y;
}

__device__ __forceinline__ float2 product(uint32_t first, uint32_t second, float scale = 1) {
  const float2 a = unpack<bf16>(first), b = unpack<bf16>(second);
  return {a.x * b.x * scale, a.y * b.y * scale};
}

__device__ __forceinline__ void apply_gain(QueryRow& row, const QueryRow& gain) {
  const auto scaled = [](uint32_t weights, uint32_t gains) {
    const float2 pair = product(weights, gains);
    uint32_t packed = pack<bf16>(pair.x, pair.y);
    asm volatile("" : "+r"(packed));  // else the compiler moves this work past the wait
    return packed;
  };
#pragma unroll
  for (int i = 0; i < kQueryChunks; ++i) {
    const uint4 w = row.of_chunk[i], g = gain.of_chunk[i];
    row.of_chunk[i] = {scaled(w.x, g.x), scaled(w.y, g.y), scaled(w.z, g.z), scaled(w.w, g.w)};
  }
}

// The norm's gain goes into the weights before the inputs exist, and its divisor onto the sums.
__device__ __forceinline__ void project_queries(const QueryParams& p, int tile_index) {
  __shared__ Sums<> sums;
  __shared__ float squares[kWarps][kMostTokens];
  __shared__ float2 angles[kMostTokens][kTileRows / 2];
  const Lane lane;
  const int output = tile_index * kTileRows + 2 * lane.row;
  const bf16* row = p.weights + int64_t{output} * p.rank;
  Tile<kQueryChunks> tile(row, row + p.rank, {p.rank, warp_index(), kWarps});
  const QueryRow gain(p.query_gain, tile.chunks);
  apply_gain(tile.upper, gain);
  apply_gain(tile.lower, gain);
  const int past_nope = output % kHeadDim - kNopeDim;
#pragma unroll 1
  for (int token = warp_index() * kChunkWords + lane.pair; token < p.tokens;
       token += kWarps * kChunkWords) {
    angles[token][lane.row] = past_nope < 0 ? float2{1, 0} : angle_of(p, token, past_nope / 2);
  }
  ptx::wait_for_previous_kernel();

  for (int token_tile = 0; token_tile * kTileTokens < p.tokens; ++token_tile) {
    const QueryRow x = tile.inputs(p.x, p.token_stride, token_tile, p.tokens);
    sums.keep(token_tile, tile.times(x));
    float own = 0;
#pragma unroll
    for (const uint4& w : x.of_chunk) own += square(w.x) + square(w.y) + square(w.z) + square(w.w);
    own = sum_over_lanes(own, kChunkWords);
    if (lane.pair == 0) squares[warp_index()][token_tile * kTileTokens + lane.row] = own;
  }
  __syncthreads();
  sums.add_up(kWarps, p.tokens, [&](int token, float2 sum) {
    float total = 0;
    for (int warp = 0; warp < kWarps; ++warp) total += squares[warp][token];
    sum = rotate(sum, angles[token][lane.row]);
    const float scale = rsqrtf(__fdividef(total, p.rank) + p.epsilon);
    pair_at(p.queries + token * p.outputs + output) = pack<bf16>(sum.x * scale, sum.y * scale);
  });
}

// A warp for each token. As in SGLang's store, slot 0 is padding, and a slot lies on the shard of
// its remainder.
__device__ __forceinline__ void store_latent(const QueryParams& p, int token) {
  constexpr int kPairs = kLatentDim / 2 / ptx::kWarpSize;
  const int lane = Lane().index;
  uint32_t gains[kPairs], pairs[kPairs + 1];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    gains[i] = reinterpret_cast<const uint32_t*>(p.latent_gain)[i * ptx::kWarpSize + lane];
  }
  const float2 angle = angle_of(p, min(token, p.tokens - 1), lane);
  const int64_t slot = p.slots[min(token, p.tokens - 1)];
  ptx::wait_for_previous_kernel();
  if (token >= p.tokens) return;

  const auto* latent = reinterpret_cast<const uint32_t*>(p.x + token * p.token_stride + p.rank);
  float total = 0;
#pragma unroll
  for (int i = 0; i <= kPairs; ++i) pairs[i] = latent[i * ptx::kWarpSize + lane];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) total += square(pairs[i]);
  const float scale = rsqrtf(sum_over_lanes(total, ptx::kWarpSize) / kLatentDim + p.epsilon);
  const float2 rope = rotate(unpack<bf16>(pairs[kPairs]), angle);

  if (slot <= 0 || slot >= p.pool_rows * p.shards || uint32_t(slot) % p.shards != p.shard) return;
  char* row = p.pool + uint32_t(slot) / p.shards * p.pool_row_bytes;
#pragma unroll
  for (int i = 0; i <= kPairs; ++i) {
    const float2 values = i < kPairs ? product(pairs[i], gains[i % kPairs], scale) : rope;
    const int at = i * ptx::kWarpSize + lane;
    if (p.fp8_pool) {
      reinterpret_cast<uint16_t*>(row)[at] =
          __nv_cvt_float2_to_fp8x2(values, __NV_SATFINITE, __NV_E4M3);
    } else {
      reinterpret_cast<uint32_t*>(row)[at] = pack<bf16>(values.x, values.y);
    }
  }
}

// A block for each tile of `q_b`, and then one for each eight tokens' latents.
__global__ void __launch_bounds__(kThreads, 2)
    ddtree_fused_queries(const __grid_constant__ QueryParams p) {
  ptx::let_next_kernel_start();  // a `project`, which reads only weights before it waits
  const int past_tiles = int(blockIdx.x) - p.outputs / kTileRows;
  if (past_tiles < 0) {
    project_queries(p, blockIdx.x);
  } else {
    store_latent(p, past_tiles * kWarps + warp_index());
  }
}

}  // namespace ddtree::fused
