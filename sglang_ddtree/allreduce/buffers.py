"""The buffers of the all-reduce paths: made before the KV pool is sized, and freed if they lose."""

from typing import Any

import torch
from sglang.srt.layers import flashinfer_comm_fusion as fusion
from sglang.srt.layers.layer_boundary import FUSE_ALLREDUCE_MAX_BATCH_SIZE
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule

from sglang_ddtree.allreduce.entrants import FLASHINFER, FUSED, PCIE, SYMMETRIC
from sglang_ddtree.patches import memory_sizes, symmetric_memory

_ANY_REQUESTS = 2**31


def _wants_fusion() -> bool:
    is_asked_for = get_exec().comm.flashinfer_allreduce_fusion_backend is not None
    return is_asked_for and not fusion.is_flashinfer_allreduce_unavailable()


def _widest_step(runner: Any, requests: int) -> int:
    """The tokens of the largest graph, for which SGLang sizes its PCIe all-reduce."""
    graphs = memory_sizes.graph_sizes(runner, requests)
    return max((width * sizes[-1] for width, sizes in graphs.items()), default=0)


def allocate(runner: Any) -> None:
    """Makes the buffers that SGLang would make only after it has sized the KV pool."""
    width = runner.model_config.hidden_size
    if _wants_fusion():
        fusion.pre_initialize_workspaces(FUSE_ALLREDUCE_MAX_BATCH_SIZE, width, runner.dtype)
    if (pcie := get_parallel().tp_group.pcie_ipc_comm) is not None:
        rows = _widest_step(runner, get_schedule().max_running_requests or _ANY_REQUESTS)
        pcie.prepare(hidden=width, max_rows=rows or None)


def pending_bytes(runner: Any, requests: int) -> int:
    """What SGLang has yet to allocate, on a server that holds no contest."""
    group, rows = get_parallel().tp_group, 0
    if group.world_size > 1 and _wants_fusion():
        missing = sum(not fusion._get_workspace_manager(kind).initialized for kind in (True, False))
        rows += missing * 4 * group.world_size * FUSE_ALLREDUCE_MAX_BATCH_SIZE
    if (pcie := group.pcie_ipc_comm) is not None and not pcie.disabled and not pcie.max_numel:
        rows += (4 * group.world_size + 2) * _widest_step(runner, requests)
    return rows * runner.model_config.hidden_size * runner.dtype.itemsize


def release(group: Any, losers: set[str]) -> None:
    """Frees the buffers of paths that no size takes. All ranks call this together.

    The custom all-reduce keeps its few megabytes, because SGLang also gathers through them.
    """
    torch.distributed.barrier(group.cpu_group)  # no peer still writes to them
    if {FLASHINFER, FUSED} <= losers:  # which share their buffers
        fusion.cleanup_flashinfer_workspace()
        fusion._flashinfer_allreduce_unavailable = True  # or SGLang would make them again
    if PCIE in losers:
        group.pcie_ipc_comm.destroy()
    if SYMMETRIC in losers:
        symmetric_memory.release(group)
