"""`ops.verify_gqa` against float64: its kernel's source in the simulator, and on a GPU."""

import random

import pytest
import torch

from sglang_ddtree import ops
from sglang_ddtree.ops import device as devices
from sglang_ddtree.ops import gqa_reference
from tests.ops.test_tree import device, kernel_device  # noqa: F401
from tests.support.cases import FORKED, FP8, JUNK_SLOT, TOLERANCE, random_parents, tree_mask

# ruff: noqa: F811

BF16, FP16 = torch.bfloat16, torch.float16


def make_case(where, prefixes, nodes=5, heads=4, kv_heads=2, dim=64, dtype=BF16, fp8=False, **rest):
    """Slots are scattered, and whatever must not be read is poisoned."""
    generator, rng = torch.Generator().manual_seed(0), random.Random(0)
    draw = lambda *shape: torch.randn(shape, generator=generator)  # noqa: E731
    counts = [prefix + nodes for prefix in prefixes]
    *own, unused = torch.randperm(sum(counts) + 9, generator=generator).split([*counts, 9])
    slots = torch.full((len(prefixes), max(counts) + 3), JUNK_SLOT, dtype=torch.int32)
    for row, live in zip(slots, own, strict=True):
        row[: len(live)] = live
    pools = draw(2, sum(counts) + 9, kv_heads, dim)
    pools[:, unused] = torch.nan
    k_pool, v_pool = pools.to(where, FP8 if fp8 else dtype)
    packed = draw(len(prefixes), nodes, heads + 2 * kv_heads, dim).to(where, dtype)  # q, k and v
    masks = [tree_mask(random_parents(nodes, rng)) for _ in prefixes]
    return {
        **{"q": packed[:, :, :heads], "k_pool": k_pool, "v_pool": v_pool, "slots": slots.to(where)},
        **{"prefix_lens": torch.tensor(prefixes).to(where), "mask": torch.stack(masks).to(where)},
        **{"sm_scale": 2 * dim**-0.5, "k_scale": 0.5 if fp8 else 1, "v_scale": 3.0 if fp8 else 1},
        **rest,
    }


