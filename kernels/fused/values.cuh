// Merges attention's splits, and multiplies each head's latent by its `w_vc`.
#pragma once

#include "../split/merge.cuh"
#include "queries.cuh"

namespace ddtree::fused {

struct Latent {
  static constexpr int kValueDim = kLatentDim;
};
constexpr int kValueDim = 128;
constexpr int kValueSharers = kLatentDim / kWarpValues;  // warps for a tile
constexpr int kValueWarps = kValueDim / kTileRows * kValueSharers;
constexpr int kLatentWords = split::kRowColumns<Latent>;
constexpr int kWarpWords = kLatentWords / kValueWarps;  // that a warp merges
constexpr int kSplitSharers = ptx::kWarpSize / kWarpWords, kSplitsInFlight = 4;

// Its `plan` starts at the requests' own entries.
struct ValueParams : split::Params {
  const bf16* weights;  // [heads, 128, 512]
  bf16* values;         // [tokens, heads, 128]
  int tokens, block_tokens;
};

// One word of a head's latent. Attention has written a whole request's to `out` already.
__device__ __forceinline__ uint4 merged(const ValueParams& p, const split::Piece& piece, int token,
                                        int head, int word) {
  const int row = token * p.heads + head, lane = Lane().index;
  if (piece.splits == 1) return reinterpret_cast<const uint4*>(p.out)[row * kLatentWords + word];

  split::Merge<bf16> merge;
  for (int first = 0; first < piece.splits; first += kSplitSharers * kSplitsInFlight) {
    split::Fetched<Latent, kSplitsInFlight> fetched;
    fetched.load(p, piece, row % p.rows * kLatentWords + word, first + lane / kWarpWords,
                 kSplitSharers);
    fetched.add_to(merge);
  }
  merge.reduce(kWarpWords);
  if (p.lse != nullptr && threadIdx.x == 0) p.lse[row] = merge.natural_lse();
  return merge.result();
}

// Block (x, y) holds all weights of head y, for the x-th `block_tokens` tokens. So each partial
// result is read once.
__global__ void __launch_bounds__(kValueWarps* ptx::kWarpSize)
    ddtree_fused_values(const __grid_constant__ ValueParams p) {
  constexpr int kPaddedWords = kLatentWords + kChunkWords;  // two rows' chunks share no bank
  __shared__ uint4 latents[kTileTokens][kPaddedWords];
  __shared__ Sums<kValueWarps, kTileTokens> sums;
  __shared__ split::Piece pieces[kTileTokens];
  ptx::let_next_kernel_start();  // so that `o_proj` fetches its weights during attention
  const Lane lane;
  const int head = blockIdx.y, output = warp_index() / kValueSharers * kTileRows + 2 * lane.row;
  const bf16* row = p.weights + (head * kValueDim + output) * kLatentDim;
  const Chunks chunks(kLatentDim, warp_index() % kValueSharers, kValueSharers);
  const Tile<> tile(row, row + kLatentDim, chunks);
  const int first = blockIdx.x * p.block_tokens, tokens = min(p.block_tokens, p.tokens - first);
  if (threadIdx.x < tokens) pieces[threadIdx.x] = p.plan[(first + threadIdx.x) / p.nodes];
  __syncthreads();
  ptx::wait_for_previous_kernel();

  const int word = warp_index() * kWarpWords + lane.index % kWarpWords;
  for (int token = 0; token < tokens; ++token) {
    const uint4 own = merged(p, pieces[token], first + token, head, word);
    if (lane.index < kWarpWords) latents[token][word] = own;
  }
  __syncthreads();
  sums.multiply(tile, reinterpret_cast<const bf16*>(latents), kPaddedWords * kWordValues, tokens);
  __syncthreads();
  sums.add_up(kValueSharers, tokens, [&](int token, float2 sum) {
    bf16* own = p.values + ((first + token) * p.heads + head) * kValueDim;
    pair_at(own + output) = pack<bf16>(sum.x, sum.y);
  });
}

}  // namespace ddtree::fused
