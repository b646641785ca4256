"""Defragmentation: its plans, its kernels, SGLang's real pool under it, and the real server."""

import json
import re
import sys

import numpy as np
import pytest
import torch

from bench import soak
from bench.lib import defrag_plugin
from bench.lib.defrag_plugin import KEY
from sglang_ddtree.defrag import layout, prevention
from sglang_ddtree.defrag.moves import Moves
from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.ops import slot_lists
from sglang_ddtree.ops.kv_move import MOST_MOVES, KvLayers
from tests.ops.test_tree import device  # noqa: F401  (the reference, the simulated kernels, the GPU)
from tests.support import warm
from tests.support.answers import GREEDY, assert_no_slot_is_lost, prompt_of
from tests.support.cases import FP8
from tests.support.rigging import AS_DRAFTED
from tests.support.servers import assert_greedy, generate, on, switching
from tests.support.setup import ON_GPU
from tests.support.setups import SETUPS

RUN = 64


def survey_of(*stretches, parents=None):
    lengths = np.array([len(pages) for pages in stretches])
    parents = np.full(len(lengths), -1) if parents is None else np.array(parents)
    return layout.Survey(np.concatenate(stretches).astype(np.int32), lengths, parents)


def after(plan, pages, pool_pages):
    new_pages = np.arange(pool_pages + 1)
    new_pages[plan.sources] = plan.targets
    return new_pages[pages]


def test_short_nodes_are_laid_behind_their_parents():
    pages = 1 + np.random.default_rng(0).permutation(120)
    leaf, root, twig, middle = np.split(pages, [30, 70, 75])
    plan = layout.plan(survey_of(leaf, root, twig, middle, parents=[3, -1, 1, 1]), 120, RUN)
    assert plan.share_before == 0
    assert (np.diff(after(plan, np.concatenate([root, middle, leaf]), 120)) == 1).all()


def test_long_runs_stay_and_a_tidy_pool_is_left_alone():
    tidy, interleaved = np.arange(501, 1001), [np.arange(first, 401, 2) for first in (1, 2)]
    plan = layout.plan(survey_of(tidy, *interleaved), 1000, RUN)
    assert plan.share_before == 5 / 9 and not np.isin(tidy, plan.sources).any()
    repaired = survey_of(*(after(plan, pages, 1000) for pages in (tidy, *interleaved)))
    again = layout.plan(repaired, 1000, RUN)
    assert (again.share_before, len(again.sources)) == (1, 0)


def test_runs_move_too_when_the_gaps_between_them_are_short():
    blocks = np.arange(1, 2001).reshape(20, 100)
    stretches = [*blocks[:, :70], blocks[:, 70:].ravel()]
    plan = layout.plan(survey_of(*stretches), 2000, RUN)
    repaired = survey_of(*(after(plan, pages, 2000) for pages in stretches))
    assert (plan.share_before, layout.plan(repaired, 2000, RUN).share_before) == (0.7, 1)


def test_a_page_with_two_owners_is_never_planned_for():
    with pytest.raises(ValueError, match="own one page"):
        layout.plan(survey_of([1, 3], [2, 3]), 4, RUN)


@pytest.mark.parametrize("seed", range(20))
def test_every_slice_is_a_permutation_and_together_they_make_the_plan(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 101)
    sources = 1 + rng.permutation(100)[:count]
    targets = np.roll(sources, 1) if seed % 2 else 1 + rng.permutation(100)[:count]
    moves, contents = Moves(layout.Plan(0, sources, targets), 100), np.arange(101)
    while moves:
        old, new = moves.take(most_pages=8)
        assert len(old) <= 8 and sorted(old) == sorted(set(new))
        contents[new] = contents[old]
    assert (contents[targets] == sources).all()


