"""What the governor has done, for /server_info and /metrics."""

import time
from typing import Any

from sglang_ddtree.speculation.governor.policy import Policy, Reason, Sample


class _Metrics:
    def __init__(self) -> None:
        # Imported late, because SGLang must first have chosen its multiprocess folder.
        from prometheus_client import Counter, Gauge

        def gauge(name: str, meaning: str, *labels: str) -> Any:
            return Gauge(f"sglang:ddtree_{name}", meaning, labels, multiprocess_mode="liveall")

        self.width = gauge("width", "Tokens verified for each request; 1 is no speculation.")
        self.reason = gauge("reason", "1 for the reason behind the width, else 0.", "reason")
        self.switches = Counter("sglang:ddtree_switches", "Changes of width, probes apart.")
        self.seconds = Counter("sglang:ddtree_width_seconds", "Time spent decoding.", ["width"])


class Report:
    def __init__(self, policy: Policy, with_metrics: bool) -> None:
        self._policy = policy
        self._metrics = _Metrics() if with_metrics else None
        widths = policy.ladder.widths
        self._seconds = dict.fromkeys(widths, 0.0)
        self._choice: tuple[int, Reason] | None = None
        self._settled = widths[-1]
        self._switches, self._switched_at = 0, time.monotonic()
        self.chose(widths[-1], Reason.MEASURED)

    def chose(self, width: int, reason: Reason) -> None:
        if (width, reason) == self._choice:
            return
        self._choice = width, reason
        switched = reason is not Reason.PROBE and width != self._settled
        if switched:
            self._settled, self._switched_at = width, time.monotonic()
            self._switches += 1
        if self._metrics:
            self._metrics.width.set(width)
            self._metrics.switches.inc(switched)
            for each in Reason:
                self._metrics.reason.labels(each.value).set(each is reason)

    def spent(self, sample: Sample) -> None:
        self._seconds[sample.width] += sample.seconds
        if self._metrics:
            self._metrics.seconds.labels(sample.width).inc(sample.seconds)

    def summary(self) -> dict[str, Any]:
        assert self._choice is not None
        width, reason = self._choice
        return {
            "width": width,
            "reason": reason.value,
            "settled_width": self._settled,
            "widths": list(self._seconds),
            "forced_width": self._policy.forced,
            "max_batch": self._policy.ladder.max_batch,
            "switches": self._switches,
            "seconds_since_switch": time.monotonic() - self._switched_at,
            "probes": self._policy.probes,
            "seconds": {str(width): seconds for width, seconds in self._seconds.items()},
        }
