"""What only the CUDA kernel can get wrong: graphs, long prefixes, large offsets, races."""

import itertools
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from sglang_ddtree import ops
from sglang_ddtree.measure import expert_problem
from sglang_ddtree.ops import compiler, device, experts, gqa, slot_lists
from sglang_ddtree.ops import plan as planning
from sglang_ddtree.ops.kv_move import KvLayers
from tests.ops import test_copying, test_delta, test_fused, test_gqa, test_prefill
from tests.support.cases import make_case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("fp8_scale", [None, 0.25])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_longest_prefix_beside_short_ones(kernel_path, dtype, fp8_scale):
    make_case("cuda", [3, 262_144, 0, 5000], 9, dtype=dtype, fp8_scale=fp8_scale).check()


@pytest.mark.parametrize(
    ("prefixes", "nodes", "heads"),
    [([262_144], 1, 8), ([3000, 0], 257, 128), ([9000] * 3, 65, 64), ([37] * 1000, 1, 8)],
)
def test_extreme_shapes(kernel_path, prefixes, nodes, heads):
    make_case("cuda", prefixes, nodes, heads).check()


@pytest.mark.parametrize("sm_count", [1, 7, 188, 400])
def test_other_sm_counts(kernel_path, sm_count):
    """188 is the RTX PRO 6000's. Past 256 splits, the combine step loops."""
    with device.changed(torch.device("cuda", 0), sm_count=sm_count):
        for options in ({}, {"page_size": 64}, {"fp8_scale": 0.25}):
            make_case("cuda", [40_000], nodes=1, **options).check()
            make_case("cuda", [100, 20_000, 0, 999], nodes=33, **options).check()


@pytest.mark.parametrize("fp8_scale", [None, 0.25])
def test_one_graph_replays_other_lengths_and_trees(kernel_path, fp8_scale):
    sizes = {"nodes": 9, "width": 131_100, "pool_rows": 140_000, "fp8_scale": fp8_scale}
    live = make_case("cuda", [1, 1, 1, 1], parents=list(range(-1, 8)), **sizes)
    out = live.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan = ops.plan_verify(live.slots, live.prefix_lens, nodes=9, heads=8)
        live.run(plan=plan, out=out)

    rng = random.Random(0)
    lengths = [[7, 7, 7, 0], [256, 0, 0, 0], [0, 131_072, 256, 1], [0, 0, 0, 0]]
    lengths += [[rng.randrange(30_000) for _ in range(4)] for _ in range(4)]
    for seed, prefixes in enumerate(lengths):
        fresh = make_case("cuda", prefixes, seed=seed, **sizes)
        for name in ("q", "kv_pool", "slots", "prefix_lens", "mask"):
            getattr(live, name).copy_(getattr(fresh, name))
        for stale in (out, plan.partial_out.view(out.dtype), plan.partial_lse):
            stale.fill_(torch.nan)
        graph.replay()
        fresh.check(out)