@pytest.mark.parametrize("count", [1, 65, MOST_MOVES])
def test_rows_trade_places_in_every_buffer(device, count):  # noqa: F811
    shapes = [((1, 576), torch.bfloat16), ((1, 576), FP8), ((2, 12), torch.float16)]
    pools = [torch.randn(1100, *row).to(device, dtype) for row, dtype in shapes]
    before = [pool.view(torch.uint8).cpu().clone() for pool in pools]
    sources = torch.randperm(1100)[:count]
    targets = sources.roll(1) if count > 1 else (sources + 1) % 1100
    moves = torch.stack([sources, targets]).int().to(device)
    KvLayers(pools).permute(moves)
    for pool, old in zip(pools, before, strict=True):
        assert torch.equal(pool.view(torch.uint8).cpu(), old.index_copy(0, targets, old[sources]))
    KvLayers(pools).permute(moves, backward=True)
    assert count == 1 or torch.equal(pools[1].view(torch.uint8).cpu(), before[1])


@pytest.mark.parametrize("boundary", [1_864_135, 3_728_270])
def test_rows_trade_places_past_32_bit_offsets(device, boundary):  # noqa: F811
    pool = torch.empty(3_728_280, 576, dtype=torch.bfloat16, device=device)  # mostly untouched
    slots = torch.tensor([5, boundary - 1, boundary, boundary + 1], device=device)
    pool[slots] = torch.arange(4, dtype=pool.dtype, device=device)[:, None]
    KvLayers([pool]).permute(torch.stack([slots, slots.roll(1)]).int())
    assert pool[slots].tolist() == [[value] * 576 for value in (1, 2, 3, 0)]


def test_lists_of_either_width_are_read_and_renumbered(device):  # noqa: F811
    slots = torch.tensor([8, 9, 10, 11, 4, 5], dtype=torch.int32, device=device)
    lists = [slots[:0], slots, torch.arange(12, 600, device=device), slots.new_tensor([3, -1, 150])]
    table = np.array([slot_lists.row_for(*pair) for pair in zip(lists, (4, 4, 4, 1), strict=True)])
    assert slot_lists.read_pages(table[:3], slots.device).tolist() == [2, 1, *range(3, 150)]
    slot_lists.renumber(table, torch.arange(149, -1, -1, dtype=torch.int32, device=device))
    assert slots.tolist() == [588, 589, 590, 591, 592, 593]
    assert lists[2].view(-1, 4).flip(0).flatten().tolist() == list(range(588))
    assert lists[3].tolist() == [146, -1, 150]


def test_slots_that_were_freed_apart_are_handed_out_together():
    from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator

    allocator = TokenToKVPoolAllocator(12, torch.bfloat16, "cpu", None, False)
    prevention.keep_free_pages_sorted(allocator)
    taken = allocator.alloc(10)
    allocator.free(taken[1::2])
    allocator.free(taken[2::2])
    assert allocator.alloc(6).tolist() + allocator.alloc(5).tolist() == list(range(2, 13))


@pytest.fixture(scope="module")
def probed():
    done = warm.run([sys.executable, "-m", "tests.support.pool_probe", "2"])
    assert done.returncode == 0, done.stderr[-3000:]
    errors = set(re.findall(r"and lost nothing: (\w+)", done.stderr))
    assert errors == {"ZeroDivisionError"}  # the injected one
    return json.loads(done.stdout.splitlines()[-1])


def test_sglangs_pool_never_loses_doubles_or_changes_a_row(probed):
    """The probe checks that after every action. Here, that its runs were hard enough."""
    for run in probed["runs"]:
        assert run["rows_moved"] > 4096 and run["failures"] > 0 and run["least_free"] < 64


def test_a_repair_makes_long_runs_and_the_same_ones_every_time(probed):
    first, again, with_prevention = probed["shares"]
    assert first["churned"] < 0.3 and first["repaired"] >= 0.9
    assert first == again
    assert with_prevention["half full"] > first["half full"] + 0.1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--enable-hierarchical-cache", r"the hierarchical cache \(--enable-hierarchical-cache\)"),
        ("--disaggregation-mode decode", "disaggregation"),
        ("--pp-size 2", "pipeline parallelism"),
        ("--enable-return-routed-experts", "returning routed experts"),
        ("--page-size 1024", "--page-size 1024"),
        ("--attention-backend torch_native", "other attention backends"),
    ],
)
def test_refusals_name_the_cause(resolve, flags, cause):
    with pytest.raises(UnsupportedError, match=f"(?s){cause}.*Or add: .*--ddtree-defrag off"):
        resolve(f"--ddtree-defrag auto {flags}")


