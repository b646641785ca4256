// A lane's place in its warp, and a warp's place in a ring of shared-memory stages.
#pragma once

#include "../ptx.cuh"

namespace ddtree::split {

// In an MMA fragment, a lane has rows `row` and `row + 8`, and columns 2 * `pair` and the next.
struct Lane {
  int index = ptx::lane_index();
  int row = index / 4;
  int pair = index % 4;
};

template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

}  // namespace ddtree::split
