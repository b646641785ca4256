// Where a piece's queries and latents lie in global memory.
#pragma once

#include "../split/addresses.cuh"
#include "params.cuh"

namespace ddtree::verify {

template <typename Head>
__device__ __forceinline__ uintptr_t latent_address(const Params& p, const Piece& piece,
                                                    uint2 slot) {
  const void* latent = &kNanRow<Head>;
  if (is_in_pool(p, piece, slot)) latent = p.pool + slot.x * p.pool_row_bytes;
  return reinterpret_cast<uintptr_t>(latent);
}

__device__ __forceinline__ const uint4* query_address(const Params& p, const QueryPart& q,
                                                      int request, int row) {
  const int64_t token = int64_t{request} * p.nodes + row / p.heads;
  return reinterpret_cast<const uint4*>(q.data + token * q.token_stride +
                                        row % p.heads * q.head_stride);
}

}  // namespace ddtree::verify
