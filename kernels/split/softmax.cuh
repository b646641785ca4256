// The mask and the online softmax, on the scores of one warp's sixteen rows.
#pragma once

#include <cmath>

#include "params.cuh"
#include "warp.cuh"

namespace ddtree::split {

// A row keeps its reference score until a new one passes it by this much (base 2). That makes
// rescaling the outputs rare, and weights of up to 256 are safe in fp16.
constexpr float kRescaleSlack = 8.0f;

// A lane's scores against a tile: an MMA C fragment for each eight keys.
template <int kKeys>
struct Scores {
  static constexpr int kRowScores = kKeys / 4;
  float fragments[kKeys / 8][4];

  // This lane's row r (0 or 1) against its key k.
  __device__ __forceinline__ float& at(int r, int k) { return fragments[k / 2][2 * r + k % 2]; }

  __device__ __forceinline__ float peak(int r) {
    float highest = at(r, 0);
#pragma unroll
    for (int k = 1; k < kRowScores; ++k) highest = fmaxf(highest, at(r, k));
    return highest;
  }

  __device__ __forceinline__ void scale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * kRowScores; ++i) at(i % 2, i / 2) *= factors[i % 2];
  }

  // Bit 2k + r is set if row r may not see key k, in the tile from `first_key` on. A node has
  // `node_rows` rows in turn.
  static __device__ __forceinline__ uint32_t hidden(const Params& p, const Piece& piece,
                                                    int first_key, int first_row, int node_rows) {
    const Lane lane;
    const int first_node = first_key - max(piece.prefix_len, 0) + 2 * lane.pair;  // key 0's
    const auto keys_from = [&](int node) {
      const int ahead = min(max(node - first_node, 0), kKeys);
      return __funnelshift_lc(0, ~0u, 2 * (ahead / 8 * 2 + min(ahead % 8, 2)));
    };
    int nodes[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      nodes[r] = min((first_row + lane.row + 8 * r) / node_rows, p.nodes - 1);
    }
    if (p.mask == nullptr) {
      return (keys_from(nodes[0] + 1) & 0x55555555u) | (keys_from(nodes[1] + 1) & 0xaaaaaaaau);
    }
    uint32_t seen = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t row = (int64_t{piece.request} * p.nodes + nodes[r]) * p.nodes + first_node;
#pragma unroll
      for (int k = 0; k < kRowScores; ++k) {
        const int offset = 8 * (k / 2) + k % 2;
        const bool is_node = static_cast<unsigned>(first_node + offset) < p.nodes;
        seen += (is_node ? uint32_t{__ldg(p.mask + row + offset)} : 0) << (2 * k + r);
      }
    }
    return keys_from(0) & ~seen;
  }

  __device__ __forceinline__ void hide(uint32_t bits) {
#pragma unroll
    for (int i = 0; i < 2 * kRowScores; ++i) {
      if (bits >> i & 1) at(i % 2, i / 2) = -INFINITY;
    }
  }

  // The MMA A fragment of the sixteen keys from 16 * `step` on.
  template <typename T>
  __device__ __forceinline__ uint4 operand(int step) const {
    const float *early = fragments[2 * step], *late = fragments[2 * step + 1];
    return {pack<T>(early[0], early[1]), pack<T>(early[2], early[3]), pack<T>(late[0], late[1]),
            pack<T>(late[2], late[3])};
  }
};

class OnlineSoftmax {
 public:
  // Turns scores into weights, and gives the factors that bring earlier outputs to their scale.
  // It first multiplies them by `scale`, which is positive. It has no branch, so that the compiler
  // can spread it between another tile's MMAs.
  template <int kKeys>
  __device__ __forceinline__ void update(Scores<kKeys>& scores, float (&rescale)[2],
                                         float scale = 1.0f) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rescale[r] = rebase_row(r, scores.peak(r), scale);
#pragma unroll
      for (int k = 0; k < scores.kRowScores; ++k) weigh_score(r, scores.at(r, k), scale);
    }
  }

  // `update` in three parts, for a kernel that skips `rebase` unless some lane `would_rescale`.
  template <int kKeys>
  __device__ __forceinline__ bool would_rescale(Scores<kKeys>& scores, float scale) const {
    return (scores.peak(0) * scale > reference_[0] + kRescaleSlack) |
           (scores.peak(1) * scale > reference_[1] + kRescaleSlack);
  }

  template <int kKeys>
  __device__ __forceinline__ void rebase(Scores<kKeys>& scores, float (&rescale)[2], float scale) {
#pragma unroll
    for (int r = 0; r < 2; ++r) rescale[r] = rebase_row(r, scores.peak(r), scale);
  }

  // The sixteen keys from 16 * `step` on.
  template <int kKeys>
  __device__ __forceinline__ void weigh(Scores<kKeys>& scores, int step, float scale) {
#pragma unroll
    for (int i = 8 * step; i < 8 * step + 8; ++i) {
      weigh_score(i % 2, scores.at(i % 2, i / 2), scale);
    }
  }

  // Ends row r, and gives the inverse of its sum.
  __device__ __forceinline__ float finish(int r) {
    sum_[r] += __shfl_xor_sync(ptx::kAllLanes, sum_[r], 1);
    sum_[r] += __shfl_xor_sync(ptx::kAllLanes, sum_[r], 2);
    return sum_[r] == 0.0f ? 0.0f : __fdividef(1.0f, sum_[r]);
  }

  // Of a finished row, in base 2.
  __device__ __forceinline__ float lse(int r) const { return reference_[r] + __log2f(sum_[r]); }

  // Folds the division by the sum into the last tile, so the accumulators never need the sum.
  template <int kKeys>
  __device__ __forceinline__ void normalise(Scores<kKeys>& weights, float (&rescale)[2]) {
    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      inverse[r] = finish(r);
      rescale[r] *= inverse[r];
    }
    weights.scale(inverse);
  }

  // Stores each row's log-sum-exp, after `normalise`: for the combine kernel, which weighs the
  // piece by it, or for the caller if the request is whole.
  __device__ __forceinline__ void store_lse(const Params& p, const Piece& piece,
                                            int first_row) const {
    const Lane lane;
    const int row = first_row + lane.row + 8 * lane.pair;
    const bool whole = piece.partial < 0;
    float* rows = whole ? p.lse : p.partial_lse;
    if (rows != nullptr && lane.pair < 2 && row < p.rows) {
      const float own = lane.pair == 0 ? lse(0) : lse(1);
      const int64_t first = int64_t{whole ? piece.request : piece.partial} * p.rows;
      rows[first + row] = whole ? own * kLn2 : own;
    }
  }

 private:
  // Gives the factor for the row's earlier outputs. `peak` is this lane's.
  __device__ __forceinline__ float rebase_row(int r, float peak, float scale) {
    peak = fmaxf(peak, __shfl_xor_sync(ptx::kAllLanes, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(ptx::kAllLanes, peak, 2)) * scale;
    // Each row decides alone, so its bits never depend on keys that it cannot see.
    const float reference = peak > reference_[r] + kRescaleSlack ? peak : reference_[r];
    const float factor = ptx::exp2(reference_[r] - reference);
    reference_[r] = reference;
    sum_[r] *= factor;
    return factor;
  }

  __device__ __forceinline__ void weigh_score(int r, float& score, float scale) {
    sum_[r] += score = ptx::exp2(score * scale - reference_[r]);
  }

  float reference_[2] = {kNoScore, kNoScore};
  float sum_[2] = {0.0f, 0.0f};  // over this lane's keys only, until `finish`
};

}  // namespace ddtree::split
