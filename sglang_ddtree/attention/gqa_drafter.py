"""SGLang's Triton backend for drafters that have no MLA layers, fitted to long contexts."""

from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.models.deepseek_common.attention_backend_handler import handle_attention_triton

_BLOCK_KV_SPLITS = 32


class GqaDrafterBackend(TritonAttnBackend):
    """Triton's extend kernel walks the whole prefix in one block. But the tokens of a DFlash block
    all see the same keys, so they can go through its split-KV decode kernel as extra heads.
    """

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._block = self.target_verify_num_tokens_per_req
        self._decodes_blocks = runner.spec_algorithm.is_dflash() and all(
            layer.attn_type == AttentionType.ENCODER_ONLY and layer.sliding_window_size == -1
            for layer in runner.model.modules()
            if isinstance(layer, RadixAttention)
        )
        if self._decodes_blocks:
            self.num_head *= self._block
            self.max_kv_splits = _BLOCK_KV_SPLITS

    def describe(self) -> dict[str, str]:
        return {"decode": "triton (split KV)" if self._decodes_blocks else "triton"}

    def choose_mla_method(self, attention: Any, batch: Any) -> Any:
        """Reached by an MLA drafter whose sizes do not fit the kernel."""
        attention.current_attention_backend = "triton"
        return handle_attention_triton(attention, batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        # The parent lists a context's slots for each token, though only each request needs one.
        width = self.req_to_token.shape[1]
        slots = torch.zeros(max_bs * width, dtype=torch.int64, device=self.device)
        rows = max_bs if self._decodes_blocks else max_num_tokens
        super().init_cuda_graph_state(max_bs, rows, kv_indices_buf=slots)

    def _is_block(self, batch: Any) -> bool:
        return self._decodes_blocks and batch.forward_mode.is_target_verify()

    def _as_decode(self, batch: Any) -> Any:
        if not self._is_block(batch):
            return batch
        changes = {
            "forward_mode": ForwardMode.DECODE,
            "spec_info": None,
            "seq_lens": batch.seq_lens + self._block,
            "seq_lens_sum": batch.batch_size * self.req_to_token.shape[1],  # only sizes a buffer
        }
        return SimpleNamespace(**{**vars(batch), **changes})

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(self._as_decode(forward_batch))

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        super().init_forward_metadata_out_graph(self._as_decode(forward_batch), in_capture)

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **kwargs: Any,
    ) -> torch.Tensor:
        if not self._is_block(forward_batch):
            return super().forward_extend(q, k, v, layer, forward_batch, save_kv_cache, **kwargs)
        # The kernel wants the query heads of one KV head side by side.
        kv_heads = layer.tp_k_head_num
        q = q.unflatten(0, (-1, self._block)).flatten(2).unflatten(2, (kv_heads, -1))
        out = self.forward_decode(
            q.transpose(1, 2),
            k,
            v,
            _WithHeads(layer, layer.tp_q_head_num * self._block),
            forward_batch,
            save_kv_cache,
            **kwargs,
        )
        out = out.view(len(q), kv_heads, self._block, -1).transpose(1, 2)
        return out.flatten(2).flatten(0, 1)


class _WithHeads:
    """A layer that reports another number of query heads."""

    def __init__(self, layer: Any, heads: int) -> None:
        self._layer = layer
        self.tp_q_head_num = heads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
