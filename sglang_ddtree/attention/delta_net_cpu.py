"""Gated delta nets on a CPU, where SGLang's kernels for prefill and decoding do not run."""

from typing import TYPE_CHECKING, Any

import torch

from sglang_ddtree.attention.delta_net import DeltaNetBackend
from sglang_ddtree.ops import delta, delta_reference

if TYPE_CHECKING:
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch


class CpuDeltaNetBackend(DeltaNetBackend):
    """Takes each request's new tokens as a chain that is accepted whole."""

    def init_forward_metadata(self, forward_batch: "ForwardBatch") -> None:
        if forward_batch.forward_mode.is_target_verify():
            super().init_forward_metadata(forward_batch)

    def forward_extend(
        self,
        layer: "RadixLinearAttention",
        forward_batch: "ForwardBatch",
        mixed_qkv: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        **kwargs: Any,
    ) -> torch.Tensor:
        if forward_batch.forward_mode.is_target_verify():
            return super().forward_extend(layer, forward_batch, mixed_qkv, a, b)
        (_, own), lengths = self._layer(layer), forward_batch.extend_seq_lens_cpu
        lengths, outputs = lengths if forward_batch.forward_mode.is_extend() else 1, []
        cache = own.states[None], own.windows[None]
        slots = self.req_to_token_pool.get_mamba_indices(forward_batch.req_pool_indices)
        given = zip(*(part.split(lengths) for part in (mixed_qkv, a, b)), strict=True)
        for row, (inputs, own_a, own_b) in enumerate(given):
            steps, slot = delta.allocate_steps(*cache, len(inputs), inputs.dtype), slots[row, None]
            steps.inputs[0] = inputs
            mixed = delta_reference.convolve(own, inputs, slot, None)
            outputs.append(
                delta_reference.recur(own, mixed, (own_a, own_b), slot, None, steps.at(0))
            )
            if kept := _checkpoint(forward_batch, row):
                target = int(forward_batch.mamba_track_indices[row])
                early = steps.at((slice(None), torch.arange(kept)))
                delta_reference.replay(*cache, early, int(slot), target)
            delta_reference.replay(*cache, steps, int(slot), int(slot))
        return torch.cat(outputs)[None]

    forward_decode = forward_extend


def _checkpoint(batch: "ForwardBatch", row: int) -> int:
    """After how many of a request's new tokens the prefix cache wants its state, or 0."""
    if batch.mamba_track_mask is None or not batch.mamba_track_mask[row]:
        return 0
    return int(batch.mamba_track_aligned_lens()[row]) if batch.forward_mode.is_extend() else 1
