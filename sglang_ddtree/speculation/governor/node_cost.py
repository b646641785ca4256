"""What one more node that wakes experts costs a step, measured from how step times follow them.

Two steps in a row, of one width and with as many requests, differ in little but their live nodes.
So the slope is fitted to the differences between such neighbours.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

_HALF_LIFE_PAIRS = 256
_LEAST_PAIRS = 8
_HALF_LIFE_STEPS = 128
_STALL = 4  # a step this many times as long as its neighbour says nothing about nodes
_STEADY_STEPS = 16  # with no change in the live nodes, after which one step tries another cost
_FIRST_TRY, _DEAREST = 0.1, 1.0


@dataclass
class _Fit:
    """Least squares through the origin, on sums that fade."""

    pairs: float = 0.0
    xx: float = 0.0
    xy: float = 0.0
    yy: float = 0.0

    def add(self, x: float, y: float) -> None:
        kept = 0.5 ** (1 / _HALF_LIFE_PAIRS)
        self.pairs, self.xx = kept * self.pairs + 1, kept * self.xx + x * x
        self.xy, self.yy = kept * self.xy + x * y, kept * self.yy + y * y

    def slope(self) -> float:
        """The least that is plausible, so that noise alone cuts no tree."""
        if self.pairs < _LEAST_PAIRS:
            return 0.0
        slope = self.xy / self.xx
        variance = max(self.yy - slope * self.xy, 0) / (self.pairs - 1) / self.xx
        return max(slope - 2 * math.sqrt(variance), 0.0)


class NodeCost:
    """A size counts a request's nodes that pay, with the root, even those past the width."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        self._widths = np.array(widths)
        self._fits: dict[int, _Fit] = defaultdict(_Fit)  # by half octaves of requests
        self._last = (0, 0), 0, 0.0  # its width and requests, live nodes, and seconds
        self._usual, self._steps = np.zeros(len(widths)), 0  # a request's live nodes, by width
        self._steady, self._is_mostly_live = 0, True
        self.share = 0.0  # a node's time, over a request's with a lone root

    def observe(self, width: int, sizes: np.ndarray, seconds: float) -> float:
        """Returns the time that the step would have taken with this width's usual live nodes.

        Widths are compared by a few steps each, which would else show little but the text's luck.
        """
        requests, rung = len(sizes), self._widths.searchsorted(width)
        by_width = np.minimum(sizes[:, None], self._widths).sum(0) - requests
        live, fit = int(by_width[rung]), self._fits[round(2 * math.log2(requests))]
        (kind, last_live, last_seconds), self._last = self._last, ((width, requests), live, seconds)
        self._steady += 1
        is_stall = not last_seconds / _STALL < seconds < last_seconds * _STALL
        if kind == (width, requests) and live != last_live and not is_stall:
            fit.add(live - last_live, seconds - last_seconds)
            self._steady = 0
        self._is_mostly_live = 2 * live > requests * (width - 1)

        self._steps += 1
        weight = max(1 / self._steps, math.log(2) / _HALF_LIFE_STEPS)
        self._usual += weight * (by_width / requests - self._usual)
        slope = fit.slope()
        roots = max(seconds - slope * live, seconds / _STALL)
        self.share += max(weight, 0.1) * (min(slope * requests / roots, _DEAREST) - self.share)
        return roots + slope * requests * float(self._usual[rung])

    def for_next_step(self) -> float:
        """`share`, but now and then another, for as long as the sizes would show no slope."""
        if self._steady < _STEADY_STEPS:
            return self.share
        self._steady = 0
        return max(2 * self.share, _FIRST_TRY) if self._is_mostly_live else self.share / 2
