// Brings a later kernel's weights into L2, while memory would else stand idle.
#pragma once

#include "numbers.cuh"
#include "ptx.cuh"

namespace ddtree {

// Of 16-byte words. It may be empty.
struct Run {
  const uint4* words;
  int count;

  // One thread of each of `blocks` calls it, and each takes whole lines.
  __device__ __forceinline__ void prefetch(int block, int blocks) const {
    const int most = ceil_div(count, 8 * blocks) * 8, first = block * most;
    if (first < count) ptx::prefetch_run(words + first, min(most, count - first));
  }
};

}  // namespace ddtree
