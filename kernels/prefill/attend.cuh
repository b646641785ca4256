// Attention over expanded keys and values, on `mma.sync` and within sm_120's shared memory.
#pragma once

#include "products.cuh"

namespace ddtree::prefill {

// The warp's row i sees the tile's first `visible + i` keys, of the `count` that it has.
__device__ __forceinline__ void hide_unseen(TileScores (&scores)[kWarpTiles], int visible,
                                            int count) {
  const Lane lane;
#pragma unroll
  for (int row = 0; row < 2 * kWarpTiles; ++row) {
    const int seen = min(visible + 8 * row + lane.row, count) - 2 * lane.pair;
#pragma unroll
    for (int k = 0; k < TileScores::kRowScores; ++k) {
      if (8 * (k / 2) + k % 2 >= seen) scores[row / 2].at(row % 2, k) = -INFINITY;
    }
  }
}

template <typename T>
__device__ __forceinline__ void weigh(TileScores (&scores)[kWarpTiles], float scale,
                                      split::OnlineSoftmax (&softmax)[kWarpTiles],
                                      Outputs<T>& outputs, Weights& weights) {
#pragma unroll
  for (int tile = 0; tile < kWarpTiles; ++tile) {
    if (__any_sync(ptx::kAllLanes, softmax[tile].would_rescale(scores[tile], scale))) {
      float factors[2];
      softmax[tile].update(scores[tile], factors, scale);
      outputs.rescale(tile, factors);
    } else {
      softmax[tile].weigh(scores[tile], scale);
    }
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      weights[step][tile] = scores[tile].template operand<T>(step);
    }
  }
}

// It reads the work item again, which would otherwise hold registers throughout.
template <typename T>
__device__ __forceinline__ void store_results(const Params& p, int first_row,
                                              split::OnlineSoftmax (&softmax)[kWarpTiles],
                                              const Outputs<T>& outputs) {
  const Lane lane;
  const Work work = p.work[blockIdx.y];
  const Results results = work.part < 0 ? p.results : p.partials[work.part];
#pragma unroll
  for (int i = 0; i < 2 * kWarpTiles; ++i) {
    const float inverse = softmax[i / 2].finish(i % 2);
    const int row = first_row + 8 * i + lane.row;
    const int token = work.part < 0 ? work.first_token + row : row;
    if (row < work.tokens) {
      outputs.store(i / 2, i % 2, inverse, results.out.at(token, blockIdx.x));
      *results.lse.at(token, blockIdx.x) = softmax[i / 2].lse(i % 2) * split::kLn2;
    }
  }
}

// Block (x, y) takes head x of work item y.
template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    ddtree_prefill_attention(const __grid_constant__ Params p) {
  extern __shared__ uint4 shared[];
  Memory& memory = ptx::shared_ref<Memory>(shared);
  ptx::wait_for_previous_kernel();
  const Work work = p.work[blockIdx.y];
  start_tile(p, work.begin, work.end, memory.keys[0], memory.values[0]);

  // The shuffle tells the compiler that a warp takes one branch.
  const int warp = __shfl_sync(ptx::kAllLanes, threadIdx.x / ptx::kWarpSize, 0);
  const int first_row = warp * kWarpTokens, visible = work.visible + first_row;
  const int own_end = first_row < work.tokens ? visible + kWarpTokens - 1 : 0;
  const Queries<T> queries(p, work, first_row, memory);
  split::OnlineSoftmax softmax[kWarpTiles];
  Outputs<T> outputs;

  // Waits for a tile, and starts the next.
  const auto advance = [&](int tile) {
    ptx::wait_for_copies();
    ptx::named_barrier_sync<1, kThreads>();
    const unsigned next = tile + 1;
    start_tile(p, work.begin + next * kTileKeys, work.end, memory.keys[next % kKeyStages],
               memory.values[next % kValueStages]);
  };
  // Two warps share each scheduler. They meet the barrier at different places of the loop, so that
  // one's softmax runs under the other's MMAs.
  const bool lags = warp >= kWarps / 2;
  if (lags) advance(0);
  unsigned tile = 0;
  for (int key = work.begin; key < work.end; key += kTileKeys, ++tile) {
    if (!lags) advance(tile);
    Weights weights;
    if (key < own_end) {
      TileScores scores[kWarpTiles] = {};
      queries.score(memory, memory.keys[tile % kKeyStages], scores);
      if (key + kTileKeys > min(visible, work.end)) {
        hide_unseen(scores, visible - key, work.end - key);
      }
      weigh(scores, p.score_scale, softmax, outputs, weights);
    }
    if (lags) advance(tile + 1);
    if (key < own_end) outputs.add(weights, memory.values[tile % kValueStages]);
  }
  if (!lags) advance(tile);

  store_results(p, first_row, softmax, outputs);
}

}  // namespace ddtree::prefill
