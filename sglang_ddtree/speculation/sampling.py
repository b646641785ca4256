"""The target's pick at every node, drawn by SGLang's own sampler as if that node were decoded."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.runtime_context import get_parallel

from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.patches.memory_estimate import LOGITS_AT_ONCE, SAMPLER_COPIES

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch

# The sampler makes a few copies of its input, and a full batch of Kimi's trees has 1 GB of logits.
SCRATCH_BYTES = SAMPLER_COPIES * 4 * LOGITS_AT_ONCE


def pick_on_all_ranks(worker: Any, batch: "ScheduleBatch", logits: torch.Tensor) -> torch.Tensor:
    """Picks [B, N] tokens from [B, N, V] logits, which have penalties, grammar and bias applied.

    Every rank gets the first one's. The `first-rank-picks` patch makes the sampler see to that.
    """
    if sglang_api.is_all_greedy(batch.sampling_info):
        return get_parallel().tp_group.broadcast(logits.argmax(dim=-1))
    return _draw(worker.model_runner.sampler, batch, logits)


def _draw(sampler: Any, batch: "ScheduleBatch", logits: torch.Tensor) -> torch.Tensor:
    """A seeded request's draw depends on its position alone, as it does without speculation."""
    requests, nodes, vocab = logits.shape
    sampling_info, positions = batch.sampling_info, batch.spec_info.positions
    by_node = {
        name: values
        for name in sglang_api.SAMPLING_ROWS
        if (values := getattr(sampling_info, name)) is not None
    }
    if nodes > 1:
        by_node = {name: values.repeat_interleave(nodes, dim=0) for name, values in by_node.items()}
    picks = []
    stride = max(LOGITS_AT_ONCE // vocab, 1)
    for first in range(0, requests * nodes, stride):
        rows = slice(first, first + stride)
        part = logits.view(-1, vocab)[rows]
        info = dataclasses.replace(
            sampling_info, **{name: values[rows] for name, values in by_node.items()}
        )
        output = LogitsProcessorOutput(part.clone() if batch.return_logprob else part)
        picks.append(sampler(output, info, False, None, None, positions[rows]))
    return (picks[0] if len(picks) == 1 else torch.cat(picks)).view(requests, nodes).long()
