"""The fused kernels, with attention among them, on random weights of one of Kimi's eight ranks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sglang_ddtree import ops
from sglang_ddtree.measure.expert_problem import (
    EXPERT_BYTES,
    EXPERTS,
    HIDDEN,
    INTERMEDIATE,
    SCALE,
    TOP_K,
)
from sglang_ddtree.ops import fused, fused_reference, reference
from sglang_ddtree.ops.checks import KEY_DIM, LATENT_DIM, ROPE_DIM
from sglang_ddtree.ops.fused import HEAD_DIM, NOPE_DIM, VALUE_DIM
from sglang_ddtree.ops.shards import Shard
from sglang_ddtree.ops.timing import Replay

PREFIX = 256
MOST_ERROR = 1e-2  # the chain rounds to bf16 five times
_RANK, _SM_SCALE = 1536, HEAD_DIM**-0.5
_LAYERS = 8  # with weights of their own, so that none is in L2 when its turn comes


@dataclass(frozen=True)
class FusedShape:
    tokens: int
    heads: int = 8

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens, {self.heads} heads"

    @property
    def fused_bytes(self) -> int:
        """Of the weights that the fused kernels read."""
        head = HEAD_DIM * _RANK + (NOPE_DIM + VALUE_DIM) * LATENT_DIM
        return 2 * (self.heads * head + (EXPERTS + 3 * INTERMEDIATE) * HIDDEN)

    @property
    def layer_bytes(self) -> float:
        """Also of the down-projection, `o_proj`, and the experts that uniform routing activates."""
        active = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** self.tokens)
        projections = 2 * HIDDEN * (_RANK + KEY_DIM + self.heads * VALUE_DIM)
        return self.fused_bytes + projections + active * EXPERT_BYTES


FUSED_GRID = [FusedShape(tokens) for tokens in (4, 1, 8, 16, 33, fused.MAX_TOKENS)]


class _Layer(NamedTuple):
    queries: fused.Queries
    w_kc: torch.Tensor
    w_vc: torch.Tensor
    pool: torch.Tensor
    router: fused.Router
    gate_up: torch.Tensor
    down: torch.Tensor


_Results = tuple[torch.Tensor, fused.Routed, torch.Tensor]  # values, routes, the shared output


class FusedProblem:
    def __init__(self, shape: FusedShape, where: str = "cuda", layers: int = _LAYERS) -> None:
        self.shape, self._rng = shape, torch.Generator(where).manual_seed(0)
        self._layers = [self._draw_layer() for _ in range(layers)]
        self._down_projected = self._draw(shape.tokens, _RANK + KEY_DIM)
        self._hidden = self._draw(shape.tokens, HIDDEN)
        self._slots = torch.arange(PREFIX + shape.tokens, device=where)[None]
        self._new = self._slots[0, PREFIX:]  # a token's position is its slot
        self._prefix_lens = torch.tensor([PREFIX], device=where)

    def _draw(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return (scale * torch.randn(shape, generator=self._rng, device=self._rng.device)).bfloat16()

    def _weights(self, *shape: int) -> torch.Tensor:
        return self._draw(*shape, scale=shape[-1] ** -0.5)

    def _draw_layer(self) -> _Layer:
        heads, rows = self.shape.heads, PREFIX + self.shape.tokens
        turns = self._draw(rows, ROPE_DIM // 2).float()
        gains, angles = map(self._draw, (_RANK, LATENT_DIM)), (turns.cos(), turns.sin())
        q_b, bias = self._weights(heads * HEAD_DIM, _RANK), self._draw(EXPERTS, scale=0.1)
        return _Layer(
            fused.Queries(next(gains), next(gains), 1e-5, q_b, torch.cat(angles, -1)),
            self._draw(heads, LATENT_DIM, NOPE_DIM, scale=LATENT_DIM**-0.5),
            self._weights(heads, VALUE_DIM, LATENT_DIM),
            self._draw(rows, KEY_DIM),
            fused.Router(self._weights(EXPERTS, HIDDEN), bias.float(), TOP_K, scale=SCALE),
            self._weights(2 * INTERMEDIATE, HIDDEN),
            self._weights(1, HIDDEN, INTERMEDIATE),
        )

    def ours(self) -> Callable[[_Layer], _Results]:
        """A layer's six launches, in a server's order."""
        slots, lens = self._slots, self._prefix_lens
        plan = ops.plan_verify(slots, lens, self.shape.tokens, self.shape.heads)
        assert plan is not None
        scratch = fused.allocate_scratch(self._layers[0].gate_up)

        def run(layer: _Layer) -> _Results:
            store = self._new, layer.pool, self._new, Shard(1, 0)
            q = fused.project_and_store(self._down_projected, layer.queries, *store)
            latents = ops.verify_attention(
                fused.project(q[..., :NOPE_DIM], layer.w_kc)[None],
                layer.pool,
                slots,
                lens,
                sm_scale=_SM_SCALE,
                q_rope=q[None, ..., NOPE_DIM:],
                plan=plan,
                combine=False,
            )
            values = fused.combine_and_project(latents, None, plan, layer.w_vc)
            routed = fused.route(self._hidden, layer.router, layer.gate_up, scratch)
            return values, routed, fused.project(routed.activations[:, None], layer.down)

        return run

    def _in_float32(self, layer: _Layer) -> _Results:
        x = self._down_projected.float()
        q, new = fused_reference.queries_and_latents(x, layer.queries, self._new)
        absorbed = fused_reference.project(q[..., :NOPE_DIM], layer.w_kc)
        q, pool = torch.cat([absorbed, q[..., NOPE_DIM:]], -1), layer.pool.float()
        pool[PREFIX:] = new
        layout = self._slots, self._prefix_lens, None, _SM_SCALE, 1.0
        values = fused_reference.project(reference.attend(q[None], pool, *layout)[0][0], layer.w_vc)
        routed = fused_reference.route(self._hidden.float(), layer.router, layer.gate_up)
        return values, routed, fused_reference.project(routed.activations[:, None], layer.down)

    def error_of(self, run: Callable[[_Layer], _Results]) -> float:
        """The worst token's, relative to float32. One wrong expert counts as about a half."""
        layer = self._layers[0]
        layer.pool[PREFIX:] = torch.nan  # an earlier run has stored the right latents
        both = zip(_by_token(run(layer)), _by_token(self._in_float32(layer)), strict=True)
        errors = [(found - exact).norm(dim=1) / exact.norm(dim=1) for found, exact in both]
        return float(torch.cat(errors).max())

    def replay(self, run: Callable[[_Layer], _Results]) -> Replay:
        return Replay([functools.partial(run, layer) for layer in self._layers])


def _by_token(results: _Results) -> list[torch.Tensor]:
    values, (ids, weights, _), shared = results
    is_picked = ids[..., None] == torch.arange(EXPERTS, device=ids.device)
    by_expert = (is_picked * weights[..., None]).sum(1)
    return [part.flatten(1).float() for part in (values, by_expert, shared)]
