"""The fused kernels of a layer, in the simulator and on a GPU."""

import pytest
import torch

from sglang_ddtree import ops
from sglang_ddtree.measure.fused_problem import MOST_ERROR, FusedProblem, FusedShape
from sglang_ddtree.ops import device, fused, fused_reference, reference
from sglang_ddtree.ops.experts import error_of
from sglang_ddtree.ops.shards import Shard
from tests.ops.test_experts import where  # noqa: F401  (the simulator with 7 SMs, and the GPU)

# ruff: noqa: F811

FP8 = torch.float8_e4m3fn
NOISE = 1.05  # two ways to round equally often differ by this much on a few thousand values


def draw(where, *shape, scale=1.0):
    return (torch.randn(shape) * scale).bfloat16().to(where)


def assert_as_accurate(found, separate, exact):
    """As the kernels that round after each step, over all and in every token."""
    assert error_of(found.float(), exact) <= NOISE * error_of(separate.float(), exact)
    worst = max(map(error_of, separate.float(), exact))
    assert max(map(error_of, found.float(), exact)) <= 1.5 * worst


@pytest.mark.parametrize(
    ("tokens", "heads", "outputs", "inputs"),
    [
        (1, 8, 512, 128),
        (64, 2, 512, 128),
        (13, 1, 7168, 256),
        (13, 1, 7168, 1024),
        (9, 3, 70, 352),
        (33, 1, 48, 2048),
    ],
)
def test_products_and_their_sums(where, tokens, heads, outputs, inputs):
    torch.manual_seed(0)
    x, weights = draw(where, tokens, heads, inputs + 64), draw(where, heads, outputs, inputs)
    x, before = x[..., :inputs], draw(where, tokens, heads, outputs, scale=inputs**0.5)
    exact, separate = (fused_reference.project(own, weights) for own in (x.float(), x))
    assert_as_accurate(found := fused.project(x, weights), separate, exact)
    assert torch.equal(found, fused.project(x, weights, ahead=(before, weights)))
    assert_as_accurate(fused.project(x, weights, before.clone()), separate + before, exact + before)


@pytest.mark.parametrize(
    ("tokens", "heads", "rank", "pool_dtype", "shard"),
    [
        (4, 8, 1536, torch.bfloat16, Shard(1, 0)),
        (64, 1, 1536, FP8, Shard(1, 0)),
        (17, 32, 64, FP8, Shard(4, 3)),
        (11, 2, 352, torch.bfloat16, Shard(2, 0)),
    ],
)
def test_queries_and_stored_latents(where, tokens, heads, rank, pool_dtype, shard):
    torch.manual_seed(0)
    turns = torch.rand(300, 32) * 7
    angles = torch.cat([turns.cos(), turns.sin()], -1).to(where)
    weights = draw(where, heads * 192, rank, scale=rank**-0.5)
    layer = fused.Queries(draw(where, rank), draw(where, 512), 0.5, weights, angles)
    x, positions = draw(where, tokens, rank + 576, scale=3), torch.randint(300, (tokens,)).to(where)
    slots = (1 + torch.randperm(80 * shard.size - 1))[:tokens].to(where)
    slots[1] = 0
    pool = torch.full((80, 576), 5.0, device=where).to(pool_dtype)
    found = fused.project_and_store(x, layer, positions, pool, slots, shard)

    exact, separate = (
        fused_reference.queries_and_latents(own, layer, positions) for own in (x.float(), x)
    )
    assert_as_accurate(found, separate[0], exact[0])
    is_stored = (slots % shard.size == shard.rank) & (slots != 0)
    rows, stored = slots[is_stored] // shard.size, pool.float()
    assert_as_accurate(stored[rows], separate[1][is_stored].to(pool_dtype), exact[1][is_stored])
    stored[rows] = 5
    assert (stored == 5).all()


@pytest.mark.parametrize(
    ("prefixes", "nodes", "heads", "sms"),
    [([0], 1, 8, 188), ([2400], 2, 2, 188), ([0, 300, 5], 7, 3, 7), ([200], 17, 8, 7)],
)
def test_splits_are_merged_and_projected(where, prefixes, nodes, heads, sms):
    torch.manual_seed(0)
    batch, longest = len(prefixes), max(prefixes) + nodes
    q, pool = draw(where, batch, nodes, heads, 576), draw(where, longest, 576)
    slots, lens = torch.rand(batch, longest).argsort().to(where), torch.tensor(prefixes).to(where)
    w_vc, layout = draw(where, heads, 128, 512), (slots, lens, None, 0.1)
    with device.changed(where, sm_count=sms):
        plan = ops.plan_verify(slots, lens, nodes, heads)
        latents, lse = ops.verify_attention(
            q, pool, *layout, plan=plan, return_lse=True, combine=False
        )
        found = fused.combine_and_project(latents, lse, plan, w_vc)
        combined = ops.verify_attention(q, pool, *layout)
    exact, exact_lse = reference.attend(q.float(), pool.float(), *layout, 1.0)
    projected = (fused_reference.project(own.flatten(0, 1), w_vc) for own in (combined, exact))
    assert_as_accurate(found, *projected)
    assert torch.allclose(lse, exact_lse.float(), atol=1e-2)


