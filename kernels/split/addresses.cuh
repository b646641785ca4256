// Which slots a piece reads, and where its outputs go.
#pragma once

#include "params.cuh"

namespace ddtree::split {

// All ones is NaN in bf16, fp16 and e4m3. A bad slot or length reads this row, so the request's
// output shows the fault and no memory outside the pool is touched.
template <typename Head>
struct alignas(16) NanRow {
  uint16_t values[Head::kKeyDim];
  constexpr NanRow() : values{} {
    for (uint16_t& value : values) value = 0xffff;
  }
};
template <typename Head>
__device__ const NanRow<Head> kNanRow{};

// Keys past the end repeat the last slot, so the rest of the table is never read.
// Unsigned, because extending a sign would wait for the load, which is meant to run ahead.
__device__ __forceinline__ uint2 fetch_slot(const Params& p, const Piece& piece, int key) {
  const int64_t at = piece.request * p.slots_stride + min(key, piece.end - 1);
  const uint32_t* words = static_cast<const uint32_t*>(p.slots.data) + (at << p.slots.is_int64);
  return {words[0], p.slots.is_int64 ? words[1] : 0};
}

__device__ __forceinline__ bool is_in_pool(const Params& p, const Piece& piece, uint2 slot) {
  return piece.prefix_len >= 0 && slot.y == 0 && slot.x < p.pool_rows;
}

template <typename Head>
__device__ __forceinline__ uint16_t* output_address(const Params& p, const Piece& piece, int row) {
  const bool whole = piece.partial < 0;
  const int64_t first_row = int64_t{whole ? piece.request : piece.partial} * p.rows;
  return (whole ? p.out : p.partial_out) + (first_row + row) * Head::kValueDim;
}

}  // namespace ddtree::split
