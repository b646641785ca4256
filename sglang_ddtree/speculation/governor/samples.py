"""What the policy learns from a finished step."""

from dataclasses import dataclass

import numpy as np

from sglang_ddtree.speculation.governor.costs import Load
from sglang_ddtree.speculation.steps import Evidence


@dataclass(frozen=True)
class Sample:
    """A finished step. The arrays are those of `Acceptance.learn`; off has none."""

    width: int
    load: Load
    seconds: float
    accepted: np.ndarray | None = None
    promised: np.ndarray | None = None
    sizes: np.ndarray | None = None  # of each request's tree, if they were cut to what pays


def sample_of(
    widths: tuple[int, ...],
    width: int,
    load: Load,
    seconds: float,
    evidence: Evidence,
    is_sized: bool,
) -> Sample:
    """`evidence` is on the host."""
    match [tensor.numpy() for tensor in evidence]:
        case [lengths]:
            drafts, requests = np.array([lengths.sum() - len(lengths)]), np.array([len(lengths)])
            return Sample(width, load, seconds, drafts, requests)
        case [path, log_probs]:
            starts = widths[:-1]
            accepted = np.add.reduceat(np.bincount(path[path > 0], minlength=widths[-1]), starts)
            promised = np.add.reduceat(np.nan_to_num(np.exp(log_probs).sum(0)), starts)
            sizes = np.isfinite(log_probs).sum(1) if is_sized else None
            return Sample(width, load, seconds, accepted[: widths.index(width)], promised, sizes)
    return Sample(width, load, seconds)
