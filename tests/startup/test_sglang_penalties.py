"""The ancestors of the nodes in a tree that is given as EAGLE gives it."""

import random

import pytest
import torch

from sglang_ddtree.speculation.sglang_penalties import ancestor_mask


@pytest.mark.parametrize("nodes", [1, 2, 3, 8, 33, 64])
def test_the_mask_has_each_nodes_ancestors(nodes):
    rng = random.Random(nodes)
    chain, star = list(range(nodes - 1)), [0] * (nodes - 1)
    trees = [chain, star, *([rng.randrange(node) for node in range(1, nodes)] for _ in range(9))]
    first_child, next_sibling = torch.full((2, len(trees), nodes), -1)
    expected = torch.eye(nodes, dtype=torch.bool).repeat(len(trees), 1, 1)
    for row, parents in enumerate(trees):
        for node, parent in enumerate(parents, 1):
            next_sibling[row, node], first_child[row, parent] = int(first_child[row, parent]), node
            expected[row, node] |= expected[row, parent]
    assert torch.equal(ancestor_mask(first_child, next_sibling), expected)