@pytest.mark.parametrize("fp8_scale", [None, 0.25])
@pytest.mark.parametrize("boundary", [2**31 // 1152, 2**31 // 576])
def test_slots_whose_offsets_pass_32_bits(kernel_path, boundary, fp8_scale):
    case = make_case("cuda", [11], fp8_scale=fp8_scale, page_size=16)
    expected = case.run()
    pool = torch.empty(boundary + 100, 576, dtype=case.kv_pool.dtype, device="cuda")
    pool[boundary - 8 :][: len(case.kv_pool)] = case.kv_pool
    assert torch.equal(case.run(kv_pool=pool, slots=case.slots[:, :16] + boundary - 8), expected)


def test_repeated_calls_give_the_same_bits_and_never_wait(kernel_path):
    case = make_case("cuda", [30_000, 17, 4000], nodes=33, page_size=13)
    first = case.run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [case.run() for _ in range(50)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(out, first) for out in later)


def test_refusals_that_only_apply_on_a_gpu():
    case = make_case("cuda", [20])
    with pytest.raises(ValueError, match="plan was made for"):
        case.run(plan=ops.plan_verify(case.slots, case.prefix_lens, nodes=4, heads=8))
    with pytest.raises(ValueError, match="kv_pool's rows must be contiguous"):
        case.run(kv_pool=case.kv_pool.T.contiguous().T)
    with pytest.raises(ValueError, match="not torch.float32"):
        case.run(q=case.q.float(), kv_pool=case.kv_pool.float())


def sanitizer_workload(tool):
    """Every variant and row-group count, with split, whole and chained pieces and a full ring.
    Then the prefill, GQA, delta-net, tree, copying, defragmentation, expert and fused kernels."""
    variants = [(None, False), (0.25, False)]
    if device.gpu(torch.device("cuda", 0)).arch == compiler.WGMMA_ARCH:
        variants.append((None, True))
    for dtype, (fp8_scale, on_wgmma), (nodes, heads) in itertools.product(
        (torch.bfloat16, torch.float16), variants, ((1, 8), (9, 8), (7, 3))
    ):
        options = {"dtype": dtype, "fp8_scale": fp8_scale, "page_size": 13}
        case = make_case("cuda", [0, 700, 63, 1], nodes, heads, **options)
        for partitions in (3, 20):
            shape = (4, nodes, heads, case.slots.shape[1])
            plan = planning.allocate_plan(shape, partitions, "cuda", on_wgmma)
            planning.fill_plan(plan, case.prefix_lens, min_partition_keys=16)
            case.check(case.run(plan=plan, return_lse=True)[0])
    for dtype, pool_dtype in test_prefill.DTYPES:
        test_prefill.check_kernels_alone("cuda", dtype, pool_dtype)
        if tool != "racecheck":  # which fails at the 16-bit matrix product that makes the inputs
            test_prefill.check(test_prefill.RAGGED, "cuda", dtype, pool_dtype, chunk_keys=600)
    for dim, fp8, nodes in itertools.product(gqa.HEAD_DIMS, (False, True), (1, 33)):
        window = 100 if fp8 else None
        ops.verify_gqa(
            **test_gqa.make_case("cuda", [0, 2000, 63], nodes, 8, 2, dim, fp8=fp8, window=window)
        )
    for nodes in (1, 9, 18, 65):
        test_delta.verify_and_commit("cuda", nodes)
    for vocab, budget in ((5, 7), (9001, 32), (163_840, 256)):
        logits = torch.randn(2, 7, vocab, dtype=torch.bfloat16, device="cuda")
        tree = ops.build_tree(logits, torch.zeros(2, dtype=torch.int64, device="cuda"), budget)
        accepted = ops.accept_tree(tree, tree.tokens[:, 2:3].expand_as(tree.tokens))
        slots = torch.arange(tree.tokens.numel(), device="cuda").view_as(tree.tokens)
        pool = logits.new_zeros(slots.numel(), 576)
        KvLayers([pool]).move_accepted(slots, accepted.path)
        KvLayers([pool, pool[:, :40].clone()]).permute(
            torch.stack([slots[0], slots[0].flip(0)]).int()
        )
        table = np.array([slot_lists.row_for(row, 3) for row in slots])
        slot_lists.renumber(table, slot_lists.read_pages(table, slots.device))
        copier, rows, ends = test_copying.copier_of([[0], [0, 1, 2] * 700 + [0]], "cuda")
        grafted = copier.graft(rows, ends, tree, budget + 1)
        copier.learn(grafted, ops.accept_tree(grafted.tree, grafted.tree.tokens.roll(-1, 1)))
    where = torch.device("cuda", 0)
    layer, scratch = expert_problem.random_experts(24, 448, 192, where), experts.Workspace(where)
    for tokens in (1, 9, 40):
        x, ids, weights = expert_problem.random_routes(tokens, 448, 24, 8, where)
        ids[:, 1], ids[:, 2], ids[0, 3] = -1, ids[:, 0], 24
        shared = experts.Shared(x[:, :288].contiguous(), x.new_ones(448, 288))
        experts.apply(layer, x, ids, weights, scratch, shared if tokens > 1 else None)
    test_fused.run_each_kernel(torch.device("cuda", 0))


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "clean"), [("memcheck", "0 errors"), ("racecheck", "0 hazards displayed")]
)
def test_sanitizer_is_clean(tool, clean):
    code = f"from {__name__} import sanitizer_workload; sanitizer_workload({tool!r})"
    options = [
        f"--tool={tool}",
        "--kernel-name=kns=ddtree",
        "--error-exitcode=1",
        "--print-limit=8",
    ]
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, "-Xfaulthandler", "-c", code],
        # Without torch's allocator, a read past a tensor is a read past an allocation.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"SUMMARY: {clean}" in done.stdout
