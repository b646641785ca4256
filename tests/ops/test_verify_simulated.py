"""The verify kernels' planning, splitting and merging, simulated on a CPU.

A simulated card has any number of SMs, so a test can choose its splits. test_verify_attention.py
holds the same kernels to the op's contract.
"""

import dataclasses
import random
from collections import namedtuple

import pytest
import torch

from sglang_ddtree import ops
from sglang_ddtree.ops import plan as planning
from sglang_ddtree.ops import reference
from tests.support import simulation
from tests.support.cases import make_case

TILE_KEYS = 16
# As in kernels/split/params.cuh.
Piece = namedtuple("Piece", "request begin end prefix_len partial next first_partition splits")

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
each_pool = pytest.mark.parametrize("fp8_scale", [None, 0.25], ids=["16-bit", "fp8"])


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    simulation.run_kernels_on_cpu(monkeypatch)


def plan_in_tiles(prefix_lens, shape, partitions, min_partition_tiles=1):
    plan = planning.allocate_plan(shape, partitions, prefix_lens.device)
    planning.fill_plan(plan, prefix_lens, min_partition_tiles * TILE_KEYS)
    return plan


def plan_for(case, partitions):
    return plan_in_tiles(case.prefix_lens, (*case.q.shape[:3], case.slots.shape[1]), partitions)


def pieces_by_partition(plan):
    """What each partition's blocks work through, in order."""
    entries = [Piece(*entry) for entry in plan.pieces.tolist()]
    partitions = []
    for piece in entries[: len(entries) - plan.shape[0]]:
        pieces = [piece] if piece.begin != piece.end else []
        while pieces and pieces[-1].next >= 0:
            assert len(pieces) < plan.shape[0]
            pieces.append(entries[pieces[-1].next])
        partitions.append(pieces)
    return partitions


def splits_by_request(plan):
    return [Piece(*entry).splits for entry in plan.pieces[-plan.shape[0] :].tolist()]


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_gives_each_key_to_one_piece(seed):
    rng = random.Random(seed)
    nodes, longest = rng.choice([1, 5, 16, 257]), rng.choice([20, 3000, 262_144])
    batch, partitions = rng.choice([1, 2, 7, 33, 300]), rng.choice([1, 2, 5, 188, 300])
    prefixes = [rng.choice([0, longest, rng.randrange(longest)]) for _ in range(batch)]
    lens = torch.tensor(prefixes, dtype=rng.choice([torch.int32, torch.int64]))
    plan = plan_in_tiles(lens, (batch, nodes, 1, longest + nodes), partitions, rng.choice([1, 32]))

    of_requests = [[] for _ in prefixes]
    for partition, pieces in enumerate(pieces_by_partition(plan)):
        for piece in pieces:
            of_requests[piece.request].append((partition, piece))
    for prefix, placed in zip(prefixes, of_requests, strict=True):
        covered = 0
        for split, (partition, piece) in enumerate(placed):
            assert covered == piece.begin < piece.end and piece.begin % TILE_KEYS == 0
            assert (piece.prefix_len, piece.splits) == (prefix, len(placed))
            # The combine kernel finds the partial outputs from these.
            assert partition == piece.first_partition + split
            assert piece.partial == (2 * partition + (split == 0) if len(placed) > 1 else -1)
            covered = piece.end
        assert covered == prefix + nodes


def test_one_long_request_among_short_ones_is_spread_over_the_card(monkeypatch):
    simulation.run_kernels_on_cpu(monkeypatch, sm_count=188)
    lens = torch.tensor([30, 200_000, 0, 500])
    plan = ops.plan_verify(torch.zeros(4, 200_005, dtype=torch.int32), lens, nodes=5, heads=8)
    keys = [sum(p.end - p.begin for p in pieces) for pieces in pieces_by_partition(plan)]
    assert len(keys) == 188
    assert max(keys) < 1.05 * sum(keys) / 188


@each_dtype
@each_pool
@pytest.mark.parametrize("heads", [1, 3, 5, 7], ids=["9 rows", "27 rows", "45 rows", "63 rows"])
@pytest.mark.parametrize("tree", [True, False], ids=["tree", "chain"])
def test_every_variant_on_a_ragged_batch(tree, heads, fp8_scale, dtype):
    """Blocks hold one, two or three groups of rows, and each number has code of its own."""
    case = make_case("cpu", [0, 11, 150, 32], 9, heads, dtype=dtype, fp8_scale=fp8_scale)
    dataclasses.replace(case, mask=case.mask if tree else None).check()


@each_pool
@pytest.mark.parametrize("heads", [1, 3, 5])
def test_a_block_that_changes_request_and_laps_its_ring(heads, fp8_scale):
    case = make_case("cpu", [0, 300, 7, 0, 240, 23], 9, heads, fp8_scale=fp8_scale)
    plan = plan_for(case, partitions=3)
    # The middle partition ends one request and starts another, so it holds two partial outputs.
    middle = pieces_by_partition(plan)[1]
    assert len(middle) > 2 and middle[0].partial >= 0 and middle[-1].partial >= 0
    case.check(case.run(plan=plan))


# Up to 8 splits take `merge_few`, in three sizes. More take `merge_many`, where 2 to 32 threads
# share a column, and go round again after 256 splits.
@each_dtype
@pytest.mark.parametrize("splits", [1, 2, 3, 4, 5, 8, 9, 17, 33, 65, 129, 257])
def test_splits_merge_into_the_whole(splits, dtype):
    nodes, heads = (3, 3) if splits < 30 else (2, 1)
    case = make_case("cpu", [0, splits * TILE_KEYS - nodes - 4], nodes, heads, dtype=dtype)
    plan = plan_for(case, partitions=splits + 2)
    assert splits_by_request(plan) == [1, splits]
    out, lse = case.run(plan=plan, return_lse=True)
    case.check(out)
    assert torch.allclose(lse, reference.attend(**vars(case))[1], atol=0.01)


@each_pool
@pytest.mark.parametrize("tree", [True, False], ids=["tree", "chain"])
@pytest.mark.parametrize(("nodes", "splits"), [(40, 3), (140, 10)])
def test_cuts_among_the_nodes_leave_pieces_that_a_row_cannot_see(nodes, splits, tree, fp8_scale):
    case = make_case("cpu", [5], nodes, heads=1, fp8_scale=fp8_scale)
    case = dataclasses.replace(case, mask=case.mask if tree else None)
    plan = plan_for(case, partitions=splits)
    assert splits_by_request(plan) == [splits]
    case.check(case.run(plan=plan))


def test_one_plan_serves_every_layer():
    layers = [make_case("cpu", [200, 0, 40], seed=seed) for seed in range(2)]
    plan = ops.plan_verify(layers[0].slots, layers[0].prefix_lens, nodes=5, heads=8)
    assert max(splits_by_request(plan)) > 1
    for layer in layers:
        layer.check(layer.run(plan=plan))


def test_an_fp8_pool_takes_mma_whatever_its_plan_says():
    case = make_case("cpu", [40], fp8_scale=0.25)
    case.check(case.run(plan=dataclasses.replace(plan_for(case, partitions=1), on_wgmma=True)))
