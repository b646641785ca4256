"""The small products around an MLA layer's attention and experts, for up to 64 tokens in bf16.

It is not public. Weights are read where SGLang keeps them, each row's inputs side by side. Nothing
here waits for the device, so a CUDA graph can capture it. `fused_reference` has the same in torch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from sglang_ddtree.ops import checks, device
from sglang_ddtree.ops.checks import KEY_DIM, LATENT_DIM, ROPE_DIM
from sglang_ddtree.ops.plan import VerifyPlan
from sglang_ddtree.ops.shards import Shard

MAX_TOKENS = 64
NOPE_DIM = VALUE_DIM = 128
HEAD_DIM = NOPE_DIM + ROPE_DIM
GROUP_EXPERTS = 32
_MAX_EXPERTS = 384
_TILE_ROWS, _CHUNK, _MAX_SLICES = 16, 32, 4
BLOCK_INPUTS = 2048  # of a row, that one block's registers hold
MAX_HIDDEN, MAX_RANK = _MAX_SLICES * BLOCK_INPUTS, 1536


def weights_obstacle(weights: torch.Tensor, most_inputs: int = BLOCK_INPUTS) -> str | None:
    """Why the kernels cannot read [..., outputs, inputs], if they cannot."""
    if weights.dtype != torch.bfloat16:
        return f"its weights are {weights.dtype}"
    outputs, inputs = weights.shape[-2:]
    if outputs % 2 or inputs % _CHUNK or inputs > most_inputs or not weights.is_contiguous():
        return f"it has weights of shape {list(weights.shape)} and strides {list(weights.stride())}"
    return None


class Queries(NamedTuple):
    """The weights between the down-projection and attention."""

    query_gain: torch.Tensor  # [rank]
    latent_gain: torch.Tensor  # [512]
    epsilon: float
    q_b: torch.Tensor  # [heads * 192, rank]
    angles: torch.Tensor  # [positions, 64] float32: cosines, then sines, of neighbouring pairs


@dataclass(frozen=True)
class Router:
    """Picks by sigmoid plus bias, and weights by the sigmoid."""

    weights: torch.Tensor  # [experts, hidden]
    bias: torch.Tensor  # [experts] float32
    top_k: int
    groups: int = 1
    groups_kept: int = 1
    renormalizes: bool = True
    scale: float = 1.0

    def obstacle(self, gate_up: torch.Tensor) -> str | None:
        experts = len(self.weights)
        if experts > _MAX_EXPERTS or self.top_k > GROUP_EXPERTS or self.bias.dtype != torch.float32:
            return f"it picks {self.top_k} of {experts} experts, with a bias in {self.bias.dtype}"
        if self.groups > 1 and experts != self.groups * GROUP_EXPERTS:
            return f"its groups do not have {GROUP_EXPERTS} experts"
        if len(gate_up) % _TILE_ROWS:
            return f"its shared expert has {len(gate_up) // 2} neurons"
        return weights_obstacle(self.weights, MAX_HIDDEN) or weights_obstacle(gate_up, MAX_HIDDEN)


class Routed(NamedTuple):
    ids: torch.Tensor  # [T, top-k] int32, the best first
    weights: torch.Tensor  # [T, top-k] float32
    activations: torch.Tensor  # [T, neurons], of the shared expert


def _check_tokens(x: torch.Tensor, *shape: int) -> torch.Tensor:
    checks.expect_shape("x", x, "T", *shape)
    checks.expect_dtype("x", x, torch.bfloat16)
    if not 1 <= len(x) <= MAX_TOKENS:
        raise ValueError(f"need from 1 to {MAX_TOKENS} tokens, not {len(x)}")
    return checks.with_aligned_rows(x)


def project(
    x: torch.Tensor,
    weights: torch.Tensor,
    onto: torch.Tensor | None = None,
    ahead: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> torch.Tensor:
    """[T, H, inputs] times [H, outputs, inputs]. With `onto`, it is added to that in place.

    It ends by prefetching `ahead`, the contiguous weights of a later kernel.
    """
    heads, outputs, inputs = weights.shape
    x = _check_tokens(x, heads, inputs)
    out = x.new_empty(len(x), heads, outputs) if onto is None else onto
    checks.expect_shape("onto", out, len(x), heads, outputs)
    if out.dtype != x.dtype or not out.is_contiguous():
        raise ValueError("onto must be contiguous bf16")
    options = onto is not None, *(ahead or (None, None))
    device.launch(x.device, device.FUSED, "project", x, weights, out, *options)
    return out


def project_and_store(
    x: torch.Tensor,
    layer: Queries,
    positions: torch.Tensor,
    pool: torch.Tensor,
    slots: torch.Tensor,
    shard: Shard,
) -> torch.Tensor:
    """Returns the queries, [T, heads, 192], and stores the latents. Both are normed and rotated.

    Args:
        x: [T, rank + 576], the down-projection's output.
        pool: [rows, 576] in bf16 or fp8 e4m3.
        slots: [T], as SGLang numbers them. Slot 0 and those of other shards are not stored.
    """
    x = _check_tokens(x, layer.q_b.shape[1] + KEY_DIM)
    checks.expect_shape("positions", positions, len(x))
    checks.expect_shape("slots", slots, len(x))
    checks.expect_shape("pool", pool, "rows", KEY_DIM)
    checks.expect_dtype("pool", pool, torch.bfloat16, torch.float8_e4m3fn)
    checks.expect_dtype("angles", layer.angles, torch.float32)
    out = x.new_empty(len(x), len(layer.q_b) // HEAD_DIM, HEAD_DIM)
    store = pool, slots.contiguous(), shard.size, shard.rank
    device.launch(x.device, device.FUSED, "queries", x, *layer, positions.contiguous(), *store, out)
    return out


def combine_and_project(
    latents: torch.Tensor, lse: torch.Tensor | None, plan: VerifyPlan, w_vc: torch.Tensor
) -> torch.Tensor:
    """Finishes a `verify_attention` with `combine=False`, given its results and its plan.

    Returns [B * N, H, 128], the latents times `w_vc` of [H, 128, 512], and completes `lse`.
    """
    batch, nodes, heads, _ = plan.shape
    checks.expect_shape("latents", latents, batch, nodes, heads, LATENT_DIM)
    checks.expect_dtype("latents", latents, torch.bfloat16)
    checks.expect_shape("w_vc", w_vc, heads, VALUE_DIM, LATENT_DIM)
    out, where = latents.new_empty(batch * nodes, heads, VALUE_DIM), latents.device
    splits = plan.pieces, plan.partial_out, plan.partial_lse
    sms = device.sm_count(where)
    device.launch(where, device.FUSED, "values", latents, lse, *splits, w_vc, out, sms)
    return out


def allocate_scratch(gate_up: torch.Tensor) -> torch.Tensor:
    """For the partial sums of `route`. Calls that share it must not run at the same time."""
    rows = _MAX_EXPERTS + len(gate_up)
    return gate_up.new_zeros(_MAX_SLICES, MAX_TOKENS, rows, dtype=torch.int32)


def route(x: torch.Tensor, router: Router, gate_up: torch.Tensor, scratch: torch.Tensor) -> Routed:
    """Also takes the shared expert as far as `silu(gate) * up`. Its gates' rows come first."""
    x = _check_tokens(x, gate_up.shape[1]).contiguous()
    ids = x.new_empty(len(x), router.top_k, dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    routed = Routed(ids, weights, x.new_empty(len(x), len(gate_up) // 2))
    rule = router.groups_kept * (router.groups > 1), router.renormalizes, router.scale
    model = router.weights, router.bias, *rule, gate_up
    device.launch(x.device, device.FUSED, "route", x, *model, scratch, *routed)
    return routed
