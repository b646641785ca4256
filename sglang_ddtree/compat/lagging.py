"""Writes to a KV pool that are put off, and must land before any slot is copied or moved."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from sglang.srt.runtime_context import get_schedule

from sglang_ddtree.compat.installed import sglang_api

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

_catch_ups: list[Callable[[], None]] = []


def register(catch_up: Callable[[], None]) -> None:
    _catch_ups.append(catch_up)


def settle(scheduler: "Scheduler") -> None:
    """Queues every write that lags, and makes the current stream wait for them.

    The drafter's pool may lag in the governor's backlog, or on a stream of DFLASH's own.
    """
    has_own_stream = not get_schedule().disable_overlap_schedule and scheduler.device == "cuda"
    with torch.cuda.stream(scheduler.forward_stream if has_own_stream else None):
        for catch_up in _catch_ups:
            catch_up()
        if scheduler.spec_algorithm.is_dflash():
            sglang_api.await_draft_cache(scheduler.draft_worker)
    if has_own_stream:
        torch.cuda.current_stream().wait_stream(scheduler.forward_stream)
