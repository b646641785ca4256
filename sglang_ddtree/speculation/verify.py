"""The target's pass over a tree, and the grammars' say in its logits."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_utils import build_grammar_vocab_mask

from sglang_ddtree.speculation.window import Window


def run(
    worker: Any,
    batch: Any,
    window: Window,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    mask: torch.Tensor | None = None,
) -> GenerationBatchResult:
    """The scheduler undoes these changes to `batch`."""
    verify_input = DFlashVerifyInput(
        draft_token=tokens.view(-1),
        positions=positions.view(-1),
        draft_token_num=tokens.shape[1],
        custom_mask=None if mask is None else mask.view(-1),
        kv_loc_plan=window.plan(worker.model_runner, window.node_slots),
    )
    batch.out_cache_loc = window.node_slots.view(-1)
    batch.seq_lens_cpu, batch.seq_lens_sum = window.host_lens, window.host_total
    forward_batch, _ = verify_input.prepare_for_verify(batch, worker.target_worker)
    return worker.target_worker.forward_batch_generation(
        batch=None, forward_batch=forward_batch, is_verify=True, skip_attn_backend_init=True
    )


def apply_grammars(
    batch: Any, host_tree: Any, barrier: Callable[[], None] | None, logits: torch.Tensor
) -> None:
    """To [B x N, V] logits. A batch without grammars has no `host_tree`."""
    if host_tree is None:
        return
    allowed = build_grammar_vocab_mask(
        reqs=batch.reqs,
        tree=host_tree,
        sampling_info=batch.sampling_info,
        device=logits.device,
        barrier=barrier,
    )
    if allowed is not None:
        allowed.apply(logits)
