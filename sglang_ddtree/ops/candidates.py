"""Each draft position's likeliest tokens, in lists that merge across shards of the vocabulary.

Lists are int64 [parts, rows, length + 1], laid out as kernels/tree/candidates.cuh describes.
"""

import math

import torch

from sglang_ddtree.ops import device, tree_reference


def select(logits: torch.Tensor, length: int, first_token: int = 0) -> torch.Tensor:
    """One part, from the [rows, V] logits of the tokens from `first_token` on."""
    if not device.has_kernels(logits):
        return tree_reference.select(logits, length, first_token)
    rows, vocab = logits.shape
    kernels = device.require(logits.device, device.TREE)
    parts = max(math.ceil(vocab / kernels.tokens_per_part()), 1)
    lists = logits.new_empty(parts, rows, length + 1, dtype=torch.int64)
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    device.launch(
        logits.device, device.TREE, "select_candidates", logits.detach(), first_token, lists
    )
    return merge(lists)


def merge(lists: torch.Tensor) -> torch.Tensor:
    """One part, from parts that have no token in common."""
    if not device.has_kernels(lists):
        return tree_reference.merge(lists)
    while len(lists) > 1:
        group = device.require(lists.device, device.TREE).parts_per_merge(lists.shape[2] - 1)
        merged = lists.new_empty(math.ceil(len(lists) / group), *lists.shape[1:])
        device.launch(lists.device, device.TREE, "merge_candidates", lists, merged)
        lists = merged
    return lists
