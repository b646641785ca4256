// The scorers for fp8 pools, in a block with one group of rows. That has too few MMAs to hide a
// softmax, so two warps only multiply, and the third runs only the softmax.
#pragma once

#include "fp8_scorer.cuh"

namespace ddtree::verify::mma {

constexpr int kLoneGroupSlices = 2;

template <typename V>
__device__ __forceinline__ void multiply_lone_group(const Params& p, Pipeline<V>& ring, Piece piece,
                                                    int slice, int first_row) {
  Cursor<V::kStages> at;
  int turn = 0;
  do {
    const Lane lane;
    const Fp8Queries<V, 1, kLoneGroupSlices> queries(p, piece.request, slice, first_row, lane);
    for (int key = piece.begin; key < piece.end; key += kTileKeys, at.advance(), turn ^= 1) {
      ring.loaded[at.stage].wait(at.parity);
      TileScores even[1] = {}, odd[1] = {};  // independent sums hide the latency of an MMA
#pragma unroll
      for (int chunk = 0; chunk < queries.kChunks; ++chunk) {
        queries.multiply(ring.stages[at.stage], slice, chunk, lane, chunk % 2 ? odd : even);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) even[0].at(i % 2, i / 2) += odd[0].at(i % 2, i / 2);
      even[0].scale(queries.scales[0]);
      give_slice(ring, turn, 0, slice, lane, even[0]);
      ring.scored[at.stage].arrive();
      sync_scorers();
    }
  } while (next_piece(p, piece));
}

template <typename V>
__device__ __forceinline__ void run_lone_group_softmax(const Params& p, Pipeline<V>& ring,
                                                       Piece piece, int first_row) {
  Cursor<V::kStages> at;
  int turn = 0;
  do {
    const Lane lane;
    OnlineSoftmax softmax;
    for (int key = piece.begin; key < piece.end; key += kTileKeys, at.advance(), turn ^= 1) {
      const bool holds_nodes = key + kTileKeys > piece.prefix_len;
      const uint32_t hidden =
          holds_nodes ? TileScores::hidden(p, piece, key, first_row, p.heads) : 0;
      ring.loaded[at.stage].wait(at.parity);  // so the stage's last weights have been read
      sync_scorers();
      TileScores scores = sum_slices<kLoneGroupSlices>(ring, turn, 0, lane);
      scores.hide(hidden);
      float rescale[2];
      softmax.update(scores, rescale);
      if (key + kTileKeys >= piece.end) softmax.normalise(scores, rescale);
      publish(ring.stages[at.stage], 0, lane, scores, rescale);
      ring.scored[at.stage].arrive();
    }
    softmax.store_lse(p, piece, first_row);
  } while (next_piece(p, piece));
}

}  // namespace ddtree::verify::mma
