"""A layer of INT4 experts for a small batch, on the weights that Marlin has repacked.

It is not public. On a GPU nothing here waits for the device, so a CUDA graph can capture it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from sglang_ddtree.ops import checks, device

MAX_ROUTES = 320  # tokens x top-k
GROUP_SIZE = 32
MOST_ERROR = 5e-3  # by `error_of`; rounding to bf16 gives 3e-3
_CHUNK = 64
_MOST_INTERMEDIATE = 4096  # each of its chunks needs a warp, on the smallest card too
_PARTIAL = 8, 2 * _CHUNK


class Projection(NamedTuple):
    """Symmetric INT4 in groups of 32 inputs, for E experts with K inputs and N outputs."""

    words: torch.Tensor  # [E, K / 16, 2 N] int32
    scales: torch.Tensor  # [E, K / 32, N] bf16

    def unpacked(self, expert: int) -> torch.Tensor:
        """[K, N] in float32.

        With k = 16 r + 8 p0 + 2 t + p2 and n = 64 c + 16 j + 8 p1 + g, a weight is in row r, in
        word 128 c + 16 g + 4 t + j, at nibble p. Each run of 64 scales is transposed as 8 x 8.
        """
        words, scales = self.words[expert], self.scales[expert].float()
        nibbles = words[..., None] >> torch.arange(0, 32, 4, device=words.device) & 15
        by_name = nibbles.view(len(words), -1, 8, 4, 4, 2, 2, 2)  # r, c, g, t, j, p2, p1, p0
        values = by_name.permute(0, 7, 3, 5, 1, 4, 6, 2).reshape(len(scales), GROUP_SIZE, -1) - 8
        return (values * scales.view(len(scales), -1, 8, 8).mT.flatten(1)[:, None]).flatten(0, 1)


@dataclass(frozen=True)
class Experts:
    gate_up: Projection  # the gate's outputs come first
    down: Projection
    scale: float = 1.0  # of the routed sum

    @property
    def hidden_size(self) -> int:
        return self.down.scales.shape[2]

    @property
    def intermediate_size(self) -> int:
        return self.gate_up.scales.shape[2] // 2

    def obstacle(self) -> str | None:
        """Why the kernel cannot read these, if it cannot."""
        count, hidden, inner = len(self.down.words), self.hidden_size, self.intermediate_size
        if hidden % _CHUNK or inner % _CHUNK:
            return f"their sizes, {hidden} and {inner}, are not multiples of {_CHUNK}"
        if inner > _MOST_INTERMEDIATE:
            return f"their intermediate size, {inner}, is over {_MOST_INTERMEDIATE}"
        for (words, scales), k, n in (self.gate_up, hidden, 2 * inner), (self.down, inner, hidden):
            if (words.dtype, scales.dtype) != (torch.int32, torch.bfloat16):
                return f"their words and scales are {words.dtype} and {scales.dtype}"
            shapes = (count, k // 16, 2 * n), (count, k // GROUP_SIZE, n)
            is_dense = words.is_contiguous() and scales.is_contiguous()
            if (words.shape, scales.shape) != shapes or not is_dense:
                return f"they are not Marlin's INT4 in groups of {GROUP_SIZE}"
        return None


class Shared(NamedTuple):
    """A shared expert whose down projection is still to come, in contiguous bf16."""

    activations: torch.Tensor  # [T, neurons]
    down: torch.Tensor  # [hidden, neurons]


class Workspace:
    """Scratch memory. Calls that share one must not run at the same time."""

    def __init__(self, where: torch.device) -> None:
        warps = device.gpu(where).sm_count * device.require(where, device.MOE).warps_an_sm()
        self.partials = torch.empty(2 * warps, *_PARTIAL, dtype=torch.float32, device=where)
        self.arrivals = torch.zeros(warps, dtype=torch.int32, device=where)


def apply(
    experts: Experts,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    scratch: Workspace,
    shared: Shared | None = None,
) -> torch.Tensor:
    """Each token's weighted sum of its experts' `down(silu(gate(x)) * up(x))`, times their scale.

    Args:
        experts: With no `obstacle`.
        x: [T, hidden] bf16. It is left as it is.
        ids: [T, top-k], int32 or int64. They may repeat, and one that is no expert's adds nothing.
        weights: [T, top-k].
        shared: Its output is added, unscaled. Its neurons must be a multiple of 32.
    """
    checks.expect_shape("x", x, "T", experts.hidden_size)
    checks.expect_dtype("x", x, torch.bfloat16)
    checks.expect_shape("ids", ids, len(x), "top-k")
    checks.expect_dtype("ids", ids, torch.int32, torch.int64)
    checks.expect_shape("weights", weights, *ids.shape)
    if not 1 <= ids.numel() <= MAX_ROUTES:
        raise ValueError(f"tokens x top-k must be from 1 to {MAX_ROUTES}, not {ids.numel()}")
    if shared is not None:
        checks.expect_shape("shared.down", shared.down, experts.hidden_size, "neurons")
        checks.expect_shape("shared.activations", shared.activations, len(x), shared.down.shape[1])
    inputs = x.contiguous(), ids.contiguous(), weights.float().contiguous()
    out, activations = x.new_empty(x.shape), x.new_empty(ids.numel(), experts.intermediate_size)
    model = *experts.gate_up, *experts.down, experts.scale, *(shared or (None, None))
    written = activations, scratch.partials, scratch.arrivals, out
    device.launch(x.device, device.MOE, "apply_experts", *inputs, *model, *written)
    return out


def reference(
    experts: Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """The same in float32, on unpacked weights: the oracle for the kernel and for Marlin."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[(ids >= 0) & (ids < len(experts.down.words))].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens].float() @ experts.gate_up.unpacked(expert)).chunk(2, dim=1)
        results = (torch.nn.functional.silu(gate) * up) @ experts.down.unpacked(expert)
        out.index_add_(0, tokens, results * weights[tokens, choices, None])
    return out * experts.scale


def error_of(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The root mean square of the difference, over that of `expected`."""
    return float((found - expected).norm() / expected.norm())
