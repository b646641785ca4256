"""The target's pick at every node, drawn by SGLang's own sampler as if that node were decoded."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite

from sglang_ddtree.compat.installed import seams

# The sampler makes a few copies of its input, and a full batch of Kimi's trees has 1 GB of logits.
_LOGITS_AT_ONCE = 2**25
_COPIES = 3
SCRATCH_BYTES = _COPIES * 4 * _LOGITS_AT_ONCE


def pick_on_all_ranks(worker: Any, batch: Any, logits: torch.Tensor) -> torch.Tensor:
    """[B, N] from [B, N, V] logits, which have their penalties, grammar and bias applied."""
    if seams.is_all_greedy(batch.sampling_info):
        site, picks = SpecTpSyncSite.DFLASH_ACCEPT_GREEDY, logits.argmax(dim=-1)
    else:
        site = SpecTpSyncSite.DFLASH_ACCEPT_SAMPLE
        picks = _draw(worker.model_runner.sampler, batch, logits)
    return worker._tp_sync.sync(site, picks)  # every rank takes the first one's


def _draw(sampler: Any, batch: Any, logits: torch.Tensor) -> torch.Tensor:
    """A seeded request's draw depends on its position alone, as it does without speculation."""
    requests, nodes, vocab = logits.shape
    sampling_info, positions = batch.sampling_info, batch.spec_info.positions
    by_node = {
        name: values
        for name in seams.SAMPLING_ROWS
        if (values := getattr(sampling_info, name)) is not None
    }
    if nodes > 1:
        by_node = {name: values.repeat_interleave(nodes, dim=0) for name, values in by_node.items()}
    picks = []
    stride = max(_LOGITS_AT_ONCE // vocab, 1)
    for first in range(0, requests * nodes, stride):
        rows = slice(first, first + stride)
        part = logits.view(-1, vocab)[rows]
        # Given grammars, the sampler would all-reduce its picks; the worker broadcasts them.
        info = dataclasses.replace(
            sampling_info, grammars=None, **{name: values[rows] for name, values in by_node.items()}
        )
        output = LogitsProcessorOutput(part.clone() if batch.return_logprob else part)
        picks.append(sampler(output, info, False, None, None, positions[rows]))
    return (picks[0] if len(picks) == 1 else torch.cat(picks)).view(requests, nodes).long()
