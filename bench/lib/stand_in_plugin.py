"""Loaded into a stand-in's server: all its layers share one set of experts."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang_ddtree.compat import hooks

if TYPE_CHECKING:
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.managers.scheduler import Scheduler

_FORMATS = "sglang.srt.layers.quantization"
_BF16_EXPERTS = f"{_FORMATS}.unquant.UnquantizedFusedMoEMethod"
_INT4_EXPERTS = (
    f"{_FORMATS}.compressed_tensors.schemes.compressed_tensors_wNa16_moe.CompressedTensorsWNA16MoE"
)


def register() -> None:
    if (module := "sglang.srt.managers.scheduler") in sys.modules:  # else it runs no model
        hooks.wrap(f"{module}.Scheduler.init_model_worker", _install)


def _install(original: Callable[..., None], scheduler: "Scheduler") -> None:
    experts = _SharedExperts()
    hooks.wrap(f"{_BF16_EXPERTS}.create_weights", experts.create)
    hooks.wrap(f"{_INT4_EXPERTS}.create_weights", experts.create)
    hooks.wrap(f"{_INT4_EXPERTS}.process_weights_after_loading", experts.repack)
    hooks.wrap("sglang.srt.layers.moe.topk._simulate_balanced_routing", _seeded_by_layer)
    original(scheduler)


def _seeded_by_layer(
    original: Callable[..., None], *args: object, layer_id: int | None, **named: object
) -> None:
    """A graph keeps its random routes, so all graphs get the same, and none is cheaper by luck."""
    original(*args, **{**named, "layer_id": layer_id, "seed": layer_id})


class _SharedExperts:
    """Gives all layers the first one's experts, of which a step reads more than any cache holds."""

    def __init__(self) -> None:
        self._first: Any = None

    def create(
        self, original: Callable[..., None], method: object, layer: "FusedMoE", **sizes: object
    ) -> None:
        original(method, layer, **sizes)
        if self._first is not None:
            self._alias(layer)
            return
        self._first = layer
        for name, weight in layer.named_parameters(recurse=False):
            if name.endswith("_packed"):  # SGLang draws only floating-point weights
                weight.data.random_(-(2**31), 2**31 - 1)

    def repack(self, original: Callable[..., None], method: object, layer: "FusedMoE") -> None:
        """Repacks for Marlin, which works in place and so must happen once."""
        original(method, self._first)  # it returns at once the second time
        self._alias(layer)
        layer.workspace, layer.is_marlin_converted = self._first.workspace, True

    def _alias(self, layer: "FusedMoE") -> None:
        for name, weight in self._first.named_parameters(recurse=False):
            getattr(layer, name).data = weight.data
