"""How the widths' step times compare, at each load.

Step times drift with the context, the clocks and the neighbours, so only ratios are kept, each
from two runs of steps that followed one another at one load.
"""

import functools
import math
import statistics
from collections import deque
from dataclasses import dataclass, field

import numpy as np

# All errors are of log(seconds), so they read as shares of a step's time.
_UNKNOWN = 0.7
_ERROR_AN_OCTAVE = 0.2  # of what was measured at another load
_DRIFT_IN_A_SECOND = 0.005  # grows with the square root of time
_LEAST_ERROR = 0.01
_OUTLIER = 0.25
_SAME_LOAD_OCTAVES = 0.2
_NEGLIGIBLE_CONTEXT = 16_384
LEAST_RUN_SECONDS = 0.06
_ENOUGH_STEPS = 32

Point = tuple[float, float]


@dataclass(frozen=True)
class Load:
    requests: int
    context: int  # of all requests together

    @functools.cached_property
    def octaves(self) -> Point:
        return math.log2(self.requests), math.log2(self.context + _NEGLIGIBLE_CONTEXT)

    @property
    def cell(self) -> Point:
        x, y = self.octaves
        return round(2 * x) / 2, round(2 * y) / 2

    def is_like(self, other: "Load") -> bool:
        return math.dist(self.octaves, other.octaves) <= _SAME_LOAD_OCTAVES


@dataclass
class Run:
    """The latest steps of one width at one load."""

    width: int
    load: Load
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=48))

    @property
    def is_long_enough(self) -> bool:
        """Short steps are noisy and cheap to repeat; long ones are neither. Stalls, as when a
        kernel compiles, do not agree with one another, and do not count."""
        if len(self.seconds) < 2:
            return False
        if len(self.seconds) >= _ENOUGH_STEPS:
            return True
        middle = statistics.median_low(self.seconds)
        steps = sum(abs(math.log(seconds / middle)) <= _OUTLIER for seconds in self.seconds)
        is_long = steps * middle >= LEAST_RUN_SECONDS * (1 if steps > 2 else 2)
        return is_long and 2 * steps > len(self.seconds)

    def log_time(self) -> tuple[float, float]:
        """Its mean and that mean's variance. One stall barely moves it."""
        logs = np.log(self.seconds)
        middle = statistics.median_low(logs)
        logs = logs.clip(middle - _OUTLIER, middle + _OUTLIER)
        return logs.mean(), logs.var(ddof=1) / len(logs) + _LEAST_ERROR**2


@dataclass
class Belief:
    """A Kalman filter over each rung's log step time, up to a constant."""

    mean: np.ndarray
    covariance: np.ndarray
    probes: np.ndarray  # how often each rung was probed at this load
    as_of: float

    def variances_from(self, rung: int) -> np.ndarray:
        """Of each rung's difference from this one."""
        own = self.covariance.diagonal()
        return (own + own[rung] - 2 * self.covariance[rung]).clip(0)

    def widen(self, variance: float) -> None:
        """Of each rung's ratio to the one below, so that a rung moves with its neighbours."""
        rungs = np.arange(len(self.mean))
        self.covariance += min(variance, _UNKNOWN**2) * np.minimum.outer(rungs, rungs)

    def least_from(self, rung: int) -> np.ndarray:
        """How low each rung could plausibly lie, against this one. Wider is never cheaper."""
        low = self.mean - self.mean[rung] - 2 * np.sqrt(self.variances_from(rung))
        return np.maximum.accumulate(low)

    def learn(self, first: int, second: int, log_ratio: float, variance: float) -> None:
        surprise = log_ratio - (self.mean[second] - self.mean[first])
        if surprise**2 > 9 * (self.variances_from(first)[second] + variance):
            # Something has changed, or an earlier run was disturbed.
            self.covariance[second, second] += surprise**2
        along = self.covariance[second] - self.covariance[first]
        gain = along / (along[second] - along[first] + variance)
        self.mean += gain * surprise
        self.covariance -= np.outer(gain, along)


class StepCosts:
    """A belief for each half octave of requests and of context that has been measured."""

    def __init__(self, rungs: int) -> None:
        self._rungs = rungs
        self._beliefs: dict[Point, Belief] = {}

    def at(self, load: Load, now: float, keep: bool = False) -> Belief:
        """A new load starts from the nearest known one. Only a kept belief can learn."""
        belief = self._beliefs.get(load.cell) or self._guess(load.cell, now)
        belief.widen(_DRIFT_IN_A_SECOND**2 * (now - belief.as_of))
        belief.as_of = now
        if keep:
            self._beliefs[load.cell] = belief
        return belief

    def peek(self, load: Load) -> Belief:
        """What `at` would start from, without ageing it."""
        return self._beliefs.get(load.cell) or self._guess(load.cell, 0.0)

    def _guess(self, cell: Point, now: float) -> Belief:
        never = np.zeros(self._rungs)
        beliefs = self._beliefs or {
            (math.inf, math.inf): Belief(never, np.outer(never, never), never, now)
        }
        nearest = min(beliefs, key=lambda known: math.dist(known, cell))
        known = beliefs[nearest]
        belief = Belief(known.mean.copy(), known.covariance.copy(), never, known.as_of)
        belief.widen((_ERROR_AN_OCTAVE * math.dist(nearest, cell)) ** 2)
        return belief
