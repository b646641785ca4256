"""Loaded into a stand-in's server: shares its experts, and can simulate DDTREE's acceptance."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sglang_ddtree.compat import hooks

SIMULATE = "STAND_IN_SIMULATES_ACCEPTANCE"
# Tokens a step that the bundled models gave on their held-out prompts, at these widths.
WIDTHS = (1, 4, 8, 16, 33)
GREEDY_TOKENS = (1.0, 2.58, 3.17, 3.45, 3.78)
SAMPLED_TOKENS = (1.0, 1.75, 1.99, 2.12, 2.36)  # at temperature 1
DFLASH_TOKENS = 2.78
_PATHS = 4181
_FORMATS = "sglang.srt.layers.quantization"
_BF16_EXPERTS = f"{_FORMATS}.unquant.UnquantizedFusedMoEMethod"
_INT4_EXPERTS = (
    f"{_FORMATS}.compressed_tensors.schemes.compressed_tensors_wNa16_moe.CompressedTensorsWNA16MoE"
)


def register() -> None:
    if (module := "sglang.srt.managers.scheduler") in sys.modules:  # else it runs no model
        hooks.wrap(f"{module}.Scheduler.init_model_worker", _install)


def _install(original: Callable[[Any], None], scheduler: Any) -> None:
    experts = _SharedExperts()
    hooks.wrap(f"{_BF16_EXPERTS}.create_weights", experts.create)
    hooks.wrap(f"{_INT4_EXPERTS}.create_weights", experts.create)
    hooks.wrap(f"{_INT4_EXPERTS}.process_weights_after_loading", experts.repack)
    if os.environ.get(SIMULATE) and scheduler.spec_algorithm.name == "DDTREE":
        simulation = _Simulation()
        hooks.wrap("sglang_ddtree.speculation.worker.DDTreeWorker.pick", simulation.note_batch)
        hooks.wrap("sglang_ddtree.ops.accept_tree", simulation.accept)
        # The curve is that of whole widths, and would accept idle nodes.
        governor = "sglang_ddtree.speculation.governor.governor"
        hooks.wrap(f"{governor}._has_dear_nodes", lambda original, worker: False)
    original(scheduler)


class _SharedExperts:
    """Gives all layers the first one's experts, of which a step reads more than any cache holds."""

    def __init__(self) -> None:
        self._first: Any = None

    def create(self, original: Callable[..., None], method: Any, layer: Any, **sizes: Any) -> None:
        original(method, layer, **sizes)
        if self._first is not None:
            self._alias(layer)
            return
        self._first = layer
        for name, weight in layer.named_parameters(recurse=False):
            if name.endswith("_packed"):  # SGLang draws only floating-point weights
                weight.data.random_(-(2**31), 2**31 - 1)

    def repack(self, original: Callable[..., None], method: Any, layer: Any) -> None:
        """Repacks for Marlin, which works in place and so must happen once."""
        original(method, self._first)  # it returns at once the second time
        self._alias(layer)
        layer.workspace, layer.is_marlin_converted = self._first.workspace, True

    def _alias(self, layer: Any) -> None:
        for name, weight in self._first.named_parameters(recurse=False):
            getattr(layer, name).data = weight.data


def simulated_paths(width: int, block: int, is_greedy: bool) -> np.ndarray:
    """[paths, block] accepted nodes. Cut to any narrower width, they average the curve's value
    there. Their luck is spread evenly, so that a short run measures what a long one would."""
    curve = GREEDY_TOKENS if is_greedy else SAMPLED_TOKENS
    tokens = np.interp(np.log(np.arange(1, width + 1)), np.log(WIDTHS), curve)
    luck = np.arange(2 * _PATHS) * (5**0.5 - 1) / 2 % 1
    is_on_path = np.diff(np.floor(tokens + luck[:, None]), prepend=0) > 0
    nodes = np.argsort(~is_on_path, kind="stable")
    paths = np.where(np.take_along_axis(is_on_path, nodes, 1), nodes, -1)
    return np.pad(paths, ((0, 0), (0, block)), constant_values=-1)[:, :block]


@functools.cache
def _on_device(width: int, block: int, is_greedy: bool, device: Any) -> tuple[torch.Tensor, ...]:
    paths = torch.tensor(simulated_paths(width, block, is_greedy), device=device)
    return paths, (paths >= 0).sum(1, dtype=torch.int32)


class _Simulation:
    def __init__(self) -> None:
        self._is_greedy = True
        self._next_path: torch.Tensor | None = None  # on the device, for a step's graph to advance

    def note_batch(self, original: Callable[..., Any], worker: Any, batch: Any, logits: Any) -> Any:
        self._is_greedy = all(request.sampling_params.top_k == 1 for request in batch.reqs)
        return original(worker, batch, logits)

    def accept(self, original: Callable[..., Any], tree: Any, picks: torch.Tensor) -> Any:
        real = original(tree, picks)
        batch, block = real.path.shape
        if self._next_path is None:
            self._next_path = picks.new_zeros(())
        rows = self._next_path + torch.arange(batch, device=picks.device)
        self._next_path.add_(batch).remainder_(_PATHS)
        paths, lengths = _on_device(picks.shape[1], block, self._is_greedy, picks.device)
        return type(real)(paths[rows], lengths[rows], real.bonus, real.tokens)
