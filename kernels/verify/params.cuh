// What the MLA kernels add to the parameters of a split attention.
#pragma once

#include <cuda.h>

#include "../split/params.cuh"

namespace ddtree::verify {

using namespace split;

struct Params : split::Params {
  QueryPart q_latent, q_rope;
  const char* pool;
  int64_t pool_row_bytes;
  CUtensorMap pool_map;  // only on the wgmma path
};

}  // namespace ddtree::verify