def test_the_rust_radix_core_is_refused_if_it_was_asked_for(resolve, monkeypatch):
    monkeypatch.setenv("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "rust")
    resolve("--ddtree-defrag off")
    with pytest.raises(UnsupportedError, match="the rust radix core.*Unset SGLANG_UNIFIED"):
        resolve("--ddtree-defrag auto")


def steer(served, mode):
    """This also ends any pause of the drafter's."""
    generate(served, [([9], {**GREEDY, "max_new_tokens": 9, "custom_params": {KEY: mode}})])
    assert_no_slot_is_lost(served)


def conversation(served, mode, pauses=True):
    """Each turn finds the last in the cache. Then two long prompts come at once, in chunks."""
    is_small = served.name == "ddtree-small-pool"
    rigged = switching(served) if served.setup.governed and pauses else {}
    rigged |= {"ddtree_steps": not ON_GPU, **AS_DRAFTED}
    # A move cuts EAGLE's backlog short, and in bf16 a shorter pass may round its drafts otherwise.
    rigged[defrag_plugin.SETTLES] = ON_GPU and pauses and served.setup.config == "demo-eagle3"
    params = {**GREEDY, "max_new_tokens": 14, "custom_params": {KEY: mode, **rigged}}
    steer(served, defrag_plugin.HOLD)
    prompt, turns, drafts = prompt_of(24 if is_small else 140), [], []
    for _ in range(3):
        (reply,) = generate(served, [(prompt, params)])
        turns.append((reply.tokens, reply.meta["cached_tokens"], reply.meta.get("spec_verify_ct")))
        for step in filter(None, reply.meta.get("ddtree_steps", [])):
            drafts += step["probabilities"][:4]
        prompt = prompt + reply.tokens + prompt_of(3)
    prompts = [prompt_of(30 if is_small else 200, start) for start in (0, 300)]
    replies = generate(
        served, [(prompts[0], params), (prompts[1], {**params, "custom_params": {}})]
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(served, prompt, reply.tokens)
    return turns, drafts


@on(*(name for name, setup in SETUPS.items() if setup.defrags))
def test_moving_rows_every_few_steps_changes_no_answer_cache_hit_or_draft(served):
    def moved():
        return served.server.info()["defrag"]["rows_moved"]

    steer(served, defrag_plugin.HOLD)
    before = moved()
    still, drafts = conversation(served, defrag_plugin.HOLD)
    assert moved() == before and all(cached for _, cached, _ in still[1:])
    assert conversation(served, defrag_plugin.STIR) == (still, pytest.approx(drafts, rel=1e-3))
    state = served.server.info()["defrag"]
    assert state["rows_moved"] > before + 500 and state["repairs"] >= 4 and state["failures"] == 0
    if "--tp-size" in served.setup.flags:
        first, second = served.server.info()["slots_by_rank"]
        assert first == second
    assert "selects SGLang's Python radix core" in served.server.log()
    steer(served, defrag_plugin.AUTO)
    if "--enable-metrics" in served.setup.flags:
        metrics = served.server.call("/metrics")
        shown = dict(re.findall(r"^sglang:ddtree_defrag_(\w+)\S* (\S+)$", metrics, re.MULTILINE))
        assert float(shown["rows_moved_total"]) == moved()
        assert float(shown["seconds_total"]) > 0 and float(shown["fragmentation"]) == 0


@pytest.mark.gpu
@on("eagle3-tree", "eagle3-paged-tree")
def test_moving_rows_changes_nothing_for_an_eagle_drafter_that_never_pauses(served):
    still = conversation(served, defrag_plugin.HOLD, pauses=False)
    before = served.server.info()["defrag"]["rows_moved"]
    assert conversation(served, defrag_plugin.STIR, pauses=False) == still
    assert served.server.info()["defrag"]["rows_moved"] > before + 500
    steer(served, defrag_plugin.AUTO)


@on("dflash")
def test_a_short_soak_finds_no_fault(served):
    found = soak.run(served.server, requests=200 if ON_GPU else 30, users=6, seed=1)
    # In so few requests, the server is still warming up.
    assert [fault for fault in found["faults"] if "memory grew" not in fault] == []
    assert len(found["sent"]) >= 8 and found["seen"]["tokens"] > 300
