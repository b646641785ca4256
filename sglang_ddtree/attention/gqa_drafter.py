"""The backend for drafters that have no MLA layers: split-KV steps, and Triton's prefill."""

from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MHATokenToKVPool

from sglang_ddtree.attention.backend import DDTreeAttnBackend
from sglang_ddtree.attention.step import Step, kv_scale
from sglang_ddtree.compat.kv_pools import attention_layers, row_buffers
from sglang_ddtree.ops import gqa

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner


def drafter_obstacle(runner: "ModelRunner") -> str | None:
    """Why the kernel cannot serve this drafter, if it cannot."""
    pool = runner.token_to_kv_pool
    if not isinstance(pool, MHATokenToKVPool) or row_buffers(pool) is None:
        return f"a KV pool of another layout ({type(pool).__name__})"
    if pool.head_dim != pool.v_head_dim or pool.head_dim > gqa.MAX_HEAD_DIM:
        return f"keys of {pool.head_dim} and values of {pool.v_head_dim}"
    for layer in attention_layers(runner):
        if layer.logit_cap or layer.use_irope or layer.xai_temperature_len > 0:
            return "logit caps, chunked attention or an attention temperature"
    return None


def attend_grouped(
    step: Step,
    q: torch.Tensor,
    layer: "RadixAttention",
    pool: Any,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attends [tokens, H x D] queries of one of SGLang's GQA layers, whose KV is in the pool."""
    window = layer.sliding_window_size
    described = gqa.GqaLayer(
        pool.get_key_buffer(layer.layer_id),
        pool.get_value_buffer(layer.layer_id),
        sm_scale=layer.scaling * kv_scale(layer),
        v_scale=1.0 if layer.v_scale is None else layer.v_scale_float,
        window=window if window > 0 else None,
        sinks=sinks,
    )
    mask = step.mask
    if mask is None:
        is_causal = layer.attn_type != AttentionType.ENCODER_ONLY
        mask = step.block_mask(is_causal)
    by_node = step.to_nodes(q.reshape(len(q), layer.tp_q_head_num, -1))
    out = gqa.attend(by_node, described, step.slots, step.prefix_lens, mask, step.branches or 1)
    return step.to_tokens(out, len(q))


class GqaDrafterBackend(DDTreeAttnBackend):
    """Attends a DFlash block, or an EAGLE drafter's steps, in full and in sliding layers alike.

    SGLang's Triton kernel for these walks the whole prefix in one block, and rounds the queries to
    the dtype of an fp8 pool.
    """

    def _check_runner(self, runner: "ModelRunner", layers: list[Any]) -> None:
        """Nothing to check: the factory has asked `drafter_obstacle`."""

    def describe(self) -> dict[str, str]:
        return {"decode": "triton (split KV)"}

    def forward_decode(  # type: ignore[override]
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: "RadixAttention",
        forward_batch: "ForwardBatch",
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if save_kv_cache:
            self._store(k, None, v, layer, forward_batch)
        assert self.step is not None, "SGLang ran a layer before init_forward_metadata"
        return attend_grouped(self.step, q, layer, self.token_to_kv_pool, sinks)

    def _store(
        self,
        k: torch.Tensor,
        k_rope: torch.Tensor | None,
        v: torch.Tensor,
        layer: "RadixAttention",
        batch: Any,
    ) -> None:
        where = KVWriteLoc.for_batch(batch)
        self.token_to_kv_pool.set_kv_buffer(layer, where, k, v, layer.k_scale, layer.v_scale)

    def _attend(
        self, step: Step, q: torch.Tensor, q_rope: torch.Tensor | None, layer: Any
    ) -> torch.Tensor:
        return attend_grouped(step, q, layer, self.token_to_kv_pool)
