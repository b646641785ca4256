"""A layer's attention from the down-projection's output through `o_proj`, in five launches."""

from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.dcp import comm
from sglang.srt.layers.layer_boundary.adapters.attention import get_attn_tp_context
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.runtime_context import get_parallel

from sglang_ddtree import ops
from sglang_ddtree.attention.backend import DDTreeAttnBackend
from sglang_ddtree.attention.step import kv_scale
from sglang_ddtree.fused.linear import dense_obstacle
from sglang_ddtree.ops import fused

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch


def obstacle(layer: DeepseekV2AttentionMLA, backend: object) -> str | None:
    if type(layer) is not DeepseekV2AttentionMLA or layer.use_dsa or not layer.has_q_b_proj:
        return "its attention is not DeepSeek-V3's"
    if not isinstance(backend, DDTreeAttnBackend) or not backend.takes_split_inputs:
        return "its attention is not on our MLA kernel"
    if type(backend.token_to_kv_pool) is not MLATokenToKVPool or kv_scale(layer.attn_mqa) != 1:
        return "its KV cache has scales or another layout"
    if (layer.qk_nope_head_dim, layer.v_head_dim) != (fused.NOPE_DIM, fused.VALUE_DIM):
        return f"its heads have {layer.qk_nope_head_dim} and {layer.v_head_dim} dimensions"
    if layer.rotary_emb is None or layer.rotary_emb.is_neox_style:
        return "its RoPE does not pair neighbouring dimensions"
    absorbed = (fused.weights_obstacle(weights.mT) for weights in (layer.w_kc, layer.w_vc))
    return dense_obstacle(layer.q_b_proj, fused.MAX_RANK) or next(filter(None, absorbed), None)


def prepare(layer: DeepseekV2AttentionMLA) -> None:
    """Gives a context-parallel group's absorbed weights the layout of a rank's own."""
    if layer.dcp_size > 1:
        layer.w_kc_qrep = layer.w_kc_qrep.mT.contiguous().mT
        layer.group_w_vc = layer.group_w_vc.mT.contiguous().mT


def run(
    layer: DeepseekV2AttentionMLA,
    backend: DDTreeAttnBackend,
    positions: torch.Tensor,
    batch: "ForwardBatch",
    ahead: tuple[torch.Tensor, torch.Tensor] | None,
) -> torch.Tensor:
    """Ends by prefetching `ahead`. On shards it exchanges what `attention.exchange` does."""
    step, is_sharded = backend.step, layer.dcp_size > 1
    assert step is not None and step.plan is not None
    is_replicated = is_sharded and get_parallel().dcp_replicate_q_proj
    weights = fused.Queries(
        layer.q_a_layernorm.weight,
        layer.kv_a_layernorm.weight,
        layer.q_a_layernorm.variance_epsilon,
        layer.q_b_proj_qrep_weight if is_replicated else layer.q_b_proj.weight,
        layer.rotary_emb.cos_sin_cache.float(),  # which it is already on a GPU
    )
    w_kc, w_vc = (layer.w_kc_qrep, layer.group_w_vc) if is_sharded else (layer.w_kc, layer.w_vc)
    pool = backend.token_to_kv_pool.get_key_buffer(layer.layer_id).squeeze(1)

    x, store = get_attn_tp_context().fetch_qkv_latent(), (backend.new_slots(batch), backend.shard)
    q = fused.project_and_store(x, weights, positions, pool, *store)
    if is_sharded and not is_replicated:
        q = get_parallel().dcp_group.all_gather(q, dim=1)
    latents, lse = ops.verify_attention(
        step.to_nodes(fused.project(q[..., : fused.NOPE_DIM], w_kc.mT)),
        pool,
        step.slots,
        step.prefix_lens,
        step.mask,
        layer.attn_mqa.scaling,
        q_rope=step.to_nodes(q[..., fused.NOPE_DIM :]),
        plan=step.plan,
        return_lse=True,
        combine=False,
    )
    values = fused.combine_and_project(latents, lse, step.plan, w_vc.mT)
    if is_sharded:
        group = get_parallel().dcp_group
        values = comm.dcp_a2a_lse_reduce(values, lse.flatten(0, 1), group, is_lse_base_on_e=True)
    values, o_proj = values.flatten(1), layer.o_proj
    if o_proj.reduce_results or dense_obstacle(o_proj):  # above 16 heads, a row is too long
        return o_proj(values)[0]
    return fused.project(values[:, None], o_proj.weight[None], ahead=ahead)[:, 0]
