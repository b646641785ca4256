"""Holds the contest before SGLang sizes its KV pool, and gives our kernel the sizes it wins."""

import dataclasses
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

from sglang_ddtree.compat import hooks
from sglang_ddtree.moe import contest
from sglang_ddtree.moe.layers import experts_of, layers_of, obstacle
from sglang_ddtree.ops import experts

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

logger = logging.getLogger(__name__)

_SCHEME = (
    "sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16_moe"
    ".CompressedTensorsWNA16MoE"
)


class Dispatch:
    """Each rank decides for its own card. Ranks need not agree, since their sums are reduced."""

    def __init__(self, has_lora: bool) -> None:
        self._has_lora = has_lora
        self._layers: set[Any] = set()
        self._sizes: set[int] = set()
        self._rows: list[contest.Row] = []
        self._why_not: str | None = None

    def install_hooks(self) -> None:
        hooks.wrap("sglang.srt.managers.scheduler.Scheduler.init_memory_pools", self._start)
        hooks.wrap(f"{_SCHEME}.apply_weights", self.apply_weights)
        hooks.show_in_server_info("moe", self.report)

    def report(self) -> dict[str, Any]:
        rows = list(map(dataclasses.asdict, self._rows))
        return {"sizes": sorted(self._sizes), "reason": self._why_not, "rows": rows}

    def _start(self, original: Callable[[Any], None], scheduler: "Scheduler") -> None:
        self.choose(layers_of(scheduler.tp_worker.model_runner.model))
        torch.cuda.empty_cache()
        original(scheduler)

    @torch.no_grad()
    def choose(self, layers: list[Any]) -> None:
        self._why_not = self._obstacle(layers) or self._hold_contest(layers)
        if self._why_not:
            logger.warning("ddtree: the experts stay on SGLang's path, because %s.", self._why_not)
            return
        gains = ", ".join(f"{row.marlin_us / row.us:.2f}x at {row.tokens}" for row in self._rows)
        logger.info("ddtree: our expert kernel serves where it beats Marlin: %s tokens", gains)

    def _obstacle(self, layers: list[Any]) -> str | None:
        if self._has_lora:
            return "of LoRA"
        if not layers:
            return "this model has none"
        return next(filter(None, map(obstacle, layers)), None)

    def _hold_contest(self, layers: list[Any]) -> str | None:
        self._scratch = experts.Workspace(layers[0].w2_weight_packed.device)
        self._rows = contest.hold(layers, self._run)
        self._layers, self._sizes = set(layers), contest.winning_sizes(self._rows)
        if wrong := [row for row in self._rows if not row.is_right]:
            return f"our kernel and Marlin do not agree: {wrong[0]}"
        return None if self._sizes else "Marlin is as fast on this card"

    def _run(self, layer: Any, *routes: torch.Tensor) -> torch.Tensor:
        x, ids, weights = routes
        return experts.apply(experts_of(layer), x, ids, weights, self._scratch)

    def apply_weights(
        self, original: Callable[..., Any], scheme: Any, layer: Any, dispatch_output: Any
    ) -> Any:
        x = dispatch_output.hidden_states
        if torch.compiler.is_compiling() or len(x) not in self._sizes or layer not in self._layers:
            return original(scheme, layer, dispatch_output)
        weights, ids, _ = dispatch_output.topk_output
        return StandardCombineInput(hidden_states=self._run(layer, x, ids, weights))
