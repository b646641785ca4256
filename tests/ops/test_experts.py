"""The kernel for INT4 experts, in the simulator and on a GPU."""

import random

import pytest
import torch

from sglang_ddtree.measure import expert_problem
from sglang_ddtree.ops import experts
from tests.support import simulation

ROUNDING = 4e-3  # of the activations, each expert's result and the sum, all to bf16


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    if request.param == "cuda":
        return torch.device("cuda", 0)
    simulation.run_kernels_on_cpu(monkeypatch, sm_count=7)
    return torch.device("cpu")


def run(layer, x, ids, weights, shared=None):
    scratch = experts.Workspace(x.device)
    scratch.partials.fill_(torch.nan)
    out = experts.apply(layer, x, ids, weights, scratch, shared)
    assert not scratch.arrivals.any()
    return out


def assert_right(layer, *inputs):
    expected, found = experts.reference(layer, *inputs), run(layer, *inputs)
    assert all(map(lambda a, b: (a - b).norm() <= 1.5 * ROUNDING * b.norm(), found, expected))
    assert experts.error_of(found, expected) < ROUNDING


@pytest.mark.parametrize("seed", range(10))
def test_any_routing_gives_the_references_sums(where, seed):
    """With ids that repeat, that are -1 or too high, and with more than eight routes an expert."""
    rng = random.Random(seed)
    count, hidden, inner = rng.choice([1, 5, 24]), rng.choice([64, 448]), rng.choice([64, 192])
    tokens, top_k = rng.choice([1, 2, 9, 40]), rng.choice([1, 3, 8])
    layer = expert_problem.random_experts(count, hidden, inner, where, seed)
    torch.manual_seed(seed)
    ids = torch.randint(
        -1, count + 1, (tokens, top_k), dtype=rng.choice([torch.int32, torch.int64])
    )
    ids[0, 0] = count - 1
    x = torch.randn(tokens, hidden).bfloat16()
    assert_right(layer, x.to(where), ids.to(where), torch.rand(ids.shape).to(where))


@pytest.mark.parametrize(("tokens", "neurons"), [(1, 256), (9, 32), (40, 1056)])
def test_the_shared_experts_output_is_added(where, tokens, neurons):
    torch.manual_seed(0)
    layer = expert_problem.random_experts(12, 192, 64, where)
    inputs = expert_problem.random_routes(tokens, 192, 12, 8, where)
    routed = experts.reference(layer, *inputs)
    activations = torch.randn(tokens, neurons).bfloat16().to(where)
    down = (torch.randn(192, neurons).to(where) * routed.std() / neurons**0.5).bfloat16()
    found = run(layer, *inputs, experts.Shared(activations, down))
    expected = routed + activations.float() @ down.float().T
    assert max(map(experts.error_of, found, expected)) < ROUNDING


def test_kimis_shape_with_inputs_far_from_zero(where):
    """Their sum is what the offset of the weights multiplies."""
    layer = expert_problem.random_experts(3, 7168, 256, where)
    x, ids, weights = expert_problem.random_routes(2, 7168, 3, 2, where)
    assert_right(layer, x + 3, ids, weights)


def test_the_most_routes_each_to_an_expert_of_its_own(where):
    layer = expert_problem.random_experts(384, 64, 64, where)
    x, _, weights = expert_problem.random_routes(40, 64, 384, 8, where)
    assert_right(layer, x, (383 - torch.arange(320, device=where)).view(40, 8), weights)


def test_padding_gets_zeros_and_its_junk_reaches_no_other_token(where):
    layer = expert_problem.random_experts(4, 128, 64, where)
    x, ids, weights = expert_problem.random_routes(4, 128, 4, 2, where)
    ids[3] = -1
    clean = run(layer, x, ids, weights)
    x[2:], weights[3] = torch.nan, torch.nan
    out = run(layer, x, ids, weights)
    assert torch.equal(out[:2], clean[:2]) and not out[3].any()
    assert not run(layer, x, ids * 0 - 1, weights).any()


def test_what_the_kernel_cannot_take_is_named(where):
    layer = expert_problem.random_experts(8, 128, 64, where)
    assert layer.obstacle() is None
    coarse = experts.Projection(layer.gate_up.words, layer.gate_up.scales[:, :1].contiguous())
    assert "groups of 32" in experts.Experts(coarse, layer.down).obstacle()
    assert "multiples of 64" in expert_problem.random_experts(1, 128, 32, where).obstacle()
    assert "over 4096" in expert_problem.random_experts(1, 64, 4160, where).obstacle()
    with pytest.raises(ValueError, match="from 1 to 320, not 328"):
        run(layer, *expert_problem.random_routes(41, 128, 8, 8, where))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 33])
def test_it_repeats_its_bits_under_a_graph_and_is_no_further_off_than_marlin(tokens):
    where = torch.device("cuda", 0)
    layer, scratch = expert_problem.kimis_experts(where), experts.Workspace(where)
    inputs, later = (expert_problem.kimis_routes(tokens, 384, where, seed) for seed in (0, 1))
    first, graph = experts.apply(layer, *later, scratch), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = experts.apply(layer, *inputs, scratch)
    torch._foreach_copy_(inputs, later)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, first)
    expected, marlin = experts.reference(layer, *later), expert_problem.Marlin(where)(layer, *later)
    assert experts.error_of(out, expected) <= experts.error_of(marlin, expected) < 2e-2
