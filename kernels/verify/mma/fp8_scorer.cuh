// A scorer warp for fp8 pools. So that each value is widened once, the three scorers split the
// dimensions and not the rows. They trade partial scores, and each runs one group's softmax.
#pragma once

#include "fp8_queries.cuh"
#include "scorer.cuh"

namespace ddtree::verify::mma {

__device__ __forceinline__ void sync_scorers() {
  ptx::named_barrier_sync<1, kMaxGroups * ptx::kWarpSize>();
}

__device__ __forceinline__ void give_slice(Slices<true>& slices, int turn, int group, int slice,
                                           const Lane& lane, const TileScores& scores) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float (&c)[4] = scores.fragments[h];
    slices.partial_scores[turn][group][slice][h][lane.index] = {c[0], c[1], c[2], c[3]};
  }
}

template <int kSlices>
__device__ __forceinline__ TileScores sum_slices(const Slices<true>& slices, int turn, int group,
                                                 const Lane& lane) {
  TileScores scores;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    float4 sum = slices.partial_scores[turn][group][0][h][lane.index];
#pragma unroll
    for (int slice = 1; slice < kSlices; ++slice) {
      const float4 part = slices.partial_scores[turn][group][slice][h][lane.index];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    memcpy(scores.fragments[h], &sum, sizeof(sum));
  }
  return scores;
}

// As in `run_scorer`, each tile's softmax runs between the next tile's MMAs. A warp with no group
// of its own repeats the last one's softmax, and publishes nothing.
template <typename V, int kGroups>
__device__ __forceinline__ void run_fp8_scorer(const Params& p, Pipeline<V>& ring, Piece piece,
                                               int slice, int first_row) {
  const int group = min(slice, kGroups - 1), group_row = first_row + group * kGroupRows;
  const bool has_group = kGroups == kMaxGroups || slice < kGroups;
  Cursor<V::kStages> at;
  int turn = 0;
  do {
    const Lane lane;
    const Fp8Queries<V, kGroups, kMaxGroups> queries(p, piece.request, slice, first_row, lane);
    static_assert(queries.kChunks == 3);
    OnlineSoftmax softmax;
    int pending_stage = at.stage;
    uint32_t pending_hidden = ~0u;

    const auto update_pending = [&](bool exists, bool is_last, auto meanwhile) {
      sync_scorers();
      TileScores scores = sum_slices<kMaxGroups>(ring, turn ^ 1, group, lane);
      scores.hide(pending_hidden);
      float rescale[2];
      softmax.update(scores, rescale);
      if (is_last) softmax.normalise(scores, rescale);
      meanwhile();
      if (has_group) publish(ring.stages[pending_stage], group, lane, scores, rescale);
      if (exists) ring.scored[pending_stage].arrive();
    };
    for (int key = piece.begin; key < piece.end; key += kTileKeys, at.advance(), turn ^= 1) {
      const bool holds_nodes = key + kTileKeys > piece.prefix_len;
      const uint32_t hidden =
          holds_nodes ? TileScores::hidden(p, piece, key, group_row, p.heads) : 0;
      ring.loaded[at.stage].wait(at.parity);
      TileScores products[kGroups] = {};
      const auto multiply = [&](int chunk) {
        queries.multiply(ring.stages[at.stage], slice, chunk, lane, products);
      };
      multiply(0);
      update_pending(key != piece.begin, false, [&] { multiply(1); });
      multiply(2);
#pragma unroll
      for (int other = 0; other < kGroups; ++other) {
        products[other].scale(queries.scales[other]);
        give_slice(ring, turn, other, slice, lane, products[other]);
      }
      pending_stage = at.stage;
      pending_hidden = hidden;
    }
    update_pending(true, true, [] {});
    if (has_group) softmax.store_lse(p, piece, group_row);
  } while (next_piece(p, piece));
}

}  // namespace ddtree::verify::mma
