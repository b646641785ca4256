"""Gated delta nets in plain torch: the CPU path, and the oracle for the kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from sglang_ddtree.ops.reference import chain_mask


@dataclass(frozen=True)
class DeltaLayer:
    """With H heads of V values, G heads of K keys, and C = 2 G K + H V channels."""

    weights: torch.Tensor  # [C, taps], of the convolution
    bias: torch.Tensor | None
    a_log: torch.Tensor  # [H]
    dt_bias: torch.Tensor  # [H]
    windows: torch.Tensor  # [slots, C, taps - 1]: each request's latest inputs, oldest first
    states: torch.Tensor  # [slots, H, V, K]


class Steps(NamedTuple):
    """What each token would do to its request's state. A layer's, or by layer for all."""

    inputs: torch.Tensor  # [tokens, C], before the convolution
    keys: torch.Tensor  # [tokens, G, K] float32, of length one
    updates: torch.Tensor  # [tokens, H, V] float32
    decays: torch.Tensor  # [tokens, H] float32, as logarithms

    def at(self, index: int | slice | tuple[slice, torch.Tensor]) -> "Steps":
        return Steps(*(part[index] for part in self))


class Paths(NamedTuple):
    """What each of B requests has accepted of its tree."""

    slots: torch.Tensor  # [B]
    nodes: torch.Tensor  # [B, longest] int64, contiguous, of which the first `lengths` count
    lengths: torch.Tensor  # [B]
    width: int  # of the trees
    prefix_lens: torch.Tensor  # [B], the tokens that the states have seen
    # [B]. A path that reaches a multiple of `interval` tokens also leaves its state at that point
    # here, unless the slot is negative.
    checkpoint_slots: torch.Tensor | None = None
    interval: int = 1


def _lineages(slots: torch.Tensor, tokens: int, mask: torch.Tensor | None) -> Iterator[list[int]]:
    """For each token, the tokens that it follows and then the last that it sees."""
    nodes = tokens // len(slots)
    for request in range(len(slots)):
        for row in (chain_mask(nodes, "cpu") if mask is None else mask[request].tril()).tolist():
            yield [request * nodes + node for node, is_seen in enumerate(row) if is_seen]


def convolve(
    layer: DeltaLayer, inputs: torch.Tensor, slots: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    precise, taps = torch.promote_types(inputs.dtype, torch.float32), layer.weights.shape[1]
    texts = torch.cat([layer.windows[slots.long()].mT.flatten(0, 1).to(precise), inputs])
    first, nodes, sources = len(slots) * (taps - 1), len(inputs) // len(slots), []
    for token, lineage in enumerate(_lineages(slots, len(inputs), mask)):
        window = range(token // nodes * (taps - 1), (token // nodes + 1) * (taps - 1))
        sources.append([*window, *(first + own for own in [*lineage[:-1], token])][-taps:])
    sums = (texts[torch.tensor(sources)] * layer.weights.T).sum(1)
    return functional.silu(sums if layer.bias is None else sums + layer.bias).to(inputs.dtype)


def advance(state: torch.Tensor, step: Steps) -> torch.Tensor:
    """[..., H, V, K] after one token."""
    keys = step.keys.repeat_interleave(state.shape[-3] // step.keys.shape[-2], -2)
    return state * step.decays.exp()[..., None, None] + step.updates[..., None] * keys[..., None, :]


def recur(
    layer: DeltaLayer,
    inputs: torch.Tensor,
    gates: tuple[torch.Tensor, torch.Tensor],
    slots: torch.Tensor,
    mask: torch.Tensor | None,
    steps: Steps,
) -> torch.Tensor:
    """The plain recurrence, with a whole state for each node."""
    precise, (heads, dim, key_dim) = steps.updates.dtype, layer.states.shape[1:]
    queries, keys, values = inputs.to(precise).tensor_split(
        [steps.keys[0].numel(), 2 * steps.keys[0].numel()], dim=1
    )
    queries, keys = (part.unflatten(1, (-1, key_dim)) for part in (queries, keys))
    queries, keys = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (queries, keys))
    a, b = (gate.to(precise) for gate in gates)
    steps.keys.copy_(keys)
    steps.decays.copy_(-layer.a_log.to(precise).exp() * functional.softplus(a + layer.dt_bias))
    queries, keys = (x.repeat_interleave(heads // x.shape[1], 1) for x in (queries, keys))
    nodes, out = len(inputs) // len(slots), inputs.new_empty(len(inputs), heads, dim)
    states: list[torch.Tensor] = []
    for token, lineage in enumerate(_lineages(slots, len(inputs), mask)):
        before = states[lineage[-2]] if lineage[1:] else layer.states[slots[token // nodes]]
        recalled = (before.to(precise) @ keys[token, ..., None])[..., 0]
        missed = values[token].view(heads, dim) - steps.decays[token, :, None].exp() * recalled
        steps.updates[token] = b[token, :, None].sigmoid() * missed
        states.append(advance(before.to(precise), steps.at(token)))
        out[token] = (states[-1] @ queries[token, ..., None])[..., 0] * key_dim**-0.5
    return out


def replay(states: torch.Tensor, steps: Steps, source: int, target: int) -> None:
    """Takes slot `source` of all layers through [layers, tokens, ...] steps, into slot `target`."""
    state = states[:, source].to(steps.updates.dtype)
    for step in zip(*(part.unbind(1) for part in steps), strict=True):
        state = advance(state, Steps(*step))
    states[:, target] = state


def append(windows: torch.Tensor, inputs: torch.Tensor, source: int, target: int) -> None:
    """The same for windows, and [layers, tokens, C] inputs."""
    text = torch.cat([windows[:, source], inputs.mT.to(windows.dtype)], -1)
    windows[:, target] = text[..., -windows.shape[-1] :]


def _moves(paths: Paths) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Tokens, with their source and target slots. A checkpoint comes before its path."""
    for request, slot in enumerate(paths.slots.tolist()):
        tokens = request * paths.width + paths.nodes[request, : paths.lengths[request]]
        before = paths.interval - int(paths.prefix_lens[request]) % paths.interval
        kept = -1 if paths.checkpoint_slots is None else int(paths.checkpoint_slots[request])
        if kept >= 0 and before <= len(tokens):
            yield tokens[:before], slot, kept
        yield tokens, slot, slot


def commit(states: torch.Tensor, steps: Steps, paths: Paths) -> None:
    for tokens, source, target in _moves(paths):
        replay(states, steps.at((slice(None), tokens)), source, target)


def shift(windows: torch.Tensor, inputs: torch.Tensor, paths: Paths) -> None:
    for tokens, source, target in _moves(paths):
        append(windows, inputs[:, tokens], source, target)
