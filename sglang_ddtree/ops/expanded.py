"""Attention of a ragged batch over expanded keys and values, and the merge of partial results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from sglang_ddtree.ops import device, expanded_reference
from sglang_ddtree.ops.checks import LATENT_DIM, ROPE_DIM

NOPE_DIM = VALUE_DIM = 128
BLOCK_TOKENS = 256
_TILE_KEYS = 32
_LEAST_KEYS = 256  # of a split
_BLOCK_COST_KEYS = 128  # loading a block's queries and storing its outputs take as long as these
MAX_WAVES = 4  # of blocks that splitting may make, which bounds the partial results


class Result(NamedTuple):
    """Normalised outputs [..., tokens, heads, dim], and their natural log-sum-exps in float32."""

    out: torch.Tensor
    lse: torch.Tensor

    @classmethod
    def empty(cls, like: torch.Tensor, *shape: int) -> "Result":
        return cls(like.new_empty(shape), like.new_empty(shape[:-1], dtype=torch.float32))


class Span(NamedTuple):
    """A request's queries, and the keys that they attend."""

    first_token: int
    tokens: int
    begin: int
    end: int


class Run(NamedTuple):
    """Token `first_token + i` has row `first_row + i` of `parts` consecutive partial results."""

    first_token: int
    tokens: int
    first_part: int
    parts: int
    first_row: int = 0


@dataclass(frozen=True)
class Runs:
    table: torch.Tensor
    longest: int

    @classmethod
    def of(cls, runs: Sequence[Run], where: torch.device) -> "Runs":
        return cls(_upload(runs, where), max(run.tokens for run in runs))


@dataclass(frozen=True)
class Plan:
    """One launch, which serves every layer. The rows of `work` are the kernel's `Work` items."""

    work: torch.Tensor
    parts: int
    runs: Runs | None


def fits(nope_dim: int, value_dim: int) -> bool:
    """Whether the kernels are built for heads of these sizes."""
    return (nope_dim, value_dim) == (NOPE_DIM, VALUE_DIM)


def _upload(rows: Sequence[Sequence[int]], where: torch.device) -> torch.Tensor:
    return device.upload(np.array(rows, dtype=np.int32), where)


def _split_length(lengths: np.ndarray, heads: int, sm_count: int) -> int:
    """The most keys a block, such that the last wave of blocks ends soonest."""
    splits = np.arange(1, max(MAX_WAVES * sm_count // heads, 1) + 1)
    options = np.maximum(-(-lengths.max() // splits), _LEAST_KEYS)
    blocks = heads * (-(-lengths // options[:, None])).sum(axis=1)
    waves = -(-blocks // sm_count)
    times = np.where(
        waves <= max(MAX_WAVES, waves[0]), waves * (options + _BLOCK_COST_KEYS), np.inf
    )
    return int(options[times.argmin()])


def plan(spans: Sequence[Span], heads: int, where: torch.device, *, is_causal: bool) -> Plan:
    """Cuts the spans into blocks that fill the card. Neither queries nor keys may be empty.

    In a causal plan a span's keys are its queries' own, and `attend` overwrites the result. Any
    other adds its keys to a result that is there.
    """
    tiles = [
        (first + done, count, begin, *((seen + count - 1, seen) if is_causal else (end, end)))
        for first, tokens, begin, end in spans
        for done in range(0, tokens, BLOCK_TOKENS)
        for count, seen in [(min(tokens - done, BLOCK_TOKENS), begin + done + 1)]
    ]
    lengths = np.array([end - begin for _, _, begin, end, _ in tiles])
    most = _split_length(lengths, heads, device.sm_count(where))
    work, runs, parts = [], [], 0
    for first, tokens, begin, end, visible in tiles:
        splits = -(-(end - begin) // most)
        length = -(-(end - begin) // (splits * _TILE_KEYS)) * _TILE_KEYS
        starts = range(begin, end, length)
        own = [-1] * is_causal + list(range(parts, parts + len(starts) - is_causal))
        for start, part in zip(starts, own, strict=True):
            work.append((first, tokens, start, min(start + length, end), visible, part))
        if partial := len(starts) - is_causal:
            runs.append(Run(first, tokens, parts, partial))
            parts += partial
    work.sort(key=lambda item: (item[2] - item[3], item[2]))  # the longest first, then by keys
    return Plan(_upload(work, where), parts, Runs.of(runs, where) if runs else None)


def attend(
    launch: Plan,
    q: torch.Tensor,
    k_nope: torch.Tensor,
    k_rope: torch.Tensor,
    v: torch.Tensor,
    sm_scale: float,
    result: Result,
) -> None:
    """All are [tokens or keys, heads, dim], with rows that are contiguous and aligned to 16 bytes.

    The heads may share one `k_rope`, as a view with a stride of 0.
    """
    rows = launch.runs.longest if launch.runs else 0
    partials = Result.empty(q, launch.parts, rows, *result.out.shape[1:])
    arguments = launch.work, q, k_nope, k_rope, v, *result, *partials, sm_scale
    if device.has_kernels(q):
        device.launch(q.device, device.PREFILL, "attend", *arguments)
    else:
        expanded_reference.attend(*arguments)
    if launch.runs:
        merge(launch.runs, partials, result)


def merge(runs: Runs, partials: Result, result: Result) -> None:
    """Adds [parts, rows, heads, ...] results over further keys to `result`, in place."""
    if device.has_kernels(result.out):
        where = result.out.device
        device.launch(where, device.PREFILL, "merge", runs.table, runs.longest, *result, *partials)
    else:
        expanded_reference.merge(runs.table, *result, *partials)


def read_pool(
    pool: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The latents and the rotary parts at these slots of an [S, 576] pool, each contiguous."""
    if not device.has_kernels(pool):
        return expanded_reference.read_pool(pool, slots, dtype)
    latents = pool.new_empty(len(slots), LATENT_DIM, dtype=dtype)
    rope = pool.new_empty(len(slots), ROPE_DIM, dtype=dtype)
    device.launch(pool.device, device.PREFILL, "read_pool", pool, slots, latents, rope)
    return latents, rope
