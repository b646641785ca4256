"""The target's pass over a tree, and the grammars' say in its logits."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch


def prepare(
    worker: Any,
    batch: "ScheduleBatch",
    window: Window,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    mask: torch.Tensor | None = None,
) -> ForwardBatch:
    """The scheduler undoes these changes to `batch`."""
    batch.out_cache_loc = window.node_slots.view(-1)
    batch.seq_lens_cpu, batch.seq_lens_sum = window.host_lens, window.host_total
    inputs = sglang_api.verify_input(
        window.plan(worker.model_runner, window.node_slots),
        draft_token=tokens.view(-1),
        positions=positions.view(-1),
        draft_token_num=tokens.shape[1],
        custom_mask=None if mask is None else mask.view(-1),
    )
    forward_batch, _ = inputs.prepare_for_verify(batch, worker.target_worker)
    forward_batch.mark_forward_metadata_ready()
    return forward_batch


def run(worker: Any, prepared: ForwardBatch) -> GenerationBatchResult:
    return worker.target_worker.forward_batch_generation(
        batch=None, forward_batch=prepared, is_verify=True
    )


def apply_grammars(
    worker: Any,
    batch: "ScheduleBatch",
    host_tree: Any,
    barrier: Callable[[], None] | None,
    logits: torch.Tensor,
) -> None:
    """To [B x N, V] logits. A batch without grammars has no `host_tree`."""
    if host_tree is None:
        return
    if (allowed := sglang_api.grammar_mask(worker, batch, host_tree, barrier)) is not None:
        allowed.apply(logits)
