"""`ops.verify_attention`: its reference, its kernels, and those simulated on a CPU.

What only a GPU can show is in test_kernel.py.
"""

import dataclasses
import random
import subprocess
import sys

import pytest
import torch

from sglang_ddtree import ops
from sglang_ddtree.ops import attention
from sglang_ddtree.ops.tuning import MMA, WGMMA
from tests.support import simulation
from tests.support.cases import FORKED, make_case, on_kernel_path, tree_mask

_KERNELS = ["simulated", *(pytest.param(path, marks=pytest.mark.gpu) for path in (MMA, WGMMA))]


@pytest.fixture(params=["cpu", *_KERNELS])
def device(request, monkeypatch):
    if request.param in (MMA, WGMMA):
        with on_kernel_path(request.param):
            yield "cuda"
        return
    if request.param == "simulated":
        simulation.run_kernels_on_cpu(monkeypatch)
    yield "cpu"


def test_reference_equals_plain_attention_over_each_nodes_own_path():
    case = make_case("cpu", [3, 0], parents=FORKED, dtype=torch.float32, fp8_scale=0.25)
    expected = case.expected()
    paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]
    for request, prefix in enumerate([3, 0]):
        for node, path in enumerate(paths):
            seen = case.slots[request, [*range(prefix), *(prefix + step for step in path)]]
            latents = case.kv_pool.double()[seen] * 0.25
            plain = torch.nn.functional.scaled_dot_product_attention(
                case.q[request, node].double(), latents, latents[:, :512], scale=case.sm_scale
            )
            torch.testing.assert_close(expected[request, node], plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fp8_scale", [None, 0.25])
@pytest.mark.parametrize("nodes", [1, 3, 5, 9])
def test_every_variant_ignores_nan_in_unused_slots(device, dtype, fp8_scale, nodes):
    make_case(device, [0, 1, 16, 63, 65, 700], nodes, dtype=dtype, fp8_scale=fp8_scale).check()


@pytest.mark.parametrize(
    ("nodes", "heads"),
    [(1, 1), (1, 128), (2, 3), (7, 9), (17, 1), (33, 8), (3, 63), (65, 16), (257, 1), (257, 8)],
)
def test_shapes(device, nodes, heads):
    make_case(device, [130, 0, 47], nodes, heads).check()


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(device, seed):
    rng = random.Random(seed)
    longest = rng.choice([5, 100, 900])
    make_case(
        device,
        [rng.randrange(longest) for _ in range(rng.choice([1, 2, 7, 40]))],
        nodes=rng.randint(1, 20),
        heads=rng.randint(1, 12),
        dtype=rng.choice([torch.bfloat16, torch.float16]),
        fp8_scale=rng.choice([None, 0.03, 1.0]),
        page_size=rng.choice([1, 3, 16, 64]),
        seed=seed,
    ).check()


@pytest.mark.parametrize("prefix", [3, 1000])
@pytest.mark.parametrize("fp8_scale", [None, 0.25])
def test_a_node_never_affects_those_that_cannot_see_it(device, prefix, fp8_scale):
    case = make_case(device, [prefix], parents=FORKED, fp8_scale=fp8_scale)
    before = case.run()
    # Along node 3's first query, and large enough to become that row's maximum.
    case.kv_pool[case.slots[0, prefix + 1]] = (4 * case.q[0, 3, 0]).to(case.kv_pool.dtype)
    after = case.run()
    unchanged = [torch.equal(before[0, node], after[0, node]) for node in range(5)]
    assert unchanged == [True, False, True, False, True]


def test_no_mask_is_a_chain(device):
    case = make_case(device, [0, 40], nodes=19, parents=list(range(-1, 18)))
    assert torch.equal(case.run(mask=None), case.run())


def test_a_node_that_sees_nothing_gets_zeros(device):
    case = make_case(device, [0], nodes=200, heads=1)
    case.mask[0, 2] = False
    out = case.run()
    assert not out[0, 2].any()
    case.check(out)


@pytest.mark.parametrize("slope", [1, -1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_that_climb_or_fall_by_hundreds(device, slope, dtype):
    case = make_case(device, [1500], dtype=dtype)
    case.q[..., -1] = 8 * slope
    case.kv_pool[case.slots[0, :1505], -1] = torch.linspace(-200, 200, 1505).to(case.kv_pool)
    case.check()


@pytest.mark.parametrize("factor", [2.0**-30, 2.0**30])
def test_bf16_queries_outside_fp16_range_over_fp8(device, factor):
    case = make_case(device, [90], fp8_scale=0.5)
    dataclasses.replace(case, q=case.q * factor, sm_scale=case.sm_scale / factor).check()


@pytest.mark.parametrize("sm_scale", [-0.11, 0.0])
@pytest.mark.parametrize("fp8_scale", [None, 0.25])
def test_softmax_scales_that_are_not_positive(device, sm_scale, fp8_scale):
    dataclasses.replace(make_case(device, [0, 200], fp8_scale=fp8_scale), sm_scale=sm_scale).check()


@pytest.mark.parametrize("page_size", [8, 13, 1000])
def test_runs_of_slots_give_the_bits_of_scattered_ones(device, page_size):
    """On the wgmma path, eight consecutive slots take another kind of copy."""
    case = make_case(device, [900, 3, 260], nodes=9, page_size=page_size)
    case.check()
    new_slots = torch.randperm(len(case.kv_pool), generator=torch.Generator().manual_seed(0)).to(
        device
    )
    pool = torch.empty_like(case.kv_pool).index_copy_(0, new_slots, case.kv_pool)
    slots = new_slots[case.slots.clamp(max=len(pool) - 1)]
    assert torch.equal(case.run(kv_pool=pool, slots=slots), case.run())


@pytest.mark.parametrize("device", _KERNELS, indirect=True)
def test_a_plan_for_one_kind_of_pool_serves_the_other(device, monkeypatch):
    monkeypatch.setattr(attention, "plan_verify", lambda *_, **__: pytest.fail("planned again"))
    for fp8_scale in (None, 0.25):
        case = make_case(device, [700, 5], nodes=9, fp8_scale=fp8_scale)
        plan = ops.plan_verify(case.slots, case.prefix_lens, 9, 8, fp8_pool=fp8_scale is None)
        assert plan is not None
        case.check(case.run(plan=plan))


def test_the_reference_needs_no_plan():
    case = make_case("cpu", [7])
    assert ops.plan_verify(case.slots, case.prefix_lens, nodes=5, heads=8) is None


def test_other_layouts_give_the_same_bits(device):
    case = make_case(device, [70, 5], page_size=16)
    expected = case.run()
    heads_first = case.q[..., :512].permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    misaligned = torch.cat([case.q.new_zeros(1), case.q.flatten()])[1:].view_as(case.q)
    for options in [
        {"kv_pool": case.kv_pool[:, None]},
        {"kv_pool": torch.cat([case.kv_pool, case.kv_pool], dim=1)[:, 576:]},
        {"slots": case.slots.long(), "prefix_lens": case.prefix_lens.long()},
        {"slots": case.slots.T.contiguous().T},
        {"mask": case.mask.mT.contiguous().mT},
        {"q": heads_first, "q_rope": case.q[..., 512:]},
        {"q": misaligned},
        {"plan": ops.plan_verify(case.slots, case.prefix_lens, nodes=5, heads=8)},
    ]:
        assert torch.equal(case.run(**options), expected), list(options)


def test_an_empty_batch(device):
    case = make_case(device, [4])
    empty = {name: getattr(case, name)[:0] for name in ("q", "slots", "prefix_lens", "mask")}
    assert case.run(**empty).shape == (0, 5, 8, 512)


def test_float32_on_a_cpu():
    make_case("cpu", [9, 0], dtype=torch.float32).check()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q[..., :512], r"q must have shape \[B, N, H, 576\]"),
        ("q", lambda q: q.int(), "q must be torch.bfloat16"),
        ("q", lambda q: q[:, :, :0], "0 heads"),
        ("q", lambda q: q[:1], r"slots must have shape \[1, W\]"),
        ("kv_pool", lambda pool: pool.half(), "kv_pool must be torch.bfloat16 or"),
        ("kv_pool", lambda pool: pool.to(torch.float8_e5m2), "not torch.float8_e5m2"),
        ("kv_pool", lambda pool: pool[:, None].expand(-1, 2, -1), "kv_pool must have shape"),
        ("kv_pool", lambda pool: pool.to("meta"), "kv_pool on meta"),
        ("slots", lambda slots: slots[:, :4], "too few for 5 nodes"),
        ("slots", lambda slots: slots.float(), "slots must be torch.int32"),
        ("prefix_lens", lambda lens: lens[:1], r"prefix_lens must have shape \[2\]"),
        ("prefix_lens", lambda lens: lens.tolist(), "prefix_lens must be a torch tensor, not list"),
        ("kv_pool", lambda pool: None, "kv_pool must be a torch tensor"),
        ("mask", lambda mask: tree_mask(FORKED), r"mask must have shape \[2, 5, 5\]"),
        ("mask", lambda mask: mask.float(), "mask must be torch.bool"),
        ("sm_scale", lambda scale: float("nan"), "sm_scale must be finite"),
        ("kv_scale", lambda scale: 0.0, "kv_scale must be positive"),
        ("kv_scale", torch.tensor, "kv_scale must be a number"),
    ],
)
def test_bad_arguments_are_named(device, name, spoil, message):
    case = make_case(device, [6, 2])
    with pytest.raises(ValueError, match=message):
        case.run(**{name: spoil(getattr(case, name))})


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("prefix_lens", 1, -1, r"prefix_lens\[1\] is -1"),
        ("prefix_lens", 1, 2**30, r"prefix_lens\[1\] is 1073741824"),
        ("slots", (1, 150), -1, r"slots\[1\] holds -1"),
        ("slots", (1, 150), 2**30, r"slots\[1\] holds 1073741824"),
    ],
)
def test_values_out_of_range_are_never_silent(device, name, index, value, message):
    case = make_case(device, [20, 300, 20])
    expected = case.expected()
    getattr(case, name)[index] = value
    if not ops.device.has_kernels(case.q):
        with pytest.raises(ValueError, match=message):
            case.run()
    else:
        out = case.run()
        assert out[1].isnan().all()
        torch.testing.assert_close(out[::2].double(), expected[::2], atol=3e-2, rtol=1e-2)


def test_ops_does_not_import_sglang():
    code = "import sys, sglang_ddtree.ops; sys.exit('sglang' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
