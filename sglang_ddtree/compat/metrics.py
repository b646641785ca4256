"""Prometheus metrics that carry SGLang's prefix and its `model_name` label."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_serving


def gauge(name: str, meaning: str, *labels: str) -> Callable[..., Any]:
    """Returns a function from the values of `labels` to their series."""
    # Imported late, because SGLang must first have chosen its multiprocess folder.
    from prometheus_client import Gauge

    return _series(Gauge, name, meaning, labels, multiprocess_mode="liveall")


def counter(name: str, meaning: str, *labels: str) -> Callable[..., Any]:
    from prometheus_client import Counter

    return _series(Counter, name, meaning, labels)


def _series(
    kind: Any, name: str, meaning: str, labels: tuple[str, ...], **options: str
) -> Callable[..., Any]:
    metric = kind(f"sglang:ddtree_{name}", meaning, [*labels, "model_name"], **options)
    model = get_serving().served_model_name
    return lambda *values: metric.labels(*values, model)
