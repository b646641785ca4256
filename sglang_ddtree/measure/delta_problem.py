"""Random gated delta nets, and our kernels beside SGLang's on them."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sglang_ddtree.measure.trees import random_masks
from sglang_ddtree.ops import delta, delta_reference
from sglang_ddtree.ops.delta_reference import DeltaLayer, Paths
from sglang_ddtree.ops.timing import Replay

MOST_ERROR = 1e-2
_TAPS = 4
_LAYERS = 12  # with states of their own, so that none is in L2 when its turn comes


@dataclass(frozen=True)
class DeltaShape:
    nodes: int

    @property
    def label(self) -> str:
        return f"delta net, {self.nodes} nodes"


DELTA_GRID = [DeltaShape(nodes) for nodes in (4, 8, 17, 33)]


@dataclass(frozen=True)
class DeltaSizes:
    """Qwen3.6-35B-A3B's and Qwen3-Next's, by default."""

    key_heads: int = 16
    heads: int = 32
    value_dim: int = 128

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * delta.KEY_DIM + self.heads * self.value_dim


class DeltaNet:
    def __init__(
        self,
        sizes: DeltaSizes,
        tokens: int,
        where: torch.device | str,
        layers: int = 1,
        slots: int = 4,
        dtype: torch.dtype = torch.bfloat16,
        state_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.sizes, self._dtype = sizes, dtype
        self._generator = torch.Generator(where).manual_seed(0)
        self.weights = self._normal(sizes.channels, _TAPS).to(dtype)
        self.bias = self._normal(sizes.channels).to(dtype) / 4
        self.a_log, self.dt_bias = (
            self._normal(sizes.heads) - 2,
            self._normal(sizes.heads).to(dtype),
        )
        self.windows = self._normal(layers, slots, sizes.channels, _TAPS - 1).to(dtype)
        state = sizes.heads, sizes.value_dim, delta.KEY_DIM
        self.states = self._normal(layers, slots, *state).to(state_dtype) / 4
        self.steps = delta.allocate_steps(self.states, self.windows, tokens, dtype)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device)

    def layer(self, index: int) -> DeltaLayer:
        model = self.weights, self.bias, self.a_log, self.dt_bias
        return DeltaLayer(*model, self.windows[index], self.states[index])

    def draw(self, tokens: int) -> tuple[torch.Tensor, ...]:
        """Inputs and the gates a and b, as slices of one projection."""
        widths = [self.sizes.channels, self.sizes.heads, self.sizes.heads]
        return tuple(self._normal(tokens, sum(widths)).to(self._dtype).split(widths, dim=1))

    def verify(
        self,
        index: int,
        inputs: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        slots: torch.Tensor,
        mask: torch.Tensor | None,
    ) -> torch.Tensor:
        layer, steps = self.layer(index), self.steps.at(index)
        mixed = delta.convolve(layer, inputs, slots, mask, steps.inputs)
        return delta.recur(layer, mixed, (a, b), slots, mask, steps)


class DeltaProblem:
    """One request's tree, past the convolution, and the commit of its longest path."""

    def __init__(
        self, nodes: int, where: torch.device | str = "cuda", layers: int = _LAYERS
    ) -> None:
        self.nodes, self.net = nodes, DeltaNet(DeltaSizes(), nodes, where, layers, slots=1)
        self._inputs, a, b = (part.contiguous() for part in self.net.draw(nodes))
        self._gates, self._mask = (a, b), random_masks(1, nodes).to(where)
        self._slots = torch.zeros(1, dtype=torch.int32, device=where)
        self._path = self._mask[0, self._mask[0].sum(-1).argmax()].nonzero().T

    def verify(self, index: int) -> torch.Tensor:
        given = self._inputs, self._gates, self._slots, self._mask
        return delta.recur(self.net.layer(index), *given, self.net.steps.at(index))

    def error_of(self, out: torch.Tensor) -> float:
        states = self.net.states[:1].double()
        steps = delta.allocate_steps(states, self.net.windows[:1], self.nodes, states.dtype).at(0)
        layer = dataclasses.replace(self.net.layer(0), states=states[0])
        given = self._inputs.double(), self._gates, self._slots, self._mask
        exact = delta_reference.recur(layer, *given, steps)
        return float(((out.view_as(exact) - exact).norm(dim=-1) / exact.norm(dim=-1)).max())

    def replay(self, verify: Callable[[int], torch.Tensor]) -> Replay:
        return Replay([functools.partial(verify, index) for index in range(len(self.net.states))])

    def _measure(
        self, verify: Callable[[int], torch.Tensor], commit: Callable[[], object]
    ) -> dict[str, float]:
        """Microseconds a layer. Each side commits all layers in one call."""
        error = self.error_of(verify(0))
        committing = Replay([commit]).microseconds_each() / len(self.net.states)
        times = self.replay(verify).microseconds_each(), committing
        return {"error": error, "verify_us": times[0], "commit_us": times[1], "us": sum(times)}

    def ours(self) -> dict[str, float]:
        net, lengths = self.net, self._slots + self._path.shape[1]
        paths = Paths(self._slots, self._path.contiguous(), lengths, self.nodes, lengths)
        commit = functools.partial(delta.commit, net.states, net.windows, net.steps, paths)
        return self._measure(self.verify, commit)

    def sglangs(self) -> dict[str, float]:
        """It stores a state for each node, and commits by copying one."""
        net, snapshots, verify = self.net, *self.sglangs_kernel()
        return self._measure(verify, lambda: net.states.copy_(snapshots[:, :, -1]))

    def sglangs_kernel(self) -> tuple[torch.Tensor, Callable[[int], torch.Tensor]]:
        """Its [layers, 1, nodes, ...] snapshots, and what verifies a layer."""
        from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
            fused_sigmoid_gating_delta_rule_update as update,
        )

        net, (a, b), keys = self.net, self._gates, self.net.sizes.key_heads * delta.KEY_DIM
        parts = self._inputs.tensor_split([keys, 2 * keys], dim=1)
        q, k, v = (part.reshape(1, self.nodes, -1, delta.KEY_DIM).contiguous() for part in parts)
        snapshots = net.states.new_empty(len(net.states), 1, self.nodes, *net.states.shape[2:])
        order = torch.arange(1, self.nodes + 1, device=q.device)
        options = {
            "use_qk_l2norm_in_kernel": True,
            "cu_seqlens": self._slots.new_tensor([0, self.nodes]),
            "disable_state_update": True,
            "intermediate_state_indices": self._slots,
            "cache_steps": self.nodes,
            "retrieve_parent_token": (self._mask.tril(-1) * order).amax(-1).int() - 1,
        }

        def verify(index: int) -> torch.Tensor:
            given = net.a_log, a, net.dt_bias, 1.0, 20.0, q, k, v, b, net.states[index], self._slots
            return update(*given, intermediate_states_buffer=snapshots[index], **options)

        return snapshots, verify
