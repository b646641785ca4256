// A scorer warp: turns each tile of keys into softmax weights for its sixteen rows.
#pragma once

#include <cmath>

#include "queries.cuh"

namespace ddtree::verify {

// A row keeps its reference score until a new one passes it by this much (base 2). That makes
// rescaling the outputs rare, and weights of up to 256 are safe in fp16.
constexpr float kRescaleSlack = 8.0f;

// A lane's scores: [r][k] is its row r against the tile's key `tile_key(lane, k)`.
using Scores = float[2][4];

__device__ __forceinline__ int tile_key(const Lane& lane, int k) {
  return 8 * (k / 2) + 2 * lane.pair + k % 2;
}

// Bit 4r + k is set if row r may not see key k.
__device__ __forceinline__ uint32_t hidden_keys(const Params& p, const Piece& piece, int first_key,
                                                const int (&rows)[2], const Lane& lane) {
  uint32_t hidden = 0;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int node = min(rows[r], p.rows - 1) / p.heads;
    const int64_t mask_row = (int64_t{piece.request} * p.nodes + node) * p.nodes;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int other = first_key + tile_key(lane, k) - max(piece.prefix_len, 0);
      bool sees = other <= node;
      if (p.mask != nullptr) {
        const bool allowed = __ldg(p.mask + mask_row + min(max(other, 0), p.nodes - 1));
        sees = (other < 0) | (allowed & (other < p.nodes));
      }
      hidden |= uint32_t{!sees} << (4 * r + k);
    }
  }
  return hidden;
}

struct OnlineSoftmax {
  float reference[2] = {kNoScore, kNoScore};
  float sum[2] = {0.0f, 0.0f};  // over this lane's keys only, until `normalise`

  // Turns scores into weights, and gives the factors that bring earlier outputs to their scale.
  __device__ __forceinline__ void weigh(Scores& scores, float (&rescale)[2]) {
    float peak[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      peak[r] = fmaxf(fmaxf(scores[r][0], scores[r][1]), fmaxf(scores[r][2], scores[r][3]));
      rescale[r] = 1.0f;
    }
    if (__any_sync(ptx::kAllLanes, passes(peak[0], 0) || passes(peak[1], 1))) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        peak[r] = fmaxf(peak[r], __shfl_xor_sync(ptx::kAllLanes, peak[r], 1));
        peak[r] = fmaxf(peak[r], __shfl_xor_sync(ptx::kAllLanes, peak[r], 2));
        // Each row decides alone, so its bits never depend on keys that it cannot see.
        if (passes(peak[r], r)) {
          rescale[r] = ptx::exp2(reference[r] - peak[r]);
          reference[r] = peak[r];
        }
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (float& score : scores[r]) score = ptx::exp2(score - reference[r]);
      sum[r] = sum[r] * rescale[r] + (scores[r][0] + scores[r][1]) + (scores[r][2] + scores[r][3]);
    }
  }

  // Folds the division by the sum into the last tile, so the accumulators never need the sum.
  __device__ __forceinline__ void normalise(Scores& weights, float (&rescale)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      sum[r] += __shfl_xor_sync(ptx::kAllLanes, sum[r], 1);
      sum[r] += __shfl_xor_sync(ptx::kAllLanes, sum[r], 2);
      const float inverse = sum[r] == 0.0f ? 0.0f : __fdividef(1.0f, sum[r]);
      rescale[r] *= inverse;
#pragma unroll
      for (float& weight : weights[r]) weight *= inverse;
    }
  }

  __device__ __forceinline__ float log_sum(int r) const { return reference[r] + __log2f(sum[r]); }

  __device__ __forceinline__ bool passes(float score, int r) const {
    return score > reference[r] + kRescaleSlack;
  }
};

template <typename V>
__device__ __forceinline__ void publish(Stage<V>& stage, int group, const Lane& lane,
                                        const Scores& weights, const float (&rescale)[2]) {
  using T = typename V::Operand;
  stage.weights[group][lane.index] = {
      pack<T>(weights[0][0], weights[0][1]), pack<T>(weights[1][0], weights[1][1]),
      pack<T>(weights[0][2], weights[0][3]), pack<T>(weights[1][2], weights[1][3])};
  if (lane.pair < 2) {
    stage.lines[lane.row + 8 * lane.pair].rescale[group] = lane.pair == 0 ? rescale[0] : rescale[1];
  }
}

template <typename V>
__device__ __forceinline__ void run_scorer(const Params& p, Pipeline<V>& ring, Piece piece,
                                           int group, int first_row) {
  Cursor<V> at;
  do {
    const Lane lane;
    const int rows[2] = {first_row + lane.row, first_row + lane.row + 8};
    Queries<V> queries;
    const float scale[2] = {queries.load(p, piece.request, 0, rows[0], lane),
                            queries.load(p, piece.request, 1, rows[1], lane)};
    OnlineSoftmax softmax;
    ptx::Barrier* unannounced = nullptr;

    const auto score_tile = [&](uint32_t hidden, bool is_last) {
      Stage<V>& stage = ring.stages[at.stage];
      ring.loaded[at.stage].wait(at.parity);
      float products[2][4];
      // The previous tile's weights are announced late. The accumulators' MMAs then fall under
      // this tile's softmax, when the tensor cores are idle, and not under this tile's MMAs.
      queries.multiply(stage, lane, products, [&] {
        if (unannounced != nullptr) unannounced->arrive();
      });

      Scores scores;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int r = i / 4, k = i % 4;
        scores[r][k] = hidden >> i & 1 ? -INFINITY : products[k / 2][2 * r + k % 2] * scale[r];
      }
      float rescale[2];
      softmax.weigh(scores, rescale);
      if (is_last) softmax.normalise(scores, rescale);
      publish(stage, group, lane, scores, rescale);
      unannounced = &ring.scored[at.stage];
      at.advance();
    };

    // This warp sets the block's pace, so plain prefix tiles get a loop without the branches.
    int key = piece.begin;
    for (; key + kTileKeys <= min(piece.prefix_len, piece.end - 1); key += kTileKeys) {
      score_tile(0, false);
    }
    for (; key < piece.end; key += kTileKeys) {
      const bool holds_nodes = key + kTileKeys > piece.prefix_len;
      score_tile(holds_nodes ? hidden_keys(p, piece, key, rows, lane) : 0,
                 key + kTileKeys >= piece.end);
    }
    unannounced->arrive();

    const int row = first_row + lane.row + 8 * lane.pair;
    if (piece.partial >= 0 && lane.pair < 2 && row < p.rows) {
      p.partial_log_sum[int64_t{piece.partial} * p.rows + row] =
          lane.pair == 0 ? softmax.log_sum(0) : softmax.log_sum(1);
    }
  } while (next_piece(p, piece));
}

}  // namespace ddtree::verify
