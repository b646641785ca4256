"""From the drafter's hidden states to a tree. This is captured at the end of the draft graph."""

import functools
from typing import Any

import torch
from sglang.srt.layers.logits_processor import should_apply_lm_head_quant_method

from sglang_ddtree.ops import candidates
from sglang_ddtree.ops.tree import Tree, allocate_tree, expand


class TreeBuilder:
    """Ranks exchange only their shards' best tokens, and so grow equal trees from equal bits."""

    def __init__(
        self, lm_head: Any, tp_group: Any, max_batch: int, nodes: int, block: int, device: str
    ) -> None:
        self._lm_head = lm_head
        self._block = block
        self._budget = nodes - 1
        self._shard = getattr(lm_head, "shard_indices", None)
        is_sharded = self._shard is not None and lm_head.tp_size > 1
        self._tp_group = tp_group if is_sharded else None
        self._trees = allocate_tree(max_batch, nodes, block - 1, device)  # graphs write here
        self.trees = functools.cache(self._first_trees)

    def _first_trees(self, batch: int) -> Tree:
        """Valid until the next draft."""
        tokens, parents, depths, log_probs, mask = (part[:batch] for part in self._trees.tensors)
        return Tree(tokens, parents, depths, log_probs, mask, self._trees.max_depth)

    def __call__(self, hidden_states: torch.Tensor, block_tokens: torch.Tensor, *_: Any) -> None:
        by_request = hidden_states.unflatten(0, (-1, self._block))
        logits = self._logits(by_request[:, 1:].flatten(0, 1))
        first_token = 0
        if self._shard is not None:
            logits = logits[:, : self._shard.num_org_elements]  # the rest is padding
            first_token = self._shard.org_vocab_start_index
        lists = candidates.select(logits, self._budget, first_token)
        if self._tp_group is not None:
            of_all_ranks = lists.new_empty(self._tp_group.world_size, *lists.shape[1:])
            self._tp_group.all_gather_into_tensor(of_all_ranks.view(-1), lists.view(-1))
            lists = candidates.merge(of_all_ranks)
        expand(lists, block_tokens[:: self._block], self.trees(len(by_request)))

    def _logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        head = self._lm_head
        method: Any = getattr(head, "quant_method", None)
        if should_apply_lm_head_quant_method(head, method) or not hasattr(head, "weight"):
            return method.apply(head, hidden_states, None)
        return hidden_states.to(head.weight.dtype) @ head.weight.T
