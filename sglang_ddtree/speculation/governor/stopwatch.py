"""Times steps on the device, and fetches what they accepted, without ever waiting for it."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.settings.ladder import Ladder
from sglang_ddtree.speculation.governor.costs import Load
from sglang_ddtree.speculation.governor.samples import Sample, sample_of
from sglang_ddtree.speculation.steps import Evidence


class _HostEvent:
    """A CUDA event's methods, for a CPU, where work is over when its call returns."""

    def record(self) -> None:
        self._at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later._at - self._at) * 1e3


@dataclass(frozen=True)
class _Lap:
    start: Any
    end: Any
    width: int
    load: Load
    evidence: Evidence


class Stopwatch:
    """A step lasts from the end of the pass before to its own, so waiting for the host counts."""

    def __init__(self, ladder: Ladder, device: str) -> None:
        self._widths, self._on_gpu = ladder.widths, device != "cpu"
        self._laps: deque[_Lap] = deque()
        self._last_end: Any = None

    def end_pass(self) -> None:
        self._last_end = torch.cuda.Event(enable_timing=True) if self._on_gpu else _HostEvent()
        self._last_end.record()

    def end_step(self, width: int, load: Load, evidence: Evidence) -> None:
        copy = sglang_api.async_d2h if self._on_gpu else torch.clone
        start, on_host = self._last_end, tuple(map(copy, evidence))
        self.end_pass()
        if start is not None:
            self._laps.append(_Lap(start, self._last_end, width, load, on_host))

    def finished(self) -> Iterator[Sample]:
        while self._laps and self._laps[0].end.query():
            lap = self._laps.popleft()
            seconds = max(lap.start.elapsed_time(lap.end), 1e-3) / 1e3
            yield sample_of(self._widths, lap.width, lap.load, seconds, lap.evidence)
