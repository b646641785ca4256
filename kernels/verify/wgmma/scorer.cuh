// The scorer: turns each tile of keys into softmax weights for the block's rows.
#pragma once

#include "../../split/softmax.cuh"
#include "pipeline.cuh"

namespace ddtree::verify::wgmma {

using TileScores = Scores<kTileKeys>;

// With its left operand in registers, an MMA reads half as much shared memory.
template <typename T>
class Queries {
 public:
  // Takes this warp's sixteen rows out of the ring. `rows` of them exist. They take the sign
  // of the softmax scale.
  __device__ __forceinline__ Queries(Pipeline& ring, Cursor<kStages>& at, int warp, int rows,
                                     float scale) {
    const Lane lane;
    ring.loaded[at.stage].wait(at.parity);
    // Rows past the end become zeros, and their outputs are not stored.
    const uint32_t upper = lane.row < rows ? ~0u : 0, lower = lane.row + 8 < rows ? ~0u : 0;
    const uint32_t signs = scale < 0 ? 0x80008000u : 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 m = ptx::load_matrices(ring.tiles[at.stage].fragment(step, warp, lane));
      const uint4 fragment = {(m.x ^ signs) & upper, (m.y ^ signs) & lower, (m.z ^ signs) & upper,
                              (m.w ^ signs) & lower};
      if (step < kSharedSteps) {
        ring.queries[step].store(warp, lane, fragment);
      } else {
        held_[step - kSharedSteps] = fragment;
      }
    }
    ptx::show_shared_to_mmas();
    ring.scored[at.stage].arrive();
    at.advance();
    sync_scorer();
  }

  // Calls `near_end` when a few MMAs are still to run.
  template <typename Callback>
  __device__ __forceinline__ void multiply(const Pipeline& ring, const Tile& keys,
                                           TileScores& scores, Callback near_end) const {
    constexpr int kStepsLeft = 6;
    const uint64_t queries = ring.queries[0].description();
    ptx::begin_mmas(scores.fragments);
    ptx::mma_64x64<T, false>(scores.fragments, queries, keys.along_rows(0));
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      if (step == kSteps - kStepsLeft) ptx::commit_mmas();
      if (step < kSharedSteps) {
        const uint64_t left = ptx::moved_by(queries, step * sizeof(QueryStep));
        ptx::mma_64x64<T, true>(scores.fragments, left, keys.along_rows(step));
      } else {
        ptx::mma_64x64<T>(scores.fragments, held_[step - kSharedSteps], keys.along_rows(step));
      }
    }
    ptx::commit_mmas();
    ptx::wait_for_all_but_the_last_commit();
    near_end();
    ptx::wait_for_mmas(scores.fragments);
  }

 private:
  uint4 held_[kSteps - kSharedSteps];
};

template <typename T>
__device__ __forceinline__ void publish(Pipeline& ring, int stage, int warp,
                                        const TileScores& weights, const float (&rescale)[2]) {
  const Lane lane{int(threadIdx.x % ptx::kWarpSize)};
  sync_scorer();  // every warp has read the rope
#pragma unroll
  for (int step = 0; step < kTileKeys / 16; ++step) {
    ptx::store_matrices(ring.tiles[stage].fragment(4 * kWeightsPanel + step, warp, lane),
                        weights.operand<T>(step));
  }
  if (lane.pair == 0) ring.rescale[stage][8 * warp + lane.row] = {rescale[0], rescale[1]};
}

template <typename T>
__device__ __forceinline__ void run_scorer(const Params& p, Pipeline& ring, Piece piece, int warp,
                                           int first_row) {
  const float scale = fmaxf(fabsf(p.score_scale), 1e-30f);  // zero would make hidden keys NaN
  Cursor<kStages> at;
  do {
    if (p.mask != nullptr && piece.end > piece.prefix_len) {  // the last tiles would wait for it
      const Lane lane;
      const int node = min(first_row + lane.index / 2, p.rows - 1) / p.heads;
      const int64_t row = int64_t{piece.request} * p.nodes + node;
      ptx::prefetch(p.mask + row * p.nodes + lane.index % 2 * (p.nodes - 1));
    }
    const Queries<T> queries(ring, at, warp, p.rows - first_row, p.score_scale);
    OnlineSoftmax softmax;
    int last_stage = at.stage;
    for (int key = piece.begin; key < piece.end; key += kTileKeys, at.advance()) {
      const bool holds_nodes = key + kTileKeys > piece.prefix_len;
      const uint32_t hidden =
          holds_nodes ? TileScores::hidden(p, piece, key, first_row, p.heads) : 0;
      ring.loaded[at.stage].wait(at.parity);
      ptx::show_shared_to_mmas();  // these keys, and the last tile's weights
      TileScores scores;
      // Announced this late, the accumulators' MMAs fall under this tile's softmax.
      queries.multiply(ring, ring.tiles[at.stage], scores, [&] {
        if (key != piece.begin) ring.scored[last_stage].arrive();
      });
      if (holds_nodes) scores.hide(hidden);
      float rescale[2];
      softmax.update(scores, rescale, scale);
      if (key + kTileKeys >= piece.end) softmax.normalise(scores, rescale);
      publish<T>(ring, last_stage = at.stage, warp, scores, rescale);
    }
    ptx::show_shared_to_mmas();
    ring.scored[last_stage].arrive();
    softmax.store_lse(p, piece, first_row);
  } while (next_piece(p, piece));
}

}  // namespace ddtree::verify::wgmma
