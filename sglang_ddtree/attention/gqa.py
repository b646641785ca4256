"""The backend for layers with grouped queries: split-KV steps, and FlashInfer's prefill."""

import logging
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MHATokenToKVPool

from sglang_ddtree import ops
from sglang_ddtree.attention.backend import DDTreeAttnBackend
from sglang_ddtree.attention.step import Step, kv_scale
from sglang_ddtree.compat.kv_pools import attention_layers, attention_pool, row_buffers
from sglang_ddtree.measure.gqa_problem import MOST_ERROR, GqaProblem, GqaShape
from sglang_ddtree.ops import device, gqa, gqa_reference, gqa_triton
from sglang_ddtree.ops.gqa_reference import GqaLayer

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_CHECKED = (1, 700), (33, 300)  # nodes and prefix


def layers_obstacle(runner: "ModelRunner") -> str | None:
    """Why neither of the split kernels can serve this model's layers, if they cannot."""
    pool = attention_pool(runner.token_to_kv_pool)
    if not isinstance(pool, MHATokenToKVPool) or row_buffers(pool) is None:
        return f"a KV pool of another layout ({type(pool).__name__})"
    if pool.head_dim != pool.v_head_dim or pool.head_dim > gqa_triton.MAX_HEAD_DIM:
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
    on_kernel: bool = False,
) -> torch.Tensor:
    """Attends [tokens, H x D] queries of one of SGLang's GQA layers, whose KV is in the pool."""
    window = layer.sliding_window_size if layer.sliding_window_size > 0 else None
    keys, values = pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)
    scales = layer.scaling * kv_scale(layer), 1.0 if layer.v_scale is None else layer.v_scale_float
    mask = step.mask
    if mask is None and layer.attn_type == AttentionType.ENCODER_ONLY:
        mask = step.block_mask(is_causal=False)
    by_node = step.to_nodes(q.reshape(len(q), layer.tp_q_head_num, -1))
    layout, described = (
        (step.slots, step.prefix_lens),
        GqaLayer(keys, values, *scales, window, sinks),
    )
    if on_kernel:
        plan = step.gqa_plan(layer.tp_q_head_num, *keys.shape[1:], window)
        options: dict[str, Any] = {"v_scale": scales[1], "window": window, "sinks": sinks}
        out = ops.verify_gqa(by_node, keys, values, *layout, mask, scales[0], plan=plan, **options)
    elif q.is_cuda:
        mask = step.block_mask(is_causal=True) if mask is None else mask
        sizes = step.branches or 1, device.gpu(q.device).sm_count
        out = gqa_triton.attend(by_node, described, *layout, mask, *sizes)
    else:
        out = gqa_reference.attend(by_node, described, *layout, mask)[0]
    return step.to_tokens(out, len(q))


class GqaBackend(DDTreeAttnBackend):
    """Attends a tree, a DFlash block or an EAGLE drafter's steps, in full and sliding layers alike.

    SGLang's Triton kernel for these walks the whole prefix in one block, and rounds the queries to
    the dtype of an fp8 pool.
    """

    def _check_runner(self, runner: "ModelRunner", layers: list[Any]) -> None:
        """The factory has asked `layers_obstacle`, so this only chooses between the two kernels."""
        dtypes, dim = (runner.dtype, runner.kv_cache_dtype), layers[0].head_dim
        is_narrow = dtypes[0] in (torch.bfloat16, torch.float16)
        has_dtypes = is_narrow and dtypes[1] in (dtypes[0], torch.float8_e4m3fn)
        self._on_kernel = self._fits_flashinfer = has_dtypes and dim in gqa.HEAD_DIMS
        for nodes, prefix in _CHECKED * self._on_kernel:
            shape = GqaShape(layers[0].tp_q_head_num, layers[0].tp_k_head_num, dim, nodes, prefix)
            problem = GqaProblem(shape, self.req_to_token.device, dtypes, layers=1)
            if not (error := problem.error_of(problem.ours())) < MOST_ERROR:
                fault = f"is off by {error:.1e} at {shape.label} on this card"
                logger.warning("ddtree: the GQA kernel %s, so our Triton one serves.", fault)
                self._on_kernel = False

    def _create_prefill(self, runner: "ModelRunner") -> tuple[str, Any]:
        """Over a long prefix Triton's takes more than twice as long."""
        if self.is_draft_runner or not self._fits_flashinfer:
            return "triton", super(DDTreeAttnBackend, self)
        from sglang.srt.layers.attention.flashinfer_backend import FlashInferAttnBackend

        return "flashinfer", FlashInferAttnBackend(runner)

    def describe(self) -> dict[str, str]:
        kernel = f"ddtree GQA kernel (sm_{device.gpu(self.req_to_token.device).arch})"
        decode = kernel if self._on_kernel else "triton (split KV)"
        return {"decode": decode, "prefill": self._prefill_name}

    def _prefills_on_kernel(self, layer: "RadixAttention") -> bool:
        """Ours has no shortcut for a causal mask, which a target's many layers would feel."""
        return self.is_draft_runner and super()._prefills_on_kernel(layer)

    @torch.compiler.disable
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
        return attend_grouped(self.step, q, layer, self.token_to_kv_pool, sinks, self._on_kernel)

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
