"""Prompt lookup: branches copied from a request's own text, and grafted on a drafter's tree.

All nodes are ranked by their probability of acceptance. On a GPU nothing here waits for the
device.
"""

import math
from dataclasses import dataclass

import torch

from sglang_ddtree.ops import copying_reference, device
from sglang_ddtree.ops.copying_reference import BUCKETS, CELLS, MOST_TOKENS, SPAN_TOKENS
from sglang_ddtree.ops.tree import Accepted, Tree, allocate_tree

GREEDY, MILD, HOT = range(3)  # temperature buckets


@dataclass(frozen=True)
class Grafted:
    tree: Tree  # its log-probabilities are those of the target's accepting each node
    predictions: torch.Tensor  # [B, N, 3] int32, for `Copier.learn`


class Copier:
    """Holds a text in each row, and the probabilities that it has learned from all of them."""

    def __init__(self, rows: int, width: int, where: torch.device | str) -> None:
        if width > MOST_TOKENS:
            raise ValueError(f"texts can have at most {MOST_TOKENS} tokens, not {width}")
        self.texts = torch.zeros(rows, width, dtype=torch.int32, device=where)  # -1: not to copy
        self.temperature_buckets = torch.zeros(rows, dtype=torch.int32, device=where)
        self.counts = torch.zeros(CELLS, 3, dtype=torch.int32, device=where)

    def graft(self, rows: torch.Tensor, ends: torch.Tensor, drafted: Tree, nodes: int) -> Grafted:
        """The likeliest `nodes` nodes among the drafter's and the copied ones, best first.

        Args:
            rows: [B], each request's row.
            ends: [B], the place in its text of each request's root, which is its latest token.
            drafted: Contiguous trees, which may hold only their roots.
        """
        tree = allocate_tree(len(rows), nodes, nodes - 1, rows.device)
        predictions = self.counts.new_empty(len(rows), nodes, 3)
        outputs = *tree.tensors, predictions
        if device.has_kernels(rows):
            rows, ends = rows.long().contiguous(), ends.long().contiguous()
            spans = math.ceil(self.texts.shape[1] / SPAN_TOKENS)
            matches = self.texts.new_empty(len(rows), spans, BUCKETS)
            device.launch(rows.device, device.TREE, "find_matches", self.texts, rows, ends, matches)
            found = self.temperature_buckets, matches, self.counts
            inputs = self.texts, rows, ends, *found, *drafted.tensors[:4]
            device.launch(rows.device, device.TREE, "graft_tree", *inputs, *outputs)
        else:
            texts = [self.texts[row, : end + 1] for row, end in zip(rows, ends, strict=True)]
            offered = drafted.tokens, drafted.parents, drafted.log_probs
            temperature_buckets = self.temperature_buckets[rows].tolist()
            made = copying_reference.graft(texts, temperature_buckets, self.counts, offered, nodes)
            for output, values in zip(outputs, made, strict=True):
                output.copy_(values)
        return Grafted(tree, predictions)

    def learn(self, grafted: Grafted, accepted: Accepted) -> None:
        """From what the target accepted of these trees, or of their first nodes."""
        tree, path = grafted.tree, accepted.path
        inputs = *tree.tensors[:3], grafted.predictions, path, accepted.tokens, self.counts
        if device.has_kernels(path):
            device.launch(path.device, device.TREE, "learn_probabilities", *inputs)
        else:
            copying_reference.learn(*inputs)
