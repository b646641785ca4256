"""How many tokens a step would give a request at each width.

A narrower tree is the start of a wider one, so a step shows what every narrower width would have
accepted. For wider ones, the drafter's path probabilities stand in, scaled by how they last held.
"""

import copy

import numpy as np

_HALF_LIFE_SECONDS = 2.0
_HALF_LIFE_REQUESTS = 128
_LONG_MEMORY = 6  # times those
_TINY = 1e-6


class _Counts:
    """Counts by band: the nodes that a width has and the next narrower one lacks."""

    def __init__(self, bands: int) -> None:
        # Decayed sums over requests: of those whose band was verified, and of all that drafted.
        self._verified, self._accepted, self._promised = np.zeros((3, bands))
        self._drafted, self._latest_promise = 0.0, np.zeros(bands)
        self._as_of = 0.0

    def learn(
        self, now: float, requests: int, accepted: np.ndarray, promised: np.ndarray, memory: int
    ) -> None:
        half_lives = (now - self._as_of) / _HALF_LIFE_SECONDS
        kept = 0.5 ** (max(half_lives, min(requests / _HALF_LIFE_REQUESTS, 0.25)) / memory)
        self._as_of = now
        self._drafted = kept * self._drafted + requests
        self._latest_promise = kept * self._latest_promise + promised
        # The other bands fade too, so that the next look at them counts, but they keep their ratio.
        fading = np.maximum(kept, np.minimum(1, 1 / self._verified.clip(_TINY)))
        for sums in (self._verified, self._accepted, self._promised):
            sums *= fading
        seen = slice(len(accepted))
        self._verified[seen] += requests
        self._accepted[seen] += accepted
        self._promised[seen] += promised[seen]

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        verified = self._verified.clip(_TINY)
        promise = self._latest_promise / max(self._drafted, _TINY)
        held = (self._accepted / verified + _TINY) / (self._promised / verified + _TINY)
        gains = held * (promise + _TINY)
        variances = 2 * gains / verified.clip(1)  # twice a Poisson count's, as runs go
        return np.cumsum([1, *gains]), np.cumsum([0, *variances])


class Acceptance:
    """A long memory tells close widths apart. A short one replaces it when the traffic changes."""

    def __init__(self, bands: int) -> None:
        self._short, self._long = _Counts(bands), _Counts(bands)
        self._estimate: tuple[np.ndarray, np.ndarray] | None = None  # stands through a pause

    def learn(self, now: float, requests: int, accepted: np.ndarray, promised: np.ndarray) -> None:
        """Sums over a step's requests. `accepted` has only the bands that were verified."""
        self._short.learn(now, requests, accepted, promised, memory=1)
        self._long.learn(now, requests, accepted, promised, memory=_LONG_MEMORY)
        self._estimate = None

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        """Tokens at each rung, and their variance, which adds up from rung to rung."""
        if self._estimate is None:
            lately, variances = self._short.estimate()
            if ((lately - self._long.estimate()[0]) ** 2 > 2 * variances).any():
                self._long = copy.deepcopy(self._short)
            self._estimate = self._long.estimate()
        return self._estimate
