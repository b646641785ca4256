"""What the policy learns from a finished step."""

from dataclasses import dataclass

import numpy as np

from sglang_ddtree.speculation.governor.costs import Load
from sglang_ddtree.speculation.steps import Evidence

_TINY = 1e-6


@dataclass(frozen=True)
class Sample:
    """A finished step. The arrays are those of `Acceptance.learn`; off has none."""

    width: int
    load: Load
    seconds: float
    accepted: np.ndarray | None = None
    predicted: np.ndarray | None = None
    accepted_drafts: int = 0  # the exact count, which `accepted` reweights for the policy


def _lasting_gains(by_request: np.ndarray) -> np.ndarray:
    """What each band adds to the geometric mean of the requests' tokens, times their number.

    Every text must be written to its end, so a gain counts by the share of its request's steps that
    it saves. A plain sum would favour those that are copying, which would only end sooner.
    """
    tokens = np.exp(np.log1p(by_request.cumsum(1)).mean(0))
    return len(by_request) * np.diff(tokens, prepend=1)


def sample_of(
    widths: tuple[int, ...], width: int, load: Load, seconds: float, evidence: Evidence
) -> Sample:
    """`evidence` is on the host."""
    match [tensor.numpy() for tensor in evidence]:
        case [lengths]:
            drafts = int(lengths.sum()) - len(lengths)
            one_band = np.array([drafts]), np.array([len(lengths)])
            return Sample(width, load, seconds, *one_band, drafts)
        case [path, log_probs]:
            starts = widths[:-1]
            nodes = path[path > 0]
            accepted = np.add.reduceat(np.bincount(nodes, minlength=widths[-1]), starts)
            by_request = np.add.reduceat(
                np.nan_to_num(np.exp(log_probs[:, 1:])), np.subtract(starts, 1), 1
            )
            predicted = _lasting_gains(by_request)
            accepted = accepted * (predicted + _TINY) / (by_request.sum(0) + _TINY)
            verified = accepted[: widths.index(width)]
            return Sample(width, load, seconds, verified, predicted, len(nodes))
    return Sample(width, load, seconds)
