// A scorer warp: turns each tile of keys into softmax weights for its sixteen rows.
#pragma once

#include "../../split/softmax.cuh"
#include "queries.cuh"

namespace ddtree::verify::mma {

using TileScores = Scores<kTileKeys>;

template <typename V>
__device__ __forceinline__ void publish(Stage<V>& stage, int group, const Lane& lane,
                                        const TileScores& weights, const float (&rescale)[2]) {
  stage.weights[group][lane.index] = weights.operand<typename V::Operand>(0);
  if (lane.pair < 2) {
    stage.lines[lane.row + 8 * lane.pair].rescale[group] = lane.pair == 0 ? rescale[0] : rescale[1];
  }
}

// This warp sets the block's pace, so each tile's softmax runs between the next tile's MMAs.
template <typename V>
__device__ __forceinline__ void run_scorer(const Params& p, Pipeline<V>& ring, Piece piece,
                                           int group, int first_row) {
  Cursor<V::kStages> at;
  do {
    const Lane lane;
    const Queries<V> queries(p, piece.request, first_row, lane);
    OnlineSoftmax softmax;
    float rescale[2];
    // Before the first tile comes one of hidden keys, whose weights are never announced.
    TileScores pending = {};
    pending.hide(~0u);
    int pending_stage = at.stage;

    for (int key = piece.begin; key < piece.end; key += kTileKeys, at.advance()) {
      const bool holds_nodes = key + kTileKeys > piece.prefix_len;
      const uint32_t hidden =
          holds_nodes ? TileScores::hidden(p, piece, key, first_row, p.heads) : 0;
      ring.loaded[at.stage].wait(at.parity);
      TileScores scores;
      softmax.update(pending, rescale);
      queries.multiply(ring.stages[at.stage], lane, scores.fragments, [&] {
        publish(ring.stages[pending_stage], group, lane, pending, rescale);
        if (key != piece.begin) ring.scored[pending_stage].arrive();
      });
      scores.scale({p.score_scale, p.score_scale});
      scores.hide(hidden);
      pending = scores;
      pending_stage = at.stage;
    }
    softmax.update(pending, rescale);
    softmax.normalise(pending, rescale);
    publish(ring.stages[pending_stage], group, lane, pending, rescale);
    ring.scored[pending_stage].arrive();
    softmax.store_lse(p, piece, first_row);
  } while (next_piece(p, piece));
}

}  // namespace ddtree::verify::mma
