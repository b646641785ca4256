"""The kernel on each rank's share of a pool, merged by its log-sum-exps, against the whole."""

import dataclasses
import random

import pytest
import torch

from sglang_ddtree.ops import reference
from sglang_ddtree.ops.kv_move import KvLayers
from sglang_ddtree.ops.shards import Shard
from tests.support import simulation
from tests.support.cases import make_case

each_size = pytest.mark.parametrize("size", [2, 4, 8])
each_pool = pytest.mark.parametrize("fp8_scale", [None, 0.25], ids=["16-bit", "fp8"])


@pytest.fixture(params=["reference", "simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    if request.param == "simulated":
        simulation.run_kernels_on_cpu(monkeypatch)
    return "cuda" if request.param == "gpu" else "cpu"


def rows_of(case, shard):
    """The shard's table, with a valid slot wherever the kernel may read and poison elsewhere."""
    nodes, own = case.q.shape[1], case.slots[:, shard.rank :: shard.size]
    rows = torch.nn.functional.pad(own, (0, nodes), value=int(case.slots.max()))
    for row, slots, prefix in zip(rows, case.slots, case.prefix_lens.tolist(), strict=True):
        if case.mask is None:
            row[shard.count(prefix + nodes) : nodes] = slots[0]
        else:
            row[shard.count(prefix) :][:nodes] = slots[prefix : prefix + nodes]
    return rows


def merged(case, tables):
    parts, offsets = [], torch.arange(case.q.shape[1], device=case.q.device)
    for rank, rows in enumerate(tables):
        shard, lens = Shard(len(tables), rank), case.prefix_lens
        layout = shard.chain(lens, offsets) if case.mask is None else shard.tree(lens, case.mask)
        parts.append(case.run(slots=rows, **layout._asdict(), return_lse=True))
    outs, sums = map(torch.stack, zip(*parts, strict=True))
    return (outs * sums.softmax(0)[..., None]).sum(0).to(case.q.dtype), sums.logsumexp(0)


def tables_of(case, size):
    return [rows_of(case, Shard(size, rank)) for rank in range(size)]


def check(case, out, lse):
    case.check(out)
    expected = reference.attend(**{**vars(case), "q": case.q.double()})[1]
    assert lse.dtype == torch.float32 and (lse - expected).abs().max() < 0.02


@each_size
@each_pool
@pytest.mark.parametrize(("nodes", "is_tree"), [(9, True), (8, False), (1, False)])
def test_merged_shards_equal_the_whole(where, size, fp8_scale, nodes, is_tree):
    """The short prefixes leave most shards empty."""
    prefixes = [0, 1, 3, 150 if where == "cpu" else 20_001]
    case = make_case(where, prefixes, nodes, 2 if where == "cpu" else 8 * size, fp8_scale=fp8_scale)
    case = dataclasses.replace(case, mask=case.mask if is_tree else None)
    check(case, *merged(case, tables_of(case, size)))


@pytest.mark.gpu
@each_size
@each_pool
def test_one_graph_merges_shards_of_other_lengths(kernel_path, size, fp8_scale):
    sizes = {"nodes": 9, "heads": 8 * size, "width": 40_100, "pool_rows": 50_000}
    live = make_case("cuda", [9, 9, 9], fp8_scale=fp8_scale, **sizes)
    tables = tables_of(live, size)
    merged(live, tables)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = merged(live, tables)
    for seed, prefixes in enumerate([[0, 1, 40_000], [5000, 0, 3], [0, 0, 0]]):
        fresh = make_case("cuda", prefixes, fp8_scale=fp8_scale, seed=seed, **sizes)
        for name in ("q", "kv_pool", "prefix_lens", "mask"):
            getattr(live, name).copy_(getattr(fresh, name))
        torch._foreach_copy_(tables, tables_of(fresh, size))
        graph.replay()
        check(fresh, out, lse)


def test_a_row_that_sees_no_key_gets_zeros_and_minus_infinity(where):
    case = make_case(where, [0], nodes=140, heads=1)
    out, lse = case.run(mask=torch.zeros_like(case.mask), return_lse=True)
    assert not out.any() and (lse == -torch.inf).all()


@each_size
def test_each_rank_moves_the_accepted_nodes_that_it_will_own(where, size):
    """A rank's first new row is seldom the root's, so place 0 moves too."""
    rng, nodes, width = random.Random(size), 17, 8
    paths = [[0, *sorted(rng.sample(range(1, nodes), rng.randrange(width)))] for _ in range(24)]
    path = torch.tensor([own + [-1] * (width - len(own)) for own in paths], device=where)
    lens = torch.arange(len(paths), device=where)
    rows = torch.arange(len(paths) * nodes, device=where).view(-1, nodes)
    for rank in range(size):
        pool = (rows % nodes).view(-1, 1).repeat(1, 8).half()  # each row holds its node's number
        KvLayers([pool]).move_accepted(rows, Shard(size, rank).own_nodes(lens, path))
        for length, (own, found) in enumerate(zip(paths, pool[rows, 0].tolist(), strict=True)):
            expected = [node for place, node in enumerate(own) if (length + place) % size == rank]
            assert found[: len(expected)] == expected