def check(case):
    """Holds each head of each node to the tolerance, so that one bad row cannot hide."""
    q, scales = case["q"], (case["sm_scale"] * case["k_scale"], case["v_scale"])
    pools, extras = (case["k_pool"], case["v_pool"]), map(case.get, ("window", "sinks"))
    layout = (case[name] for name in ("slots", "prefix_lens", "mask"))
    exact, exact_lse = gqa_reference.attend(
        q.double(), gqa_reference.GqaLayer(*pools, *scales, *extras), *layout
    )
    out, lse = ops.verify_gqa(**case, out=q.new_full(q.shape, torch.nan), return_lse=True)
    error = (out - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)
    assert error.max() < TOLERANCE[q.dtype]
    torch.testing.assert_close(lse.double(), exact_lse, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_variant_goes_round_its_stages(kernel_device, dim, dtype, fp8):
    prefixes = [0, 900 * 64 // min(dim, 192)]
    check(make_case(kernel_device, prefixes, 7, 6, 2, dim, dtype, fp8))


@pytest.mark.parametrize(
    ("nodes", "heads", "kv_heads"),
    [(1, 1, 1), (1, 8, 8), (3, 14, 2), (8, 8, 1), (17, 8, 1), (33, 16, 2), (70, 3, 3), (2, 71, 1)],
)
def test_any_group_and_any_number_of_rows(kernel_device, nodes, heads, kv_heads):
    check(make_case(kernel_device, [70, 1], nodes, heads, kv_heads))


@pytest.mark.parametrize("sm_count", [1, 2, 3, 7, 13, 40])
def test_any_number_of_splits(kernel_device, sm_count):
    """Three rows of eight columns leave the combine's last pass short."""
    sinks = torch.tensor([0.0, 9, -3], device=kernel_device)
    case = make_case(kernel_device, [2600, 0, 31, 200], 1, 3, 1, sinks=sinks)
    with devices.changed(case["q"].device, sm_count=sm_count):
        check(case)


@pytest.mark.parametrize("window", [0, 2, 33, 70, 5000])
@pytest.mark.parametrize("kind", ["tree", "chain", "block"])
def test_a_window_is_measured_from_a_nodes_depth(kernel_device, kind, window):
    case = make_case(kernel_device, [0, 1, 63, 300], nodes=19, window=window)
    masks = {"tree": case["mask"], "chain": None, "block": torch.ones_like(case["mask"])}
    check(case | {"mask": masks[kind]})


def test_a_window_reads_no_slot_before_it(kernel_device):
    case = make_case(kernel_device, [300], window=40)
    expected = ops.verify_gqa(**case)
    case["slots"][0, :260] = JUNK_SLOT
    assert torch.equal(ops.verify_gqa(**case), expected)


@pytest.mark.parametrize("window", [None, 1, 6])
def test_each_node_gets_plain_attention_over_its_own_path(device, window):
    case = make_case(device, [20], mask=tree_mask(FORKED)[None].to(device), window=window)
    out = ops.verify_gqa(**case)
    for node, sees in enumerate(case["mask"][0]):
        path = torch.cat([case["slots"][0, :20], case["slots"][0, 20:25][sees]]).long()
        path = path if window is None else path[-window - 1 :]
        parts = case["q"][0, node : node + 1], case["k_pool"][path], case["v_pool"][path]
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(part.double().transpose(0, 1) for part in parts),
            scale=case["sm_scale"],
            enable_gqa=True,
        )
        torch.testing.assert_close(out[0, node].double(), expected[:, 0], atol=2e-2, rtol=2e-2)


def test_a_node_never_affects_those_that_cannot_see_it(device):
    case = make_case(device, [75], mask=tree_mask(FORKED)[None].to(device))
    before, slot = ops.verify_gqa(**case), case["slots"][0, 76]
    case["k_pool"][slot] *= 100
    case["v_pool"][slot] *= 100
    assert (ops.verify_gqa(**case) == before)[0].flatten(1).all(1).tolist() == [1, 0, 1, 0, 1]


def test_a_node_that_sees_nothing_gets_zeros(device):
    case = make_case(device, [0], nodes=80)
    case["mask"][0, 2] = False
    out, lse = ops.verify_gqa(**case, return_lse=True)
    assert not out[0, 2].any() and (lse[0, 2] == -torch.inf).all()
    check(case)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("slope", [-1, 1])
def test_scores_that_climb_or_fall_by_hundreds(kernel_device, slope, dtype):
    case = make_case(kernel_device, [700], dtype=dtype)
    case["q"][..., 0] = 8
    ramp = torch.linspace(-100, 100, 705, device=kernel_device).to(dtype)
    case["k_pool"][case["slots"][0, :705].long(), :, 0] = slope * ramp[:, None]
    check(case)


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_bf16_queries_outside_fp16_range_over_fp8(kernel_device, factor):
    case = make_case(kernel_device, [50], fp8=True)
    check(case | {"q": case["q"] * factor, "sm_scale": 0.2 / factor})


@pytest.mark.parametrize("sm_scale", [0.0, -0.2])
def test_softmax_scales_that_are_not_positive(kernel_device, sm_scale):
    check(make_case(kernel_device, [50], sm_scale=sm_scale))


def test_other_layouts_and_a_plan_give_the_same_bits(device):
    case = make_case(device, [150, 3], fp8=True)
    expected = ops.verify_gqa(**case)
    by_head = case["k_pool"].transpose(0, 1).contiguous().transpose(0, 1)
    plan = ops.plan_gqa(case["slots"], case["prefix_lens"], 5, 4, 2, 64)
    for change in (
        {"k_pool": by_head, "plan": plan},
        {"slots": case["slots"].long().T.contiguous().T, "prefix_lens": case["prefix_lens"].int()},
        {"q": case["q"].mT.contiguous().mT},
    ):
        assert torch.equal(ops.verify_gqa(**case | change), expected)
    empty = {name: case[name][:0] for name in ("q", "slots", "prefix_lens", "mask")}
    assert ops.verify_gqa(**case | empty).shape == (0, 5, 4, 64)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("slots", (1, 7), -1),
        ("slots", (1, 90), 10**6),
        ("prefix_lens", 1, 999),
        ("prefix_lens", 1, -1),
    ],
)
def test_values_out_of_range_spoil_only_their_own_request(kernel_device, name, index, value, fp8):
    case = make_case(kernel_device, [40, 100, 40], fp8=fp8)
    case[name][index] = value
    out = ops.verify_gqa(**case)
    assert out[1].isnan().all() and out[::2].isfinite().all()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q[:, :, :3], "3 query heads cannot share 2 KV heads"),
        ("v_pool", lambda pool: pool[1:], "v_pool must have shape"),
        ("v_pool", lambda pool: pool.to(FP8), "v_pool must be torch.bfloat16"),
        ("window", lambda _: -1, "window must be None or a whole number"),
        ("v_scale", lambda _: 0, "v_scale must be positive"),
        ("sinks", lambda _: torch.zeros(2), r"sinks must have shape \[4\]"),
    ],
)
def test_bad_arguments_are_named(device, name, spoil, message):
    case = make_case(device, [20])
    with pytest.raises(ValueError, match=message):
        ops.verify_gqa(**case | {name: spoil(case.get(name))})


def test_what_only_the_kernel_refuses(kernel_device):
    with pytest.raises(ValueError, match="one of .64, 128, 256., not 80"):
        ops.verify_gqa(**make_case(kernel_device, [20], dim=80))
    case = make_case(kernel_device, [20])
    plan = ops.plan_gqa(case["slots"], case["prefix_lens"], 5, 4, 2, 64, window=8)
    with pytest.raises(ValueError, match="plan was made for"):
        ops.verify_gqa(**case, plan=plan)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 2047])
@pytest.mark.parametrize("shape", [(33, 16, 2, 256), (8, 32, 8, 128), (8, 8, 1, 128)])
def test_one_graph_serves_every_length(shape, window):
    case, graph = make_case("cuda", [131_072], *shape, window=window), torch.cuda.CUDAGraph()
    ops.verify_gqa(**case)
    with torch.cuda.graph(graph):
        found = ops.verify_gqa(**case)
    for prefix in (0, 2047, 131_072):
        case["prefix_lens"].fill_(prefix)
        graph.replay()
        assert torch.equal(found, ops.verify_gqa(**case))
        check(case)
