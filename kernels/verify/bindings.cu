// The attention kernels' entry points.
#include <tvm/ffi/optional.h>

#include "../binding.cuh"
#include "geometry.cuh"
#include "launch.cuh"

namespace ddtree::verify {
namespace {

using tvm::ffi::Optional;

QueryPart query_part(const TensorView& q) { return {data<uint16_t>(q), q.stride(0), q.stride(1)}; }

Attention attention_of(bool is_bf16, bool fp8_pool, bool on_wgmma) {
  const auto find =
      is_bf16 ? (fp8_pool ? attention_for<Mla, bf16, fp8> : attention_for<Mla, bf16, bf16>)
              : (fp8_pool ? attention_for<Mla, half, fp8> : attention_for<Mla, half, half>);
  return find(on_wgmma);
}

// pieces [partitions + batch, 8] and starts [batch + 1], both int32.
void plan(TensorView prefix_lens, TensorView pieces, TensorView starts, int nodes,
          int max_prefix_len, int min_partition_keys, bool on_wgmma, int64_t stream) {
  static_assert(sizeof(Piece) == 8 * sizeof(int));
  PlanParams p;
  p.prefix_lens = indices(prefix_lens);
  p.pieces = data<Piece>(pieces);
  p.starts = data<int>(starts);
  p.batch = prefix_lens.size(0);
  p.nodes = nodes;
  p.max_prefix_len = max_prefix_len;
  p.partitions = pieces.size(0) - p.batch;
  p.tile_keys = attention_of(true, false, on_wgmma).tile_keys;
  p.min_partition_tiles = ceil_div(min_partition_keys, p.tile_keys);
  check(launch_plan(p, reinterpret_cast<cudaStream_t>(stream)));
}

// q_latent [batch * nodes, heads, 512], q_rope [batch * nodes, heads, 64], pool [slots, 576].
void attend(TensorView q_latent, TensorView q_rope, TensorView pool, TensorView slots,
            Optional<TensorView> mask, TensorView pieces, TensorView partial_out,
            TensorView partial_lse, TensorView out, Optional<TensorView> lse, double sm_scale,
            double kv_scale, bool on_wgmma, int64_t stream) {
  Params p = {};
  p.q_latent = query_part(q_latent);
  p.q_rope = query_part(q_rope);
  p.pool = data<char>(pool);
  p.pool_rows = pool.size(0);
  p.pool_row_bytes = pool.stride(0) * pool.dtype().bits / 8;
  p.slots = indices(slots);
  p.slots_stride = slots.stride(0);
  p.mask = mask.has_value() ? data<uint8_t>(mask.value()) : nullptr;
  p.plan = data<Piece>(pieces);
  p.out = data<uint16_t>(out);
  p.lse = lse.has_value() ? data<float>(lse.value()) : nullptr;
  p.partial_out = data<uint16_t>(partial_out);
  p.partial_lse = data<float>(partial_lse);
  p.nodes = out.size(1);
  p.heads = out.size(2);
  p.rows = p.nodes * p.heads;
  p.score_scale = sm_scale * kv_scale * M_LOG2E;
  p.value_scale = kv_scale;

  const Attention attention =
      attention_of(out.dtype().code == kDLBfloat, pool.dtype().bits == 8, on_wgmma);
  const int partitions = pieces.size(0) - out.size(0);
  check(launch_attention(attention, p, partitions, stream));
}

int64_t block_rows(bool on_wgmma) { return attention_of(true, false, on_wgmma).block_rows; }

// The compiler's report covers static shared memory only.
int64_t dynamic_shared_bytes(bool fp8_pool, bool on_wgmma) {
  return attention_of(true, fp8_pool, on_wgmma).shared_bytes;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan, plan);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(attend, attend);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(block_rows, block_rows);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(dynamic_shared_bytes, dynamic_shared_bytes);

}  // namespace ddtree::verify
