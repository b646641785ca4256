// The attention kernel. Block (x, y) takes row tile x through partition y. Blocks that start
// together differ in x, so they read the same latents at the same time and share them in L2.
#pragma once

#include "accumulator.cuh"
#include "loader.cuh"
#include "scorer.cuh"

namespace ddtree::verify {

template <typename Query, typename Stored>
__global__ void __launch_bounds__(kAttendThreads, 1)
    ddtree_verify_attention(const __grid_constant__ Params p) {
  using V = Variant<Query, Stored>;
  static_assert(sizeof(Pipeline<V>) <= kSharedLimit);
  extern __shared__ uint4 shared[];
  // The shuffle pins the address in a register; else it is rebuilt, slowly, for every tile.
  const uint32_t ring_address = __shfl_sync(ptx::kAllLanes, ptx::shared_address(shared), 0);
  Pipeline<V>& ring = *static_cast<Pipeline<V>*>(__cvta_shared_to_generic(ring_address));

  const Piece piece = p.plan[blockIdx.y];
  const int all_groups = ceil_div(p.rows, kGroupRows);
  const int first_group = blockIdx.x * all_groups / gridDim.x;
  const int groups = (blockIdx.x + 1) * all_groups / gridDim.x - first_group;
  const int first_row = first_group * kGroupRows;

  if (threadIdx.x < V::kStages) {
    ring.loaded[threadIdx.x].init(ptx::kWarpSize);
    ring.scored[threadIdx.x].init(groups * ptx::kWarpSize);
    ring.emptied[threadIdx.x].init(kAccumulatorWarps * ptx::kWarpSize);
  }
  __syncthreads();
  ptx::let_next_kernel_start();
  if (piece.begin == piece.end) return;

  // The shuffle tells the compiler that a warp takes one branch.
  const int warp = __shfl_sync(ptx::kAllLanes, threadIdx.x / ptx::kWarpSize, 0);
  if (warp < groups) {
    run_scorer(p, ring, piece, warp, first_row + warp * kGroupRows);
  } else if (warp == kLoaderWarp) {
    run_loader(p, ring, piece);
  } else if (warp > kLoaderWarp) {
    const int first_dim = (warp - kLoaderWarp - 1) * kWarpDims;
    if (groups == 1) {
      run_accumulator<V, 1>(p, ring, piece, first_dim, first_row);
    } else if (groups == 2) {
      run_accumulator<V, 2>(p, ring, piece, first_dim, first_row);
    } else {
      run_accumulator<V, kMaxGroups>(p, ring, piece, first_dim, first_row);
    }
  }
}

}  // namespace ddtree::verify
