"""Cuts a plan into slices, each a whole permutation, so that serving may go on between them."""

from dataclasses import dataclass

import numpy as np

from sglang_ddtree.defrag.layout import Plan


@dataclass(frozen=True)
class Slice:
    rounds: list[np.ndarray]  # each [2, moves]: source and target pages, to be moved at once
    net: np.ndarray  # [2, moves]: what the rounds come to, with repeats


class Moves:
    """Whatever lies on a target goes to a page that the same round has left. Contents are named by
    the page that they had when the plan was made."""

    def __init__(self, plan: Plan, pool_pages: int) -> None:
        self._plan, self._done = plan, 0
        self._place_of = np.arange(pool_pages + 1, dtype=np.int32)
        self._place_before_slice, self._content_of = self._place_of.copy(), self._place_of.copy()
        self._marks = np.zeros(pool_pages + 1, dtype=bool)

    def __len__(self) -> int:
        return len(self._plan.sources) - self._done

    def take(self, rounds: int, pages_a_round: int) -> Slice:
        taken = [self._round(pages_a_round // 2) for _ in range(rounds)]
        touched = np.concatenate([targets for _, targets in taken])
        contents = self._content_of[touched]
        net = np.stack([self._place_before_slice[contents], touched])
        self._place_before_slice[contents] = touched
        return Slice([moves for moves in taken if moves.size], net)

    def _round(self, count: int) -> np.ndarray:
        part = slice(self._done, self._done + min(count, len(self)))
        self._done = part.stop
        sources, targets = self._place_of[self._plan.sources[part]], self._plan.targets[part]
        displaced, vacated = self._without(targets, sources), self._without(sources, targets)
        moves = np.concatenate([sources, displaced, targets, vacated]).reshape(2, -1)
        sources, targets = moves = moves[:, moves[0] != moves[1]]
        contents = self._content_of[sources]
        self._content_of[targets], self._place_of[contents] = contents, targets
        return moves

    def _without(self, pages: np.ndarray, others: np.ndarray) -> np.ndarray:
        self._marks[others] = True
        kept = pages[~self._marks[pages]]
        self._marks[others] = False
        return kept
