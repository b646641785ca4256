"""The target's pick at every node, drawn by SGLang's own sampler as if that node were decoded."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite

# The sampler makes a few copies of its input, and a full batch of Kimi's trees has 1 GB of logits.
_LOGITS_AT_ONCE = 2**25
_COPIES = 3
SCRATCH_BYTES = _COPIES * 4 * _LOGITS_AT_ONCE


def pick_on_all_ranks(worker: Any, batch: Any, logits: torch.Tensor) -> torch.Tensor:
    """[B, N] from [B, N, V] logits, which have their penalties, grammar and bias applied."""
    info, sites = batch.sampling_info, SpecTpSyncSite
    picks = _pick_tokens(worker.model_runner.sampler, logits, info, batch.return_logprob)
    site = sites.DFLASH_ACCEPT_GREEDY if info.is_all_greedy else sites.DFLASH_ACCEPT_SAMPLE
    return worker._tp_sync.sync(site, picks)  # every rank takes the first one's


def _pick_tokens(
    sampler: Any, logits: torch.Tensor, sampling_info: Any, keep_logits: bool
) -> torch.Tensor:
    batch, nodes, vocab = logits.shape
    if sampling_info.is_all_greedy:
        return logits.argmax(dim=-1)

    by_node = {
        name: getattr(sampling_info, name)
        for name in ("temperatures", "top_ps", "top_ks", "min_ps")
    }
    if nodes > 1:
        by_node = {name: values.repeat_interleave(nodes, dim=0) for name, values in by_node.items()}
    picks = []
    stride = max(_LOGITS_AT_ONCE // vocab, 1)
    for first in range(0, batch * nodes, stride):
        rows = slice(first, first + stride)
        part = logits.view(-1, vocab)[rows]
        # Given grammars, the sampler would all-reduce its picks; the worker broadcasts them.
        info = dataclasses.replace(
            sampling_info, grammars=None, **{name: values[rows] for name, values in by_node.items()}
        )
        output = LogitsProcessorOutput(part.clone() if keep_logits else part)
        picks.append(sampler(output, info, False, None, None, None))
    return (picks[0] if len(picks) == 1 else torch.cat(picks)).view(batch, nodes).long()
