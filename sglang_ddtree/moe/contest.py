"""Checks and times our kernel against Marlin, on the loaded weights, at each small batch size."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sglang_ddtree.moe.layers import experts_of, on_marlin
from sglang_ddtree.ops import experts
from sglang_ddtree.ops.timing import Replay

_SIZES = 1, 2, 4, 8, 16, 33
_TIMED_LAYERS = 8  # each reads experts of its own, so none finds them in L2
_MARLINS_ROUNDING = 5e-2  # it rounds each weight, and adds its slices in bf16
_LEAST_GAIN = 1.02


@dataclass(frozen=True)
class Row:
    tokens: int
    error: float  # each against float32 on unpacked weights
    marlin_error: float
    us: float  # a layer
    marlin_us: float

    @property
    def is_right(self) -> bool:
        """Marlin must agree too: the kernel and its reference could both misread the weights."""
        return self.error <= experts.MOST_ERROR and self.marlin_error < _MARLINS_ROUNDING


def hold(layers: list[Any], ours: Callable[..., torch.Tensor]) -> list[Row]:
    """`ours` takes what `on_marlin` does."""
    most = experts.MAX_ROUTES // layers[0].scheme.moe_runner_config.top_k
    sizes = [size for size in _SIZES if size < most] + [most]
    generator = torch.Generator(layers[0].w2_weight_packed.device).manual_seed(0)
    return [_measure(layers[:_TIMED_LAYERS], ours, size, generator) for size in sizes]


def winning_sizes(rows: list[Row]) -> set[int]:
    """A size between two rows needs both. One wrong row rules out all."""
    if not all(row.is_right for row in rows):
        return set()
    wins = {row.tokens: row.marlin_us >= _LEAST_GAIN * row.us for row in rows}
    return {
        size
        for size in range(1, max(wins) + 1)
        if wins[max(n for n in wins if n <= size)] and wins[min(n for n in wins if n >= size)]
    }


def _measure(
    layers: list[Any], ours: Callable[..., torch.Tensor], tokens: int, generator: torch.Generator
) -> Row:
    calls = [(layer, *_routes(layer, tokens, generator)) for layer in layers]
    expected = experts.reference(experts_of(layers[0]), *calls[0][1:])
    kernels = ours, on_marlin
    errors = [experts.error_of(kernel(*calls[0]), expected) for kernel in kernels]
    replays = (Replay([functools.partial(kernel, *call) for call in calls]) for kernel in kernels)
    return Row(tokens, *errors, *(replay.microseconds_each() for replay in replays))


def _routes(layer: Any, tokens: int, generator: torch.Generator) -> tuple[torch.Tensor, ...]:
    config = layer.scheme.moe_runner_config
    drawn: dict[str, Any] = {"generator": generator, "device": generator.device}
    weights, ids = torch.rand(tokens, config.num_experts, **drawn).topk(config.top_k)
    x = torch.randn(tokens, experts_of(layer).hidden_size, **drawn)
    return x.bfloat16(), ids.int(), weights
