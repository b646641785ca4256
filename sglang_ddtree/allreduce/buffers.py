"""The buffers of the all-reduce paths: made before the KV pool is sized, and freed if they lose."""

from typing import TYPE_CHECKING

import torch
from sglang.srt.layers import flashinfer_comm_fusion as fusion
from sglang.srt.layers.layer_boundary import FUSE_ALLREDUCE_MAX_BATCH_SIZE
from sglang.srt.runtime_context import get_parallel, get_schedule

from sglang_ddtree.allreduce.entrants import FLASHINFER, FUSED, PCIE, SYMMETRIC
from sglang_ddtree.patches import memory_sizes, symmetric_memory

if TYPE_CHECKING:
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.model_executor.model_runner import ModelRunner

_ANY_REQUESTS = 2**31


def allocate(runner: "ModelRunner", ladder: memory_sizes.Widths | None) -> None:
    """Makes the buffers that SGLang would make only after it has sized the KV pool."""
    width = runner.model_config.hidden_size
    if memory_sizes.wants_fusion():
        fusion.pre_initialize_workspaces(FUSE_ALLREDUCE_MAX_BATCH_SIZE, width, runner.dtype)
    if (pcie := get_parallel().tp_group.pcie_ipc_comm) is not None:
        requests = get_schedule().max_running_requests or _ANY_REQUESTS
        rows = memory_sizes.graph_tokens(runner, ladder, requests)
        pcie.prepare(hidden=width, max_rows=rows or None)


def release(group: "GroupCoordinator", losers: set[str]) -> None:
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