def draw_router(where, experts, hidden, top_k, *rule):
    weights = draw(where, experts, hidden, scale=hidden**-0.5)
    return fused.Router(weights, torch.randn(experts).to(where) / 8 - 0.7, top_k, *rule)


def route(x, router, gate_up):
    routed = fused.route(x, router, gate_up, scratch := fused.allocate_scratch(gate_up))
    assert not scratch.any()
    return routed


@pytest.mark.parametrize(
    ("tokens", "hidden", "neurons", "shape"),
    [
        (4, 7168, 256, (384, 8)),  # Kimi's
        (64, 2080, 24, (256, 8, 8, 4, True, 2.5)),  # DeepSeek-V3's groups
        (9, 128, 128, (10, 10, 1, 1, False)),
    ],
)
def test_the_router_picks_the_references_experts(where, tokens, hidden, neurons, shape):
    torch.manual_seed(0)
    router = draw_router(where, shape[0], hidden, *shape[1:])
    x, gate_up = draw(where, tokens, hidden), draw(where, 2 * neurons, hidden, scale=hidden**-0.5)
    assert router.obstacle(gate_up) is None
    found = route(x, router, gate_up)
    exact, separate = (fused_reference.route(own, router, gate_up) for own in (x.float(), x))
    assert torch.equal(found.ids, exact.ids)
    assert torch.allclose(found.weights, exact.weights, rtol=1e-4)
    assert_as_accurate(found.activations, separate.activations, exact.activations)
    assert all(map(torch.equal, found, route(x, router, gate_up)))


@pytest.mark.parametrize("groups", [(1, 1), (2, 1)])
def test_ties_and_junk_in_padding_still_give_distinct_experts(where, groups):
    router = draw_router(where, 64, 64, 8, *groups)
    router.bias.zero_()
    x = draw(where, 4, 64)
    x[0], x[1], x[2] = 0, torch.nan, torch.inf
    found = route(x, router, gate_up := draw(where, 16, 64))
    assert found.ids[0].tolist() == [*range(8)]
    assert all(len(set(ids) & {*range(64)}) == 8 for ids in found.ids.tolist())
    assert torch.equal(found.ids[3:], route(x[3:], router, gate_up).ids)


def test_the_check_of_the_doctor_and_the_contest_sees_each_kernel(where, monkeypatch):
    problem, launch = FusedProblem(FusedShape(3, heads=2), where, layers=1), device.launch
    assert problem.error_of(problem.ours()) < MOST_ERROR
    for kernel, written in [("queries", -5), ("project", 2), ("values", -2), ("route", -3)]:

        def spoil_a_token(where, family, name, *arguments, kernel=kernel, written=written):
            launch(where, family, name, *arguments)
            if name == kernel:
                arguments[written][-1] += 1

        monkeypatch.setattr(device, "launch", spoil_a_token)
        assert not problem.error_of(problem.ours()) < MOST_ERROR, kernel


def test_what_the_kernels_cannot_read_is_named():
    cpu = torch.device("cpu")
    gate_up = draw(cpu, 16, 64)
    assert "float16" in fused.weights_obstacle(gate_up.half())
    assert "strides" in fused.weights_obstacle(draw(cpu, 64, 64).T)
    assert "of 512 experts" in draw_router(cpu, 512, 64, 8).obstacle(gate_up)
    assert "groups" in draw_router(cpu, 64, 64, 8, 4, 2).obstacle(gate_up)
    with pytest.raises(ValueError, match="from 1 to 64 tokens"):
        fused.project(draw(cpu, 65, 1, 64), gate_up[None])


def run_each_kernel(where):
    """For the sanitizers, at sizes that fill no tile. Their references compute in float32."""
    test_products_and_their_sums(where, 9, 3, 70, 352)
    test_queries_and_stored_latents(where, 11, 2, 352, FP8, Shard(2, 0))
    test_splits_are_merged_and_projected(where, [0, 300, 5], 7, 3, 7)
    test_the_router_picks_the_references_experts(where, 13, 2080, 24, (256, 8, 8, 4, True, 2.5))


def test_the_sanitizers_workload(where):
    run_each_kernel(where)
