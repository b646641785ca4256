"""What stands in for a part of SGLang's model, at the batch sizes where it is right and faster."""

import dataclasses
import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from sglang_ddtree.collectives import all_gather

logger = logging.getLogger(__name__)

LEAST_GAIN = 1.01


@dataclass(frozen=True)
class Row:
    """One batch size, on the loaded weights."""

    tokens: int
    error: float
    is_right: bool
    us: float  # a layer
    sglang_us: float


class Replacement(ABC):
    """A subclass hooks SGLang's call, and runs its kernels if the batch's size is in `sizes`."""

    name: str  # a plural, for the log

    def __init__(self) -> None:
        self.sizes: set[int] = set()
        self.rows: list[Row] = []
        self.why_not: str | None = None

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why it does not apply to this model and server, if it does not."""

    @abstractmethod
    def measure(self) -> list[Row]:
        """Checks and times both paths at a few sizes."""

    @torch.no_grad()
    def choose_sizes(self, ranks: dist.ProcessGroup | None) -> None:
        """All of `ranks` choose alike: by the worst error, and by the slowest rank's times."""
        self.why_not = next(filter(None, all_gather(self.obstacle(), ranks)), None)
        if self.why_not is not None:
            return
        self.rows = list(map(_worst, zip(*all_gather(self.measure(), ranks), strict=True)))
        self.sizes = winning_sizes(self.rows)
        if wrong := [row for row in self.rows if not row.is_right]:
            self.why_not = f"our kernels and SGLang's do not agree: {wrong[0]}"
        elif not self.sizes:
            self.why_not = "SGLang's kernels are as fast on this card"

    def report(self) -> dict[str, object]:
        rows = list(map(dataclasses.asdict, self.rows))
        return {"sizes": sorted(self.sizes), "reason": self.why_not, "rows": rows}


def autotune(
    parts: Iterable[Replacement], is_asked_for: bool, ranks: dist.ProcessGroup | None = None
) -> None:
    """Chooses their sizes, and logs them. Those that step aside for one reason share a line."""
    by_reason = defaultdict(list)
    for part in parts:
        part.choose_sizes(ranks)
        if part.why_not:
            by_reason[part.why_not].append(part)
            continue
        gains = ", ".join(f"{row.sglang_us / row.us:.2f}x at {row.tokens}" for row in part.rows)
        logger.info("ddtree: %s run on our kernels where faster: %s tokens", part.name, gains)
    for reason, same in by_reason.items():
        is_wrong = not all(row.is_right for row in same[0].rows)
        log = logger.warning if is_asked_for or is_wrong else logger.info
        names = ", ".join(part.name for part in same)
        log("ddtree: %s stay on SGLang's path, because %s.", names, reason)


def winning_sizes(rows: list[Row]) -> set[int]:
    """A size between two rows needs both. One wrong row rules out all."""
    if not all(row.is_right for row in rows):
        return set()
    wins = {row.tokens: row.sglang_us >= LEAST_GAIN * row.us for row in rows}
    return {
        size
        for size in range(1, max(wins) + 1)
        if wins[max(n for n in wins if n <= size)] and wins[min(n for n in wins if n >= size)]
    }


def _worst(of_ranks: tuple[Row, ...]) -> Row:
    return dataclasses.replace(
        max(of_ranks, key=lambda row: (not row.is_right, row.error)),
        us=max(row.us for row in of_ranks),
        sglang_us=max(row.sglang_us for row in of_ranks),
    )
