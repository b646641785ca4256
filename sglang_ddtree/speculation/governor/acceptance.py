"""How many tokens a step would give a request at each width.

A narrower tree is the start of a wider one, so a step shows what every narrower width would have
accepted. For wider ones, the drafter's path probabilities stand in, scaled by their past accuracy.
"""

import copy

import numpy as np

_HALF_LIFE_SECONDS = 2.0
_HALF_LIFE_REQUESTS = 128
_MOST_COUNTED = 4  # of a step's requests: they move in waves, so a memory must span many steps
_LONG_MEMORY = 6  # times those
_GAP_SECONDS = 1.0  # without drafts, after which the short memory starts afresh
_ANSWERS_DIFFER_BY = 0.5  # of what drafts add, in traffic that stays the same
_TINY = 1e-6


class _Counts:
    """Counts by band: the nodes that a width has and the next narrower one lacks."""

    def __init__(self, bands: int) -> None:
        # Decayed sums over requests: of those whose band was verified, and of all that drafted.
        self._verified, self._accepted, self._predicted = np.zeros((3, bands))
        self._drafted, self._latest_prediction = 0.0, np.zeros(bands)

    def learn(
        self, kept: float, requests: int, accepted: np.ndarray, predicted: np.ndarray
    ) -> None:
        self._drafted = kept * self._drafted + requests
        self._latest_prediction = kept * self._latest_prediction + predicted
        # The other bands fade too, so that the next look at them counts, but they keep their ratio.
        fading = np.maximum(kept, np.minimum(1, 1 / self._verified.clip(_TINY)))
        for sums in (self._verified, self._accepted, self._predicted):
            sums *= fading
        seen = slice(len(accepted))
        self._verified[seen] += requests
        self._accepted[seen] += accepted
        self._predicted[seen] += predicted[seen]

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        verified = self._verified.clip(_TINY)
        prediction = self._latest_prediction / max(self._drafted, _TINY)
        ratio = (self._accepted / verified + _TINY) / (self._predicted / verified + _TINY)
        gains = ratio * (prediction + _TINY)
        variances = 2 * gains / verified.clip(1)  # twice a Poisson count's, as runs go
        return np.cumsum([1, *gains]), np.cumsum([0, *variances])


class Acceptance:
    """A long memory tells close widths apart. A short one replaces it when the traffic changes."""

    def __init__(self, bands: int) -> None:
        self._short, self._long = _Counts(bands), _Counts(bands)
        self._estimate: tuple[np.ndarray, np.ndarray] | None = None  # stands through a pause
        self._as_of, self._counted = 0.0, 1  # of the latest step

    def learn(self, now: float, requests: int, accepted: np.ndarray, predicted: np.ndarray) -> None:
        """Sums over a step's requests. `accepted` has only the bands that were verified."""
        gap, counted = now - self._as_of, min(requests, _MOST_COUNTED)
        kept = 0.5 ** max(gap / _HALF_LIFE_SECONDS, counted / _HALF_LIFE_REQUESTS)
        self._short.learn(kept if gap < _GAP_SECONDS else 0, requests, accepted, predicted)
        self._long.learn(kept ** (1 / _LONG_MEMORY), requests, accepted, predicted)
        self._as_of, self._counted, self._estimate = now, counted, None

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        """Tokens at each rung, and their variance, which adds up from rung to rung."""
        if self._estimate is None:
            (lately, variances), usual = self._short.estimate(), self._long.estimate()[0]
            # One poor answer must not switch it off: only probes would then see the next ones.
            spread = (_ANSWERS_DIFFER_BY * (usual - 1)) ** 2 / self._counted
            if ((lately - usual) ** 2 > 2 * variances + spread).any():
                self._long = copy.deepcopy(self._short)
            self._estimate = self._long.estimate()
        return self._estimate
