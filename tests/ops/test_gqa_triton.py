"""The split-KV kernels in Triton against float64. A CPU runs them in its interpreter."""

import importlib
import json
import subprocess
import sys

import pytest
import torch

from sglang_ddtree.cli.build import SHARED_LIMIT
from sglang_ddtree.ops import gqa_kernels, gqa_reference, gqa_triton
from tests.support.cases import FP8, JUNK_SLOT
from tests.support.setup import ON_GPU

DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE, TOLERANCE = (torch.bfloat16, 1e-2) if ON_GPU else (torch.float16, 2e-3)


@pytest.fixture
def interpreted(monkeypatch):
    with monkeypatch.context() as patch:
        if not ON_GPU:
            patch.setenv("TRITON_INTERPRET", "1")
            for module in ("triton.language.standard", "triton.language", gqa_kernels.__name__):
                importlib.reload(importlib.import_module(module))
        yield


def inputs(prefixes, nodes=8, heads=8, kv_heads=1, dim=128, pool_dtype=DTYPE, **layer):
    """Slots are scattered, and whatever must not be read is poisoned."""
    generator = torch.Generator().manual_seed(0)
    draw = lambda *shape: torch.randn(shape, generator=generator)  # noqa: E731
    rows = sum(prefixes) + nodes * len(prefixes)
    order = iter(
        torch.randperm(rows + 9, generator=generator).split([*(p + nodes for p in prefixes), 9])
    )
    slots = torch.full((len(prefixes), max(prefixes) + nodes + 3), JUNK_SLOT, dtype=torch.int32)
    for row, prefix in zip(slots, prefixes, strict=True):
        row[: prefix + nodes] = next(order)
    pools, unused = draw(2, rows + 9, kv_heads, dim), next(order)
    pools[:, unused] = torch.nan
    packed = draw(len(prefixes), nodes, heads + 2 * kv_heads, dim).to(
        DEVICE, DTYPE
    )  # as q, k and v
    described = gqa_reference.GqaLayer(
        *pools.to(DEVICE, pool_dtype), sm_scale=2 * dim**-0.5, **layer
    )
    return packed[:, :, :heads], described, slots.to(DEVICE), torch.tensor(prefixes, device=DEVICE)


def block(case, is_causal):
    batch, nodes = case[0].shape[:2]
    mask = torch.ones(nodes, nodes, dtype=torch.bool, device=DEVICE)
    return (mask.tril() if is_causal else mask).expand(batch, -1, -1)


def error(found, expected):
    return ((found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def check(case, mask, nodes_per_depth=1, sm_count=188 if ON_GPU else 3):
    found = gqa_triton.attend(*case, mask, nodes_per_depth, sm_count)
    expected = gqa_reference.attend(case[0].double(), *case[1:], mask)[0]
    assert error(found, expected) < TOLERANCE


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("window", [None, 3, 70])
def test_a_block_over_a_ragged_batch(interpreted, is_causal, window):
    case = inputs([0, 1, 63, 300], window=window)
    check(case, block(case, is_causal))


@pytest.mark.parametrize("shape", [(3, 6, 2, 80), (16, 32, 8, 128), (1, 4, 4, 256), (12, 4, 2, 64)])
def test_other_groups_and_head_sizes(interpreted, shape):
    case = inputs([130], *shape)
    check(case, block(case, is_causal=True))


def test_more_splits_than_the_combine_takes_at_once(interpreted):
    case = inputs([2600], nodes=1, heads=1, dim=16)
    check(case, block(case, is_causal=True), sm_count=188)


def test_eagles_branches_have_their_window_by_depth(interpreted):
    case, branch = inputs([90, 5], nodes=12, window=20), torch.arange(12, device=DEVICE) % 4
    check(case, (branch[:, None] == branch).tril().expand(2, -1, -1), nodes_per_depth=4)


def test_an_fp8_pool_leaves_the_queries_their_precision(interpreted):
    """Rounding the queries to e4m3 would cost 4%."""
    case = inputs([200], pool_dtype=FP8, v_scale=0.5, sinks=torch.arange(8.0, device=DEVICE))
    check(case, block(case, is_causal=False))


def test_the_reference_is_torchs_own_attention():
    q, layer, slots, lens = case = inputs([40], heads=4, kv_heads=2, window=10)
    keys, values = (pool[slots[0, :48].long()].double() for pool in (layer.k_pool, layer.v_pool))
    ahead = torch.arange(40, 48, device=DEVICE)[:, None] - torch.arange(48, device=DEVICE)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(part.transpose(0, 1) for part in (q[0].double(), keys, values)),
        attn_mask=(ahead >= 0) & (ahead <= 10),
        scale=layer.sm_scale,
        enable_gqa=True,
    )
    found = gqa_reference.attend(q.double(), layer, slots, lens, block(case, is_causal=True))[0]
    torch.testing.assert_close(found[0], expected.transpose(0, 1))


def test_the_kernels_fit_sm120s_shared_memory():
    command = [sys.executable, "-m", "tests.support.gqa_probe"]
    sizes = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert len(sizes) == 4 and 16_384 < max(sizes) <= SHARED_LIMIT


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 2047])
def test_one_graph_serves_every_length_and_agrees_with_sglangs_unsplit_kernel(window):
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    q, layer, slots, lens = case = inputs([131_072], window=window)
    mask, graph = block(case, is_causal=window is not None), torch.cuda.CUDAGraph()
    gqa_triton.attend(*case, mask, 1, 188)
    lens.fill_(1)
    with torch.cuda.graph(graph):
        found = gqa_triton.attend(*case, mask, 1, 188)
    for prefix in (0, 2047, 131_072):
        lens.fill_(prefix)
        graph.replay()
        assert error(found, gqa_reference.attend(q.double(), *case[1:], mask)[0]) < TOLERANCE
    new, old = slots[0, prefix : prefix + 8].long(), slots[0, :prefix].long()[-(window or prefix) :]
    bounds = (torch.tensor([0, len(part)], device=DEVICE) for part in (new, old))
    unsplit, pools = torch.empty_like(found[0]), (layer.k_pool, layer.v_pool)
    extend_attention_fwd(
        *(q[0], *(pool[new] for pool in pools), unsplit, *pools, *bounds, old),
        *(None, window is not None, None, 8, 1.0, 1.0, layer.sm_scale),
        sliding_window_size=window or -1,
    )
    assert error(found[0], unsplit.double()) < TOLERANCE
