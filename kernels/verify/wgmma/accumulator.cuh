// An accumulator: sums weighted values for the block's rows in half of the dimensions, and
// refills each stage that it has emptied. A piece's first stage holds the queries, not keys.
#pragma once

#include "../../split/span.cuh"
#include "loader.cuh"

namespace ddtree::verify::wgmma {

constexpr int kOwnDims = Head::kValueDim / 2;
using Outputs = Span[kOwnDims / kSpanDims];

template <typename T>
__device__ __forceinline__ void start_adding(Outputs& outputs, const Pipeline& ring, int stage,
                                             int first_dim) {
  const float2 factors = ring.rescale[stage][threadIdx.x % ptx::kWarpgroupThreads / 4];
  if (__any_sync(ptx::kAllLanes, factors.x != 1.0f || factors.y != 1.0f)) {
#pragma unroll
    for (Span& span : outputs) {
#pragma unroll
      for (int i = 0; i < 8; ++i) span[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
    }
  }
  const Tile& tile = ring.tiles[stage];
  ptx::begin_mmas(outputs);
#pragma unroll
  for (int step = 0; step < kTileKeys / 16; ++step) {
    ptx::mma_64x256<T>(outputs, tile.along_rows(4 * kWeightsPanel + step),
                       tile.across_rows(first_dim / kPanelDims, step));
  }
  ptx::commit_mmas();
}

// By way of this warp's box in the empty ring, so that it writes whole lines of `rows` rows.
template <typename T>
__device__ __forceinline__ void store(const Outputs& outputs, float scale, Box& box, uint16_t* out,
                                      int rows) {
  const Lane lane;
  using Line = uint4[ptx::kWarpSize + 1];  // padded against bank conflicts
  static_assert(16 * sizeof(Line) <= sizeof(Box) && kOwnDims == 8 * ptx::kWarpSize);
  Line* lines = reinterpret_cast<Line*>(box);
#pragma unroll
  for (int i = 0; i < kOwnDims / kSpanDims; ++i) {
    const auto word = [&](int h, int r) {
      return pack<T>(outputs[i][h][2 * r] * scale, outputs[i][h][2 * r + 1] * scale);
    };
    ptx::store_matrices(&lines[lane.index % 16][2 * i + lane.index / 16],
                        {word(0, 0), word(0, 1), word(1, 0), word(1, 1)});
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    const uint4 eight = lines[row][lane.index];
    if (row < rows) ptx::store_whole(out + row * Head::kValueDim + 8 * lane.index, eight);
  }
  __syncwarp();
}

template <typename T>
__device__ __forceinline__ void run_accumulator(const Params& p, Pipeline& ring, Piece piece,
                                                int warp, int first_row) {
  const int first_dim = warp / 4 * kOwnDims;
  Cursor<kStages> at;
  do {
    uint2 slot = start_piece(p, piece, ring, at, warp, first_row);
    Outputs outputs = {};
    KeyCopy refill;
    for (int key = piece.begin - kTileKeys; key < piece.end; key += kTileKeys, at.advance()) {
      ring.scored[at.stage].wait(at.parity);
      if (key >= piece.begin) {  // else the stage held the queries
        start_adding<T>(outputs, ring, at.stage, first_dim);
        refill.finish(ring, at.stage == 0 ? kStages - 1 : at.stage - 1, warp);
        ptx::wait_for_mmas(outputs);
      }
      sync_accumulators();
      if (const int ahead = key + kStages * kTileKeys; ahead < piece.end) {
        refill.start(p, piece, ring, at.stage, warp, slot, ahead);
        slot = fetch_slot(p, piece, ahead + kTileKeys + own_row(warp));
      }
    }
    // The next piece's queries go to this stage, and no bulk copy comes before them.
    const int row = first_row + warp % 4 * 16;
    store<T>(outputs, p.value_scale, ring.tiles[at.stage].boxes[warp],
             output_address<Head>(p, piece, row) + first_dim, p.rows - row);
  } while (next_piece(p, piece));
}

}  // namespace ddtree::verify::wgmma
