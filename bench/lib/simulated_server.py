"""The governor, the copier and the trees' sizes as a server runs them, around no model.

Replayed text stands for the target, a die for the drafter, and a fit to the stand-in for the clock.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from bench.lib.replayed_text import Pair
from sglang_ddtree import ops
from sglang_ddtree.ops import sizing
from sglang_ddtree.ops.copying import Copier
from sglang_ddtree.settings.ladder import AUTO, OFF, Ladder
from sglang_ddtree.speculation.governor.costs import Load
from sglang_ddtree.speculation.governor.policy import Policy
from sglang_ddtree.speculation.governor.samples import Sample, sample_of

LADDER = Ladder.up_to(33, can_narrow=True, max_batch=128)
# The chance that a drafter's first guess at a position holds. As a chain of 8 these give the 4.7
# and 2.7 tokens a step that owners of Kimi K2.7-Code report at best and with an empty context.
FIRST_GUESS = {"Edits": 0.845, "Prose": 0.645}
_POSITIONS, _RUNNERS_UP = 7, np.array([0.45, 0.2, 0.1])  # their shares of what the first leaves
_WRONG = 2**20  # and up: tokens that no text has

# Marlin's microseconds a layer at Kimi's shape on an H100, by the tokens that wake experts. The
# rest is fitted to the 61-layer stand-in at 256 tokens: 5.4, 10.4, 14.4 and 20.9 ms by width.
_MARLIN = {1: 24, 2: 38, 4: 56, 8: 91, 16: 150, 33: 242, 64: 352, 128: 443}
_LAYERS, _STEP, _DRAFTING, _ROW, _NOISE = 60, 3.9e-3, 0.58e-3, 58e-6, 0.03


def step_seconds(width: int, rows: int, live_tokens: int) -> float:
    experts = _LAYERS * 1e-6 * float(np.interp(live_tokens, [*_MARLIN], [*_MARLIN.values()]))
    return _STEP + _DRAFTING * (width != OFF) + _ROW * rows + experts


@dataclass(frozen=True)
class Mode:
    copies: bool = True
    sizes: bool = True
    forced: int = AUTO
    is_ragged: bool = False  # as if idle nodes cost nothing at all, which no server does


@dataclass
class _User:
    texts: Iterator[tuple[str, Pair]]
    first_guess: float = 0.0
    end: int = 0  # the root's place
    last: int = 0


class SimulatedServer:
    """Each user takes its texts in turn, over and over, with no prefill between them."""

    def __init__(self, mode: Mode, texts: list[list[tuple[str, Pair]]], seed: int = 0) -> None:
        self._mode, self._rng = mode, np.random.default_rng(seed)
        self._users = [_User(itertools.cycle(own)) for own in texts]
        longest = max(len(old + new) for own in texts for _, (old, new) in own)
        self._copier = Copier(len(texts), longest + LADDER.widths[-1] + 1, "cpu")
        self._rows, self._late = torch.arange(len(texts)), deque[Sample]()
        self.policy = Policy(LADDER)
        self.policy.forced = mode.forced
        self.seconds, self.tokens = 0.0, 0

    def step(self) -> None:
        ends = torch.tensor([self._root_of(row, user) for row, user in enumerate(self._users)])
        load = Load(len(ends), 256 * len(ends))
        width, _ = self.policy.choose(self.seconds, load)
        is_sized = self._mode.sizes and self._mode.forced == AUTO
        evidence: tuple[torch.Tensor, ...] = ()
        lengths, live = [1] * len(ends), len(ends)
        if width != OFF:
            sized, accepted = self._verify(ends, width, is_sized)
            evidence, lengths = (accepted.path, sized.log_probs), accepted.lengths.tolist()
            live = len(ends) * width if sized.sizes is None else int(sized.sizes.sum())
        for user, length in zip(self._users, lengths, strict=True):
            self.tokens += min(length, user.last - user.end)
            user.end += length
        rows = live if self._mode.is_ragged else width * len(ends)
        seconds = step_seconds(width, rows, live) * self._rng.lognormal(0, _NOISE)
        self.seconds += seconds
        self._late.append(sample_of(LADDER.widths, width, load, seconds, evidence, is_sized))
        if len(self._late) > 1:  # as under the overlap scheduler
            self.policy.observe(self.seconds, self._late.popleft())

    def _root_of(self, row: int, user: _User) -> int:
        if user.end >= user.last:
            kind, (prompt, answer) = next(user.texts)
            user.first_guess, user.end = FIRST_GUESS[kind], len(prompt)
            user.last = len(prompt + answer) - 1
            self._copier.texts[row] = -1
            self._copier.texts[row, : user.last + 1] = torch.tensor(prompt + answer)
        return user.end

    def _verify(
        self, ends: torch.Tensor, width: int, is_sized: bool
    ) -> tuple[sizing.Sized, ops.Accepted]:
        drafted, texts = self._draft(ends), self._copier.texts
        if self._mode.copies:
            grafted = self._copier.graft(self._rows, ends, drafted, LADDER.widths[-1])
            drafted = grafted.tree
        node_cost = torch.tensor([self.policy.node_cost.for_next_step()]) if is_sized else None
        sized = sizing.cut(drafted, width, width - 1, node_cost)
        picks = texts.gather(1, ends[:, None] + 1 + sized.tree.depths)
        accepted = ops.accept_tree(sized.tree, picks)
        if self._mode.copies:
            self._copier.learn(grafted, accepted)
        return sized, accepted

    def _draft(self, ends: torch.Tensor) -> ops.Tree:
        """Its probabilities are true, and its errors have nothing to do with the copier's."""
        means = np.array([[user.first_guess] for user in self._users]).repeat(_POSITIONS, 1)
        first = self._rng.beta(2 * means, 2 * (1 - means))[..., None]
        chances = np.concatenate([first, (1 - first) * _RUNNERS_UP], -1)
        right = (chances.cumsum(-1) < self._rng.random(first.shape)).sum(-1, keepdims=True)
        rest = ((1 - chances.sum(-1, keepdims=True)) / 64).clip(0).repeat(64, -1)
        tree = ops.build_tree(
            torch.tensor(np.concatenate([chances, rest], -1)).log(), ends * 0, LADDER.widths[-1] - 1
        )
        true = self._copier.texts.gather(1, ends[:, None] + tree.depths)
        ranks = torch.tensor(right[..., 0]).gather(1, (tree.depths - 1).clamp(min=0))
        is_right = (tree.depths == 0) | ((tree.tokens == ranks) & (ranks <= len(_RUNNERS_UP)))
        tree.tokens.copy_(torch.where(is_right, true, _WRONG + tree.tokens))
        return tree
