// An accumulator warp: sums weighted values for the block's rows, in a quarter of the dimensions.
#pragma once

#include "../../split/span.cuh"
#include "../addresses.cuh"
#include "pipeline.cuh"

namespace ddtree::verify::mma {

template <typename V, int kGroups>
class Outputs {
  static constexpr int kWarpSpans = V::kWarpDims / kSpanDims;
  static_assert(V::Head::kValueDim % (kAccumulatorWarps * 2 * kSpanDims) == 0, "spans go in pairs");

 public:
  __device__ __forceinline__ void rescale(const Stage<V>& stage, const Lane& lane) {
    float factors[kGroups][2];
    bool changes = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        factors[group][r] = stage.lines[lane.row + 8 * r].rescale[group];
        changes |= factors[group][r] != 1.0f;
      }
    }
    if (!__any_sync(ptx::kAllLanes, changes)) return;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (Span& span : sums_[group]) {
#pragma unroll
        for (int i = 0; i < 8; ++i) span[i / 4][i % 4] *= factors[group][i % 4 / 2];
      }
    }
  }

  __device__ __forceinline__ void add(Stage<V>& stage, const Lane& lane, int first_dim) {
    uint4 weights[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) weights[group] = stage.weights[group][lane.index];
    const uint4* values = stage.key(lane.index % 16) + first_dim / V::kChunkDims + lane.index / 16;
#pragma unroll
    for (int load = 0; load < V::kWarpDims / V::kChunkDims / 2; ++load) {
      const uint4 m = ptx::load_matrices</*kTransposed=*/true>(values + 2 * load);
      if constexpr (V::kFp8) {
        add_fp8_span(2 * load, weights, m.x, m.y);
        add_fp8_span(2 * load + 1, weights, m.z, m.w);
      } else {
        add_span(load, weights, m);
      }
    }
  }

  // `out` points at this warp's first dimension in the block's first row.
  __device__ __forceinline__ void store(uint16_t* out, int rows, float scale) {
    const Lane lane;
    constexpr int kPartner = V::kFp8 ? 1 : 2;
    const bool keeps_early = (lane.pair & kPartner) == 0;
    const int lane_dim =
        (keeps_early ? 0 : kSpanDims) + 8 * (V::kFp8 ? lane.pair / 2 : lane.pair % 2);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int row = 8 * i + lane.row;
#pragma unroll
      for (int span = 0; span < kWarpSpans; span += 2) {
        // Lanes trade until each has eight neighbouring dimensions: every request to L2 costs.
        const uint2 early = four_in_order(sums_[i / 2][span], i % 2, scale, lane);
        const uint2 late = four_in_order(sums_[i / 2][span + 1], i % 2, scale, lane);
        const uint2 given = keeps_early ? late : early;
        const uint2 got = {__shfl_xor_sync(ptx::kAllLanes, given.x, kPartner),
                           __shfl_xor_sync(ptx::kAllLanes, given.y, kPartner)};
        const uint2 low = keeps_early ? early : got, high = keeps_early ? got : late;
        uint16_t* target = out + row * V::Head::kValueDim + span * kSpanDims + lane_dim;
        if (row < rows) ptx::store_whole(target, {low.x, low.y, high.x, high.y});
      }
    }
  }

 private:
  __device__ __forceinline__ void add_span(int span, const uint4 (&weights)[kGroups], uint4 b) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      ptx::mma<typename V::Operand>(sums_[group][span][0], weights[group], b.x, b.y);
      ptx::mma<typename V::Operand>(sums_[group][span][1], weights[group], b.z, b.w);
    }
  }

  // Each word holds two dimensions of one key, then of the next; an MMA wants both keys together.
  __device__ __forceinline__ void add_fp8_span(int span, const uint4 (&weights)[kGroups],
                                               uint32_t early_keys, uint32_t late_keys) {
    const uint2 early = widen_fp8(__byte_perm(early_keys, 0, 0x3120));
    const uint2 late = widen_fp8(__byte_perm(late_keys, 0, 0x3120));
    add_span(span, weights, {early.x, late.x, early.y, late.y});
  }

  // Four neighbouring dimensions of row r.
  static __device__ __forceinline__ uint2 four_in_order(const Span& span, int r, float scale,
                                                        const Lane& lane) {
    using T = typename V::Query;
    const float a0 = span[0][2 * r] * scale, a1 = span[0][2 * r + 1] * scale;
    const float b0 = span[1][2 * r] * scale, b1 = span[1][2 * r + 1] * scale;
    if constexpr (V::kFp8) {
      return {pack<T>(a0, b0), pack<T>(a1, b1)};
    } else {
      const uint32_t low = pack<T>(a0, a1), high = pack<T>(b0, b1);
      const bool keeps_low = lane.pair % 2 == 0;
      const uint32_t swapped = __shfl_xor_sync(ptx::kAllLanes, keeps_low ? high : low, 1);
      return keeps_low ? uint2{low, swapped} : uint2{swapped, high};
    }
  }

  Span sums_[kGroups][kWarpSpans] = {};
};

template <typename V, int kGroups>
__device__ __forceinline__ void run_accumulator(const Params& p, Pipeline<V>& ring, Piece piece,
                                                int first_dim, int first_row) {
  Cursor<V::kStages> at;
  do {
    const Lane lane;
    Outputs<V, kGroups> outputs;
    for (int key = piece.begin; key < piece.end; key += kTileKeys, at.advance()) {
      ring.loaded[at.stage].wait(at.parity);
      ring.scored[at.stage].wait(at.parity);
      outputs.rescale(ring.stages[at.stage], lane);
      outputs.add(ring.stages[at.stage], lane, first_dim);
      ring.emptied[at.stage].arrive();
    }
    outputs.store(output_address<typename V::Head>(p, piece, first_row) + first_dim,
                  p.rows - first_row, p.value_scale);
  } while (next_piece(p, piece));
}

}  // namespace ddtree::verify::mma
