"""Random trees for the kernels' problems."""

import random

import torch


def random_masks(batch: int, nodes: int) -> torch.Tensor:
    """[B, N, N], always the same. Each node's parent is any earlier one."""
    rng, masks = random.Random(0), torch.eye(nodes, dtype=torch.bool).repeat(batch, 1, 1)
    for mask in masks:
        for node in range(1, nodes):
            mask[node] |= mask[rng.randrange(node)]
    return masks
