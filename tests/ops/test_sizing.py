"""Cutting each tree to the nodes that pay."""

# ruff: noqa: F811

import random

import pytest
import torch

from sglang_ddtree import ops
from sglang_ddtree.ops import sizing
from tests.ops.test_tree import device  # noqa: F401  (the reference, the simulated kernels, the GPU)


@pytest.mark.parametrize("seed", range(12))
def test_each_tree_gets_the_size_with_the_most_tokens_for_its_time(device, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    nodes, cost = rng.choice([2, 9, 33, 257]), rng.choice([0.002, 0.02, 0.1, 1.0])
    width, sharpness = rng.randint(2, nodes), torch.tensor([0.5, 2, 4, 30])[:, None, None]
    logits = (sharpness * torch.randn(4, 12, 50, generator=generator)).to(device)
    drafted = ops.build_tree(logits, torch.arange(4, device=device), nodes - 1)
    sized = sizing.cut(drafted, width, 12, torch.tensor([cost], device=device))

    rates = drafted.log_probs.cpu().double().exp().cumsum(1) / (1 + cost * torch.arange(nodes))
    best = sized.log_probs.isfinite().sum(1).cpu()
    assert rates[range(4), best - 1] == pytest.approx(rates.amax(1), rel=1e-6)
    assert sized.sizes.tolist() == best.clamp(max=width).tolist()
    for row, size in enumerate(sized.sizes.tolist()):
        sources = [*range(size), *[0] * (width - size)]
        for part, whole in zip(sized.tree.tensors[:3], drafted.tensors[:3], strict=True):
            assert torch.equal(part[row], whole[row, sources])
        assert torch.equal(sized.tree.mask[row], drafted.mask[row, sources, :width])
        assert torch.equal(sized.tree.log_probs[row, :size], drafted.log_probs[row, :size])


def test_an_idle_node_is_not_accepted_when_the_target_repeats_the_root(device):
    roots = torch.tensor([7], device=device)
    drafted = ops.build_tree(torch.zeros(1, 2, 50, device=device), roots, 4)
    tree = sizing.cut(drafted, 5, 2, torch.tensor([0.5], device=device)).tree
    assert tree.tokens.tolist() == [[7] * 5]
    assert ops.accept_tree(tree, tree.tokens).lengths.tolist() == [1]


def test_a_node_that_cannot_be_accepted_is_idle_at_no_cost(device):
    logits = torch.tensor([[[0.0, 0.0, -torch.inf]]], device=device)
    drafted = ops.build_tree(logits, torch.tensor([7], device=device), 4)
    assert sizing.cut(drafted, 5, 1, torch.zeros(1, device=device)).sizes.tolist() == [3]
