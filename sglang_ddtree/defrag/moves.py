"""Cuts a plan into slices, each a whole permutation, so that serving may go on between them."""

import numpy as np

from sglang_ddtree.defrag.layout import Plan


class Moves:
    """Whatever lies on a target goes to a page that the same slice has left. Contents are named by
    the page that they had when the plan was made."""

    def __init__(self, plan: Plan, pool_pages: int) -> None:
        self._plan, self._done = plan, 0
        self._place_of = np.arange(pool_pages + 1, dtype=np.int32)
        self._content_of = np.arange(pool_pages + 1, dtype=np.int32)
        self._marks = np.zeros(pool_pages + 1, dtype=bool)

    def __len__(self) -> int:
        return len(self._plan.sources) - self._done

    def take(self, most_pages: int) -> np.ndarray:
        """[2, moves]: source and target pages, to be moved at once."""
        part = slice(self._done, self._done + min(most_pages // 2, len(self)))
        self._done = part.stop
        sources, targets = self._place_of[self._plan.sources[part]], self._plan.targets[part]
        displaced, vacated = self._without(targets, sources), self._without(sources, targets)
        moves = np.concatenate([sources, displaced, targets, vacated], dtype=np.int32).reshape(
            2, -1
        )
        sources, targets = moves = moves.compress(moves[0] != moves[1], axis=1)
        contents = self._content_of[sources]
        self._content_of[targets], self._place_of[contents] = contents, targets
        return moves

    def _without(self, pages: np.ndarray, others: np.ndarray) -> np.ndarray:
        self._marks[others] = True
        kept = pages[~self._marks[pages]]
        self._marks[others] = False
        return kept
