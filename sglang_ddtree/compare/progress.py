"""Says which stage a comparison is at, and how long the rest should take."""

import statistics
import time


class Progress:
    """Every server goes through the same stages, so the first shows how long each takes."""

    def __init__(self, servers: int, stages: int) -> None:
        self._servers, self.stages = servers, stages
        self._begun: list[float] = []

    def begin(self, what: str) -> None:
        self._begun.append(time.monotonic())
        done, total = len(self._begun) - 1, self._servers * self.stages
        print(f"[{done + 1}/{total}] {what}{self._time_left(done, total)}", flush=True)

    def skip_server(self) -> None:
        """Forgets a server that did not start."""
        self._begun.pop()
        self._servers -= 1

    def _time_left(self, done: int, total: int) -> str:
        if not done:
            return ""
        took = [end - start for start, end in zip(self._begun, self._begun[1:], strict=False)]
        seconds = sum(
            statistics.fmean(took[stage % self.stages :: self.stages] or took)
            for stage in range(done, total)
        )
        return (
            f"; about {seconds / 60:.0f} min left"
            if seconds > 90
            else f"; about {seconds:.0f} s left"
        )
