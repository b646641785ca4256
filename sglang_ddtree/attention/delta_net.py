"""The backend for gated delta nets under DDTREE: our kernels for trees, SGLang's for prefill."""

from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend

from sglang_ddtree.attention.recurrent import RecurrentBackend
from sglang_ddtree.measure.delta_problem import MOST_ERROR, DeltaProblem
from sglang_ddtree.ops import delta
from sglang_ddtree.ops.delta_reference import Paths
from sglang_ddtree.settings.refusals import Part, refuse

if TYPE_CHECKING:
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
    from sglang.srt.model_executor.model_runner import ModelRunner


class DeltaNetBackend(RecurrentBackend, GDNAttnBackend):
    def __init__(self, runner: "ModelRunner") -> None:
        super().__init__(runner)
        sizes = self._states, self._windows, self._most_tokens
        self._steps = delta.allocate_steps(*sizes, runner.dtype)
        if self._states.is_cuda:
            self._check_kernel()

    def _check_kernel(self) -> None:
        problem = DeltaProblem(9, self._states.device, layers=1)
        if not (error := problem.error_of(problem.verify(0))) < MOST_ERROR:
            what = f"gated delta nets on this card, where its kernel is off by {error:.1e}"
            raise refuse(Part.TREES, what, "Report this with `doctor --json`")

    def _verify(
        self,
        layer: "RadixLinearAttention",
        inputs: torch.Tensor,
        gates: tuple[torch.Tensor, torch.Tensor],
        slots: torch.Tensor,
        mask: torch.Tensor | None,
    ) -> torch.Tensor:
        index, own = self._layer(layer)
        steps = self._steps.at(index)
        mixed = delta.convolve(own, inputs, slots, mask, steps.inputs)
        return delta.recur(own, mixed, gates, slots, mask, steps)[None]

    def _commit(self, paths: Paths) -> None:
        delta.commit(self._states, self._windows, self._steps, paths)
