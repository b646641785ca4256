"""The part of each drafted tree that a step verifies. Nothing here waits for the GPU."""

import dataclasses
from dataclasses import dataclass

import torch

from sglang_ddtree.ops import device
from sglang_ddtree.ops.tree import Tree


@dataclass(frozen=True)
class Sized:
    tree: Tree  # of the step's width
    log_probs: torch.Tensor  # [B, N] of the drafted trees; -inf where a node would not pay
    sizes: torch.Tensor | None = None  # [B] int32, with the root; None if all fill the width


def cut(drafted: Tree, width: int, max_depth: int, node_cost: torch.Tensor | None = None) -> Sized:
    """The first `width` nodes of contiguous trees, whose likeliest nodes come first.

    With a `node_cost`, one float32, each tree keeps only the nodes that give it the most tokens for
    its time, if a node takes that share of the time of a lone root. The rest are idle: they repeat
    the root, parent of -1 included, so they are never accepted and wake no expert.
    """
    if node_cost is None:
        return Sized(_first_nodes(drafted, width, max_depth), drafted.log_probs)
    if device.has_kernels(drafted.tokens):
        batch = len(drafted.tokens)
        by_node = drafted.tokens.new_empty(3, batch, width)
        mask = drafted.mask.new_empty(batch, width, width)
        sizes = drafted.tokens.new_empty(batch, dtype=torch.int32)
        made = (*by_node, torch.empty_like(drafted.log_probs), mask, sizes)
        device.launch(mask.device, device.TREE, "size_trees", *drafted.tensors, node_cost, *made)
    else:
        made = _cut_in_torch(drafted, width, node_cost)
    tokens, parents, depths, log_probs, mask, sizes = made
    tree = Tree(tokens, parents, depths, log_probs[:, :width], mask, max_depth)
    return Sized(tree, log_probs, sizes)


def _first_nodes(tree: Tree, width: int, max_depth: int) -> Tree:
    if width == tree.tokens.shape[1]:
        return dataclasses.replace(tree, max_depth=max_depth)
    tokens, parents, depths, log_probs = (part[:, :width] for part in tree.tensors[:4])
    mask = tree.mask[:, :width, :width].contiguous()
    return Tree(tokens.contiguous(), parents, depths, log_probs, mask, max_depth)


def _cut_in_torch(drafted: Tree, width: int, node_cost: torch.Tensor) -> tuple[torch.Tensor, ...]:
    chances = drafted.log_probs.exp()
    nodes = torch.arange(chances.shape[1])
    pays = chances * (1 + node_cost * (nodes - 1)) > (chances.cumsum(1) - chances) * node_cost
    kept = (pays | (nodes == 0)).cummin(1).values
    sources = torch.arange(len(kept))[:, None], (nodes * kept)[:, :width]
    return (
        *(part[sources] for part in drafted.tensors[:3]),
        drafted.log_probs.masked_fill(~kept, -torch.inf),
        drafted.mask[:, :, :width][sources],
        kept[:, :width].sum(1, dtype=torch.int32),
    )
