"""Refuses a release of memory that the server would not survive, and ignores a repeated one."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.constants import GPU_MEMORY_ALL_TYPES, GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.io_struct import (
    ReleaseMemoryOccupationReqOutput,
    ResumeMemoryOccupationReqOutput,
)
from sglang.srt.runtime_context import get_exec, get_spec

from sglang_ddtree.compat import hooks
from sglang_ddtree.names import ALGORITHM, DEFRAG_FLAG, GOVERNOR_FLAG
from sglang_ddtree.patches.status import State, Status

_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_SGLANG_CAN_REFUSE = "success" in ReleaseMemoryOccupationReqOutput.__struct_fields__
_keeps_own_state = False
_BUSY = "Memory was not released because requests are still running or queued."


@functools.cache
def apply() -> Status:
    if not _SGLANG_CAN_REFUSE:
        hooks.wrap(f"{_MANAGER}.release_memory_occupation", _release)
        hooks.wrap(f"{_MANAGER}.resume_memory_occupation", _resume)
    return Status(State.APPLIED, "a release that the server would not survive is refused")


def _with_tags(request: Any, is_wanted: Callable[[str], bool]) -> Any:
    narrowed = copy.copy(request)
    narrowed.tags = list(filter(is_wanted, dict.fromkeys(request.tags or GPU_MEMORY_ALL_TYPES)))
    return narrowed


def _release(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    request = _with_tags(request, lambda tag: tag not in manager.offload_tags)
    try:
        return original(manager, request) if request.tags else ReleaseMemoryOccupationReqOutput()
    except AssertionError:  # before anything is released
        return ReleaseMemoryOccupationReqOutput(rid=_BUSY)  # it has no other field for a reason


def _resume(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    request = _with_tags(request, lambda tag: tag in manager.offload_tags)
    return original(manager, request) if request.tags else ResumeMemoryOccupationReqOutput()


def install_front_end_hook(keeps_own_state: bool) -> None:
    """`keeps_own_state` is true of DDTREE, the governor and defragmentation."""
    global _keeps_own_state
    _keeps_own_state = keeps_own_state
    control = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin"
    hooks.wrap_front_end(f"{control}.release_memory_occupation", _ask_for_release)


async def _ask_for_release(
    original: Callable[..., Any], manager: Any, request: Any, *others: Any
) -> None:
    if objection := _objection(request.tags or GPU_MEMORY_ALL_TYPES):
        raise ValueError(objection)
    if _SGLANG_CAN_REFUSE:
        return await original(manager, request, *others)
    manager.auto_create_handle_loop()
    replies = await manager.release_memory_occupation_communicator(request)
    if any(reply.rid == _BUSY for reply in replies):
        raise RuntimeError(_BUSY)


def _objection(tags: list[str]) -> str | None:
    """Without the memory saver, a release only flushes the cache."""
    features = get_exec().features
    if not features.enable_memory_saver:
        return None
    if _keeps_own_state:
        return (
            f"{ALGORITHM}, {GOVERNOR_FLAG} auto and {DEFRAG_FLAG} auto do not support releasing "
            "memory with --enable-memory-saver."
        )
    is_backed_up = features.enable_weights_cpu_backup or features.enable_draft_weights_cpu_backup
    if GPU_MEMORY_TYPE_WEIGHTS in tags and get_spec().speculative_algorithm and not is_backed_up:
        return "The drafter's weights would be lost. Start with --enable-draft-weights-cpu-backup."
    return None
