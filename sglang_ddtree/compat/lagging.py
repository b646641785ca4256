"""Writes to a KV pool that are put off, and must land before any slot is copied or moved."""

from collections.abc import Callable

_catch_ups: list[Callable[[], None]] = []


def register(catch_up: Callable[[], None]) -> None:
    _catch_ups.append(catch_up)


def catch_up() -> None:
    """Queues every write that lags on the current stream."""
    for each in _catch_ups:
        each()
