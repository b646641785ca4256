"""Autotunes the experts before SGLang sizes its KV pool, and runs our kernel where it is faster."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

from sglang_ddtree.compat import hooks
from sglang_ddtree.moe import contest
from sglang_ddtree.moe.layers import experts_of, layers_of, obstacle
from sglang_ddtree.ops import experts
from sglang_ddtree.replacement import Replacement, Row, autotune

if TYPE_CHECKING:
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.managers.scheduler import Scheduler

_SCHEME = (
    "sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16_moe"
    ".CompressedTensorsWNA16MoE"
)


class Dispatch(Replacement):
    """Each rank decides for its own card. Ranks need not agree, since their sums are reduced."""

    name = "the experts"

    def __init__(self, has_lora: bool, is_asked_for: bool = True) -> None:
        super().__init__()
        self._has_lora, self._is_asked_for = has_lora, is_asked_for
        self._layers: dict[FusedMoE, None] = {}  # in order

    def install_hooks(self) -> None:
        hooks.wrap(f"{_SCHEME}.apply_weights", self.apply_weights)
        hooks.show_in_server_info("moe", self.report)

    def start(self, scheduler: "Scheduler") -> None:
        self.choose(layers_of(scheduler.tp_worker.model_runner.model))
        torch.cuda.empty_cache()

    def choose(self, layers: list["FusedMoE"]) -> None:
        self._layers = dict.fromkeys(layers)
        autotune([self], self._is_asked_for)

    def obstacle(self) -> str | None:
        if self._has_lora:
            return "of LoRA"
        if not self._layers:
            return "this model has none"
        return next(filter(None, map(obstacle, self._layers)), None)

    def measure(self) -> list[Row]:
        layers = list(self._layers)
        self._scratch = experts.Workspace(layers[0].w2_weight_packed.device)
        return contest.hold(layers, self.run)

    def takes(self, layer: "FusedMoE", x: torch.Tensor) -> bool:
        return not torch.compiler.is_compiling() and len(x) in self.sizes and layer in self._layers

    def run(
        self, layer: "FusedMoE", *routes: torch.Tensor, shared: experts.Shared | None = None
    ) -> torch.Tensor:
        x, ids, weights = routes
        return experts.apply(experts_of(layer), x, ids, weights, self._scratch, shared)

    def apply_weights(
        self,
        original: Callable[..., StandardCombineInput],
        scheme: object,
        layer: "FusedMoE",
        dispatch_output: "StandardDispatchOutput",
    ) -> StandardCombineInput:
        x = dispatch_output.hidden_states
        if not self.takes(layer, x):
            return original(scheme, layer, dispatch_output)
        weights, ids, _ = dispatch_output.topk_output
        return StandardCombineInput(hidden_states=self.run(layer, x, ids, weights))
