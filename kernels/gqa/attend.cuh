// Tree attention with grouped queries, on `mma.sync` and within sm_120's shared memory.
//
// A head of 256 leaves no registers for a ninth warp that only loads. So all eight both copy and
// multiply, two stages apart.
#pragma once

#include "../split/merge.cuh"
#include "products.cuh"
#include "window.cuh"

namespace ddtree::gqa {

template <typename V>
union Memory {
  struct Row {
    uint4 columns[kRowColumns<Head<V::kDim>>];
    alignas(uint4) float lse;  // which also pads the row against bank conflicts
  };
  Stage<V> stages[kStages];
  Row results[kWarps][kGroupRows];  // once a piece's keys are done with
};

// Warp w has group w % groups of the rows, and slice w / groups of the keys.
template <typename V>
__device__ __forceinline__ void attend_slices(const Params& p, const Piece& piece, const Rows& rows,
                                              Memory<V>& memory) {
  Loader<V> loader(p, piece);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) {
    loader.start(p, piece, rows.kv_head, piece.begin + stage * V::kStageKeys, memory.stages[stage]);
  }
  // The shuffle tells the compiler that a warp takes one branch.
  const int warp = __shfl_sync(ptx::kAllLanes, threadIdx.x / ptx::kWarpSize, 0);
  const int first_row = rows.first + warp % rows.groups * kGroupRows;
  const int slice = warp / rows.groups < rows.slices ? warp / rows.groups : V::kStageTiles;
  const Queries<V> queries(p, piece.request, rows, first_row);
  OnlineSoftmax softmax;
  Outputs<V> outputs;

  for (int first = piece.begin, at = 0; first < piece.end; first += V::kStageKeys) {
    ptx::wait_for_copy_groups<kStages - 2>();
    __syncthreads();
    Stage<V>& vacant = memory.stages[at == 0 ? kStages - 1 : at - 1];
    Stage<V>& stage = memory.stages[at];
    at = at == kStages - 1 ? 0 : at + 1;
#pragma unroll 1
    for (int key = slice * V::kTileKeys; key < min(V::kStageKeys, piece.end - first);
         key += rows.slices * V::kTileKeys) {
      uint32_t hidden = outside_window<V::kTileKeys>(p, piece, first + key, first_row);
      if (first + key + V::kTileKeys > piece.prefix_len) {
        hidden |= Scores<V::kTileKeys>::hidden(p, piece, first + key, first_row, p.group);
      }
      __syncwarp();
      auto scores = queries.score(stage.keys, key);
      scores.hide(hidden);
      float factors[2];
      softmax.update(scores, factors);
      if (__any_sync(ptx::kAllLanes, factors[0] != 1 || factors[1] != 1)) outputs.rescale(factors);
      outputs.add(scores, stage.values, key);
    }
    // Here the warps have drifted apart, so one's copies start under another's products.
    loader.start(p, piece, rows.kv_head, first + (kStages - 1) * V::kStageKeys, vacant);
  }

  __syncthreads();
  const Lane lane;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    auto& result = memory.results[warp][lane.row + 8 * r];
    outputs.store(r, softmax.finish(r) * p.value_scale, result.columns);
    if (lane.pair == 0) result.lse = softmax.lse(r);
  }
}

// A sink is one more key, with no value. It joins the piece that `starts_request`.
template <typename V>
__device__ __forceinline__ void merge_slices(const Params& p, const Piece& piece, const Rows& rows,
                                             bool starts_request, const Memory<V>& memory) {
  constexpr int kColumns = kRowColumns<Head<V::kDim>>;
  const int count = min(rows.groups * kGroupRows, p.nodes * p.group - rows.first);
  for (int own = threadIdx.x / kColumns; own < count; own += kThreads / kColumns) {
    const int column = threadIdx.x % kColumns, head = rows.head(p, rows.first + own);
    Merge<typename V::Query> merge;
    const auto add = [&](const uint4& values, float lse) {
      merge.rebase(fmaxf(merge.reference, lse));
      merge.add(values, lse);
    };
    for (int slice = 0; slice < rows.slices; ++slice) {
      const auto& result = memory.results[slice * rows.groups + own / kGroupRows][own % kGroupRows];
      add(result.columns[column], result.lse);
    }
    if (p.sinks != nullptr && starts_request) add({}, p.sinks[head] / kLn2);

    const int row = (rows.first + own) / p.group * p.heads + head;
    reinterpret_cast<uint4*>(output_address<Head<V::kDim>>(p, piece, row))[column] = merge.result();
    if (column == 0 && piece.partial >= 0) {
      p.partial_lse[int64_t{piece.partial} * p.rows + row] = merge.lse();
    } else if (column == 0 && p.lse != nullptr) {
      p.lse[int64_t{piece.request} * p.rows + row] = merge.natural_lse();
    }
  }
}

template <int Dim, typename Query, typename Stored>
__global__ void __launch_bounds__(kThreads, 1) ddtree_gqa(const __grid_constant__ Params p) {
  using V = Variant<Dim, Query, Stored>;
  static_assert(sizeof(Memory<V>) <= ptx::kSharedLimit);
  extern __shared__ uint4 shared[];
  Memory<V>& memory = ptx::shared_ref<Memory<V>>(shared);
  const Rows rows(p, V::kStageTiles);
  Piece piece = first_piece(p);
  if (piece.begin == piece.end) return;
  do {
    const int skipped = keys_before_window(p, piece);
    piece.begin += skipped;
    piece.end += skipped;
    attend_slices(p, piece, rows, memory);
    __syncthreads();
    merge_slices(p, piece, rows, piece.begin == skipped, memory);
    __syncthreads();
  } while (next_piece(p, piece));
}

}  // namespace ddtree::gqa
