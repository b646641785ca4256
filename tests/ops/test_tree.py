"""The tree ops and the KV move: their references, their kernels, and those simulated on a CPU."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from scipy import stats

from sglang_ddtree import ops
from sglang_ddtree.ops import candidates, tree_reference
from sglang_ddtree.ops.kv_move import KvLayers
from sglang_ddtree.ops.tree import allocate_tree, expand, expand_lattice, truncate
from tests.support import simulation
from tests.support.cases import FORKED, FP8, random_parents, tree_mask

KIMI_VOCAB = 163_840
_KERNELS = ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)]


def _device_for(path, monkeypatch):
    if path == "simulated":
        simulation.run_kernels_on_cpu(monkeypatch)
    return "cuda" if path == "cuda" else "cpu"


@pytest.fixture(params=["reference", *_KERNELS])
def device(request, monkeypatch):
    return _device_for(request.param, monkeypatch)


@pytest.fixture(params=_KERNELS)
def kernel_device(request, monkeypatch):
    return _device_for(request.param, monkeypatch)


def make_logits(kind, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(shape, generator=generator)
    if kind == "ties":
        return (logits / 3).round()
    if kind == "equal":
        return torch.zeros(shape)
    if kind == "rising":
        return logits.sort().values
    if kind == "striped":  # one thread of each block holds all the best
        return logits + 30 * (torch.arange(shape[-1]) % 256 == 5)
    if kind == "-inf":
        logits[..., 1:][torch.rand(shape, generator=generator)[..., 1:] < 0.6] = -math.inf
    return logits


def paths_of(tree, row):
    paths = [()]
    tokens, parents = tree.tokens[row].tolist(), tree.parents[row].tolist()
    for node in range(1, len(tokens)):
        assert 0 <= parents[node] < node
        paths.append((*paths[parents[node]], tokens[node]))
    return paths


def tree_of(parents, tokens, device, max_depth=7):
    mask = torch.stack([tree_mask(row) for row in parents])
    tensors = (
        torch.tensor(tokens),
        torch.tensor(parents),
        mask.sum(-1) - 1,
        0.0 * mask[:, 0],
        mask,
    )
    return ops.Tree(*(tensor.to(device) for tensor in tensors), max_depth)


@pytest.mark.parametrize("kind", ["normal", "ties", "equal", "-inf"])
@pytest.mark.parametrize("seed", range(8))
def test_every_prefix_of_the_tree_is_the_best_of_its_size(device, kind, seed):
    rng = random.Random(seed)
    depth, vocab = rng.randint(1, 4), rng.randint(1, 6)
    budget = rng.choice([1, 2, 7, 32, 33, 100, 256])
    logits = make_logits(kind, 2, depth, vocab, seed=seed)
    tree = ops.build_tree(logits.to(device), torch.tensor([11, 12], device=device), budget)

    assert tree.tokens[:, 0].tolist() == [11, 12]
    for row, steps in enumerate(logits.double().log_softmax(-1).tolist()):
        every_path = {
            path: sum(steps[place][token] for place, token in enumerate(path))
            for length in range(depth + 1)
            for path in itertools.product(range(vocab), repeat=length)
        }
        paths = paths_of(tree, row)
        size = min(len(every_path), budget + 1)
        best = sorted(every_path.values(), reverse=True)[:size]
        assert len(set(paths[:size])) == size
        assert [every_path[path] for path in paths[:size]] == pytest.approx(best, abs=1e-4)
        assert set(paths[size:]) <= {(0,)}
        fillers = [-math.inf] * (budget + 1 - size)
        assert tree.log_probs[row].tolist() == pytest.approx(best + fillers, abs=1e-4)
        assert tree.depths[row].tolist() == [len(path) for path in paths]
        assert tree.parents[row, 0] == -1
        assert torch.equal(tree.mask[row].cpu(), tree_mask(tree.parents[row].tolist()))


@pytest.mark.parametrize("kind", ["normal", "ties", "-inf"])
@pytest.mark.parametrize("seed", range(8))
def test_every_prefix_of_a_lattices_tree_is_the_best_of_its_size(device, kind, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    depth, fan, budget = rng.randint(1, 4), rng.randint(1, 5), rng.choice([1, 3, 7, 33, 256])
    scores = make_logits(kind, 2, depth, fan, fan, seed=seed)
    tokens = torch.randperm(2 * depth * fan, generator=generator).view(2, depth, fan)
    log_masses, roots = -torch.rand(2, depth, generator=generator), torch.tensor([70, 71])
    tree = allocate_tree(2, budget + 1, depth, device)
    expand_lattice(*(part.to(device) for part in (tokens, scores, log_masses, roots)), tree)

    assert tree.tokens[:, 0].tolist() == [70, 71]
    by_request = scores.double().log_softmax(-1) + log_masses[..., None, None]
    for row, (steps, names) in enumerate(zip(by_request.tolist(), tokens.tolist(), strict=True)):
        every_path = {
            tuple(names[place][own] for place, own in enumerate(path)): sum(
                steps[place][(0, *path)[place]][own] for place, own in enumerate(path)
            )
            for length in range(depth + 1)
            for path in itertools.product(range(fan), repeat=length)
        }
        size = min(len(every_path), budget + 1)
        paths, best = paths_of(tree, row), sorted(every_path.values(), reverse=True)[:size]
        assert len(set(paths)) == len(set(paths[:size])) == size
        assert [every_path[path] for path in paths[:size]] == pytest.approx(best, abs=1e-4)
        assert tree.log_probs[row, :size].tolist() == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("width", [2, 5, 17])
def test_a_truncated_tree_is_the_tree_of_that_budget(device, width):
    logits = torch.randn(3, 4, 50, generator=torch.Generator().manual_seed(width)).to(device)
    roots = torch.arange(3, device=device)
    truncated = truncate(ops.build_tree(logits, roots, 16), width, 4)
    torch.testing.assert_close(truncated.tensors, ops.build_tree(logits, roots, width - 1).tensors)
    assert truncated.tokens.is_contiguous() and truncated.mask.is_contiguous()


def test_ties_go_to_the_earlier_parent_and_then_the_lower_token(device):
    tree = ops.build_tree(torch.zeros(1, 2, 2, device=device), torch.tensor([9]).to(device), 5)
    assert paths_of(tree, 0) == [(), (0,), (1,), (0, 0), (0, 1), (1, 0)]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_broken_logits_still_give_a_tree_that_can_be_verified(device, value):
    logits = make_logits("normal", 3, 3, 50)
    logits[0], logits[1, :, ::2] = value, value
    roots = torch.zeros(3, dtype=torch.int32)
    tree = ops.build_tree(logits.to(device), roots.to(device), 20)
    assert ((tree.tokens >= 0) & (tree.tokens < 50)).all()
    assert (tree.log_probs <= 0).all()
    assert all(len(set(paths_of(tree, row))) == 21 for row in range(3))
    assert (tree.tokens[1, 1:] % 2 == (value != math.inf)).all()


@pytest.mark.parametrize(
    ("kind", "vocab", "length", "dtype"),
    [
        ("normal", KIMI_VOCAB, 32, torch.bfloat16),
        ("ties", KIMI_VOCAB, 256, torch.bfloat16),  # takes two rounds of merging
        ("normal", 4097, 1, torch.float16),
        ("equal", 9000, 100, torch.float32),
        ("rising", 4096, 255, torch.float32),
        ("striped", 12_345, 32, torch.float32),
        ("-inf", 300, 256, torch.float16),
        ("normal", 5, 7, torch.bfloat16),
    ],
)
def test_kernels_and_references_agree(kernel_device, kind, vocab, length, dtype):
    logits = make_logits(kind, 2, vocab + 3).to(dtype)[:, :vocab]
    lists = candidates.select(logits.to(kernel_device), length, first_token=70_000)
    expected = tree_reference.select(logits, length, first_token=70_000)
    assert torch.equal(lists[..., :-1].cpu(), expected[..., :-1])
    log_sums = tree_reference.log_sums_of(lists).cpu()
    torch.testing.assert_close(log_sums, tree_reference.log_sums_of(expected))

    # From the same log-sums, which round differently, the trees are equal to the bit.
    lists, roots = lists.repeat(1, 7, 1), torch.tensor([3, 0, 4], device=kernel_device)[::2]
    tree = allocate_tree(2, length + 1, 7, kernel_device)
    expand(lists, roots, tree)
    references = tree_reference.expand(lists, roots, length + 1)
    for tensor, reference in zip(tree.tensors, references, strict=True):
        assert tensor.tolist() == reference.tolist()


@pytest.mark.parametrize("widths", [[5000, 5000], [64, 3, 0], [128] * 8])
def test_shards_merge_into_the_whole_vocabulary(device, widths):
    logits = make_logits("ties", 3, sum(widths)).to(device)
    shards = zip(logits.split(widths, dim=1), itertools.accumulate([0, *widths]), strict=False)
    merged = candidates.merge(torch.cat([candidates.select(part, 32, at) for part, at in shards]))
    whole = candidates.select(logits, 32)
    assert torch.equal(merged[..., :-1], whole[..., :-1])
    torch.testing.assert_close(tree_reference.log_sums_of(merged)[0], logits.logsumexp(-1))


def test_accepting_in_a_batch_takes_each_bonus_from_its_own_path(device):
    tree = tree_of([FORKED] * 2, [[9, 10, 20, 30, 40]] * 2, device, max_depth=3)
    picks = torch.tensor([[20, 30, 40, 7, 77], [30, 30, 40, 7, 8]], dtype=torch.int32)
    accepted = ops.accept_tree(tree, picks.to(device))
    assert accepted.path.tolist() == [[0, 2, 4, -1], [0, -1, -1, -1]]
    assert accepted.lengths.tolist() == [3, 1]
    assert accepted.bonus.tolist() == [77, 30]
    assert accepted.tokens.tolist() == [[20, 40, 77, 0], [30, 0, 0, 0]]


@pytest.mark.parametrize("nodes", [1, 2, 33, 257])
def test_accepting_follows_the_first_matching_child(device, nodes):
    rng = random.Random(nodes)
    parents = [random_parents(nodes, rng) for _ in range(15)] + [list(range(-1, nodes - 1))]
    tokens, picks = ([rng.choices(range(2), k=nodes) for _ in parents] for _ in range(2))
    tokens[-1] = picks[-1] = [1] * nodes
    tree = tree_of(parents, tokens, device, max_depth=nodes - 1)
    accepted = ops.accept_tree(tree, torch.tensor(picks, device=device))
    for row in range(len(parents)):
        path = [0]
        for node in range(1, nodes):
            if (parents[row][node], tokens[row][node]) == (path[-1], picks[row][path[-1]]):
                path.append(node)
        assert accepted.path[row].tolist() == path + [-1] * (nodes - len(path))
        assert accepted.tokens[row, : len(path)].tolist() == [picks[row][node] for node in path]
        assert (accepted.lengths[row], accepted.bonus[row]) == (len(path), picks[row][path[-1]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bias", [0, 0.05])
def test_two_token_draws_pass_a_chi_square_test_unless_acceptance_is_biased(device, bias):
    """A Markov target over 4 tokens, and a drafter that knows nothing of it and likes token 0."""
    torch.manual_seed(0)
    draws, follows = 20_000, torch.randn(4, 4).softmax(-1).to(device)

    def step(roots):
        logits = torch.randn(draws, 2, 4, device=device) - torch.arange(4, device=device)
        tree = ops.build_tree(logits, roots, budget=3)
        picks = follows[tree.tokens.flatten()].multinomial(1).view(draws, -1)
        takes_draft = torch.rand(draws, device=device) < bias
        picks[:, 0] = torch.where(takes_draft, tree.tokens[:, 1], picks[:, 0])
        return ops.accept_tree(tree, picks)

    first = step(torch.zeros(draws, dtype=torch.int64, device=device))
    second = torch.where(first.lengths > 1, first.tokens[:, 1], step(first.bonus).tokens[:, 0])
    assert 0.2 < (first.lengths > 1).float().mean() < 0.8
    counts = torch.bincount(4 * first.tokens[:, 0] + second, minlength=16).cpu()
    expected = (follows[0, :, None] * follows).flatten().double().cpu()
    p_value = stats.chisquare(counts, draws * expected / expected.sum()).pvalue
    assert p_value < 1e-6 if bias else p_value > 1e-3


@pytest.mark.parametrize(("nodes", "width"), [(5, 8), (33, 8), (257, 20)])
def test_the_move_puts_each_path_first_and_touches_nothing_else(device, nodes, width):
    rng = random.Random(nodes)
    shapes = [((1, 576), torch.bfloat16), ((1, 576), FP8), ((8, 256), torch.float16)]
    pools = [torch.randn(4 * nodes, *row).to(device, dtype) for row, dtype in shapes]
    longest = min(nodes - 1, width) - 1
    paths = [[0], [0, 2, 4], [0, *sorted(rng.sample(range(1, nodes), longest))]]
    paths.append([0, *range(2, longest + 2)])  # every row but the last is also a target
    slots = torch.randperm(4 * nodes).view(4, nodes)
    expected = [pool.view(torch.uint8).cpu().clone() for pool in pools]
    for pool, (row, path) in itertools.product(expected, enumerate(paths)):
        pool[slots[row, : len(path)]] = pool[slots[row, path]]

    padded = torch.tensor([path + [-1] * (width - len(path)) for path in paths])
    KvLayers(pools).move_accepted(slots.to(device), padded.to(device))
    for pool, moved in zip(pools, expected, strict=True):
        assert torch.equal(pool.view(torch.uint8).cpu(), moved)


@pytest.mark.parametrize("boundary", [1_864_135, 3_728_270])
def test_the_move_past_32_bit_offsets(device, boundary):
    pool = torch.empty(3_728_280, 576, dtype=torch.bfloat16, device=device)  # mostly untouched
    slots = torch.arange(boundary - 2, boundary + 3, device=device)
    pool[slots] = torch.arange(5, dtype=pool.dtype, device=device)[:, None]
    KvLayers([pool]).move_accepted(slots[None], torch.tensor([[0, 2, 4]], device=device))
    assert pool[slots].tolist() == [[value] * 576 for value in (0, 2, 4, 3, 4)]


def test_an_empty_batch(device):
    tree = ops.build_tree(torch.zeros(0, 7, 9).to(device), torch.zeros(0).long().to(device), 4)
    assert ops.accept_tree(tree, tree.tokens).path.shape == (0, 8)


@pytest.mark.parametrize(
    ("logits", "roots", "budget", "message"),
    [
        (torch.zeros(1, 2, 3), [0], 0, "budget must be a whole number from 1 to 256, not 0"),
        (torch.zeros(1, 2, 3), [0], 257, "not 257"),
        (torch.zeros(1, 2, 3), [0], 2.0, "not 2.0"),
        (torch.zeros(2, 3), [0], 4, r"logits must have shape \[B, D, V\]"),
        (torch.zeros(1, 0, 3), [0], 4, "needs a position and a token"),
        (torch.zeros(1, 2, 3).long(), [0], 4, "logits must be torch.bfloat16"),
        (torch.zeros(1, 2, 3), [0, 1], 4, r"root_tokens must have shape \[1\]"),
        (torch.zeros(1, 2, 3), [0.5], 4, "root_tokens must be torch.int32"),
    ],
)
def test_bad_arguments_are_named(logits, roots, budget, message):
    with pytest.raises(ValueError, match=message):
        ops.build_tree(logits, torch.tensor(roots), budget)


def test_numpys_integers_count_and_its_arrays_are_named():
    logits, roots = torch.zeros(1, 2, 3), torch.tensor([0])
    assert ops.build_tree(logits, roots, np.int64(8)).tokens.shape == (1, 9)
    with pytest.raises(ValueError, match="logits must be a torch tensor, not ndarray"):
        ops.build_tree(logits.numpy(), roots, 8)
    with pytest.raises(ValueError, match="root_tokens must be a torch tensor, not list"):
        ops.build_tree(logits, [0], 8)


def test_picks_must_match_the_tree():
    with pytest.raises(ValueError, match=r"target_tokens must have shape \[1, 5\], not \[1, 4\]"):
        ops.accept_tree(tree_of([FORKED], [[0] * 5], "cpu"), torch.zeros(1, 4).long())


@pytest.mark.gpu
def test_one_graph_builds_accepts_and_moves_for_other_logits():
    logits = torch.zeros(2, 7, KIMI_VOCAB, dtype=torch.bfloat16, device="cuda")
    roots, slots = torch.tensor([1, 2]).cuda(), torch.arange(66).view(2, 33).cuda()
    pool = torch.zeros(66, 576, dtype=torch.bfloat16, device="cuda")
    layers = KvLayers([pool])

    def step():
        tree = ops.build_tree(logits, roots, 32)
        second_best = logits.topk(2).indices[..., 1]
        accepted = ops.accept_tree(tree, second_best.gather(1, tree.depths.clamp(max=6)))
        layers.move_accepted(slots, accepted.path)
        return *tree.tensors, accepted.path, pool.clone()

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for seed in range(3):
        logits.copy_(4 * make_logits("normal", *logits.shape, seed=seed))
        rows = torch.randn_like(pool)
        pool.copy_(rows)
        graph.replay()
        pool.copy_(rows)
        assert all(map(torch.equal, replayed, step()))
