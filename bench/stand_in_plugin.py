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


def register() -> None:
    if (module := "sglang.srt.managers.scheduler") in sys.modules:  # else it runs no model
        hooks.wrap(f"{module}.Scheduler.init_model_worker", _install)


def _install(original: Callable[[Any], None], scheduler: Any) -> None:
    hooks.wrap(
        "sglang.srt.layers.quantization.unquant.UnquantizedFusedMoEMethod.create_weights",
        functools.partial(_share_experts, shared={}),
    )
    if os.environ.get(SIMULATE) and scheduler.spec_algorithm.name == "DDTREE":
        simulation = _Simulation()
        hooks.wrap("sglang_ddtree.speculation.worker.DDTreeWorker.pick", simulation.note_batch)
        hooks.wrap("sglang_ddtree.ops.accept_tree", simulation.accept)
    original(scheduler)


def _share_experts(
    original: Callable[..., None], method: Any, layer: Any, shared: dict[str, Any], **sizes: Any
) -> None:
    """One layer's experts take 4.2 GB, and a step reads far more of them than any cache holds."""
    original(method, layer, **sizes)
    for name in ("w13_weight", "w2_weight"):
        weight = getattr(layer, name)
        weight.data = shared.setdefault(name, weight.data)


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
        self._is_greedy, self._next_path = True, 0

    def note_batch(self, original: Callable[..., Any], worker: Any, batch: Any, logits: Any) -> Any:
        self._is_greedy = all(request.sampling_params.top_k == 1 for request in batch.reqs)
        return original(worker, batch, logits)

    def accept(self, original: Callable[..., Any], tree: Any, picks: torch.Tensor) -> Any:
        real = original(tree, picks)
        (batch, block), first = real.path.shape, self._next_path
        self._next_path = (first + batch) % _PATHS
        paths, lengths = _on_device(picks.shape[1], block, self._is_greedy, picks.device)
        rows = slice(first, first + batch)
        return type(real)(paths[rows], lengths[rows], real.bonus, real.tokens)
