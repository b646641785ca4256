"""The kernels for gated delta nets, against a float64 recurrence along every path."""

import copy
import dataclasses
import random

import pytest
import torch

from sglang_ddtree.measure.delta_problem import DeltaNet, DeltaProblem, DeltaSizes
from sglang_ddtree.ops import delta
from sglang_ddtree.ops.delta_reference import Paths
from tests.ops.test_tree import device, kernel_device  # noqa: F401
from tests.support.cases import random_parents, tree_mask
from tests.support.setup import ON_GPU

# ruff: noqa: F811

SMALL = DeltaSizes(key_heads=2, heads=4, value_dim=64)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def run_alone(layer, slot, inputs, a, b):
    """One text through transformers' formulas in float64: its outputs, window and state."""
    heads, dim, key_dim = layer.states.shape[1:]
    text = torch.cat([layer.windows[slot].double(), inputs.T.double()], 1)
    mixed = torch.conv1d(text, layer.weights[:, None].double(), groups=len(text))
    mixed = torch.nn.functional.silu(mixed.T + layer.bias).to(inputs.dtype).double()
    q, k = mixed[:, : -heads * dim].unflatten(1, (2, -1, key_dim)).unbind(1)
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    v, state, outputs = (
        mixed[:, -heads * dim :].view(-1, heads, dim),
        layer.states[slot].double(),
        [],
    )
    g = -layer.a_log.double().exp() * torch.nn.functional.softplus(a.double() + layer.dt_bias)
    for t in range(len(inputs)):
        state = state * g[t].exp()[:, None, None]
        miss = (v[t] - torch.einsum("hvk,hk->hv", state, k[t])) * b[t].double().sigmoid()[:, None]
        state = state + torch.einsum("hv,hk->hvk", miss, k[t])
        outputs.append(torch.einsum("hvk,hk->hv", state, q[t]) * key_dim**-0.5)
    return torch.stack(outputs), text[:, -layer.windows.shape[-1] :], state


def error(found, expected):
    return float(
        ((found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max()
    )


def masks_of(nodes, batch, where, seed=0):
    rng = random.Random(seed)
    return torch.stack([tree_mask(random_parents(nodes, rng)) for _ in range(batch)]).to(where)


def verify(net, given, slots, mask):
    return [net.verify(layer, *own, slots, mask) for layer, own in enumerate(given)]


def check_paths(net, nodes, mask, where):
    slots, before = torch.tensor([3, 1], device=where), copy.deepcopy(net)
    given = [net.draw(2 * nodes)]
    (out,) = verify(net, given, slots, mask)
    assert torch.equal(net.states, before.states) and torch.equal(net.windows, before.windows)
    for token in range(2 * nodes):
        request, node = divmod(token, nodes)
        seen = torch.arange(node + 1) if mask is None else mask[request, node].nonzero()[:, 0]
        own = (part[request * nodes + seen] for part in given[0])
        assert error(out[token], run_alone(net.layer(0), slots[request], *own)[0][-1]) < 1e-2


@pytest.mark.parametrize("nodes", [1, 2, 4, 8, 16, 17, 18, 33, 34, 64, 65])
def test_every_node_gets_the_recurrence_along_its_own_path(device, nodes):
    check_paths(DeltaNet(SMALL, 2 * nodes, device), nodes, masks_of(nodes, 2, device), device)


def test_windows_laid_out_as_kdas_are(kernel_device):
    net = DeltaNet(SMALL, 18, kernel_device)
    net.windows = net.windows.mT.contiguous().mT
    check_paths(net, 9, masks_of(9, 2, kernel_device), kernel_device)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("state_dtype", [FP32, BF16, FP16])
def test_the_deepest_chain_in_every_dtype(kernel_device, dtype, state_dtype):
    net = DeltaNet(DeltaSizes(1, 3, 32), 130, kernel_device, dtype=dtype, state_dtype=state_dtype)
    check_paths(net, 65, None, kernel_device)


@pytest.mark.parametrize("a_log", [-20.0, 4.0])
def test_heads_that_forget_nothing_or_everything(kernel_device, a_log):
    net = DeltaNet(SMALL, 66, kernel_device)
    net.a_log.fill_(a_log)
    net.dt_bias[::2] = 30
    check_paths(net, 33, masks_of(33, 2, kernel_device), kernel_device)


def test_an_idle_node_gets_its_roots_bits(device):
    net, mask, slots = DeltaNet(SMALL, 20, device), masks_of(20, 1, device), torch.tensor([2])
    given = net.draw(20)
    for part in (mask[0], *given):
        part[5:] = part[0]
    out = net.verify(0, *given, slots.to(device), mask)
    assert (out[5:] == out[0]).all() and not (out[1:5] == out[0]).all()


def paths_to(mask, leaves):
    paths = [own[leaf].nonzero()[:, 0] for own, leaf in zip(mask, leaves, strict=True)]
    lengths = torch.tensor([len(path) for path in paths], dtype=torch.int32, device=mask.device)
    return torch.nn.utils.rnn.pad_sequence(paths, batch_first=True, padding_value=-1), lengths


def verify_and_commit(where, nodes):
    """Every kernel once, for the sanitizers. The paths pass a checkpoint."""
    net, mask = DeltaNet(SMALL, 2 * nodes, where), masks_of(nodes, 2, where)
    slots = torch.tensor([3, 1], device=where)
    verify(net, [net.draw(2 * nodes)], slots, mask)
    path, lengths = paths_to(mask, [nodes - 1] * 2)
    paths = Paths(slots, path, lengths, nodes, torch.full_like(slots, 63), slots - 1, 64)
    delta.commit(net.states, net.windows, net.steps, paths)


@pytest.mark.parametrize("state_dtype", [FP32, BF16])
@pytest.mark.parametrize("ahead", [1, 2, 4, 5, 6])
def test_a_commit_leaves_the_paths_state_and_a_checkpoint_inside_it(device, ahead, state_dtype):
    """The paths have 5, 1 and 5 nodes. The last request has no slot for a checkpoint."""
    net = DeltaNet(SMALL, 40, device, layers=2, slots=7, state_dtype=state_dtype)
    mask = tree_mask([-1, 0, 0, 2, 1, 3, 3, 6, 5]).repeat(3, 1, 1).to(device)
    if ahead % 2:  # as SGLang lays out KDA's windows
        net.windows = net.windows.mT.contiguous().mT
    slots, kept = (torch.tensor(own, device=device) for own in ([3, 1, 5], [2, 6, -1]))
    given, before = [net.draw(27), net.draw(27)], copy.deepcopy(net)
    verify(net, given, slots, mask)
    path, lengths = paths_to(mask, [7, 0, 8])
    lens = torch.full_like(slots, 3 * 64 - ahead)
    delta.commit(net.states, net.windows, net.steps, Paths(slots, path, lengths, 9, lens, kept, 64))

    written = {int(slot): (row, int(lengths[row])) for row, slot in enumerate(slots)}
    written |= {int(kept[row]): (row, ahead) for row in (0, 1) if ahead <= lengths[row]}
    for layer, slot in ((layer, slot) for layer in range(2) for slot in range(7)):
        window, state = before.windows[layer, slot], before.states[layer, slot]
        if slot in written:
            row, count = written[slot]
            own = (part[9 * row + path[row, :count]] for part in given[layer])
            _, window, state = run_alone(before.layer(layer), slots[row], *own)
        assert (net.windows[layer, slot] == window).all()
        assert error(net.states[layer, slot], state) < (1e-3 if state_dtype == FP32 else 5e-3)


def test_the_state_does_not_drift(kernel_device):
    """Past the convolution, so that the state's own arithmetic is all that differs. Slow decays let
    errors add up. A float32 recurrence token by token is what SGLang's kernel computes."""
    sizes, commits = DeltaSizes(1, 1, 32), 2000 if ON_GPU else 400
    net, slots = DeltaNet(sizes, 8, kernel_device), torch.tensor([0], device=kernel_device)
    net.a_log.fill_(-7)
    mask = tree_mask([-1, 0, 0, 2, 1, 3, 3, 6]).to(kernel_device)[None]
    path, lengths = paths_to(mask, [7])
    peers = {dtype: net.states[:, :1].to(dtype, copy=True) for dtype in (torch.float64, FP32)}
    for _ in range(commits):
        inputs, *gates = net.draw(8)
        delta.recur(net.layer(0), inputs, gates, slots, mask, net.steps.at(0))
        delta.commit(net.states, net.windows, net.steps, Paths(slots, path, lengths, 8, lengths))
        for dtype, states in peers.items():
            steps = delta.allocate_steps(states, net.windows, 5, dtype)
            layer, own = dataclasses.replace(net.layer(0), states=states[0]), path[0]
            on_path = inputs[own], [gate[own] for gate in gates]
            delta.delta_reference.recur(layer, *on_path, slots, None, steps.at(0))
            delta.delta_reference.replay(states, steps, 0, 0)
    exact, plain = (states[0, 0] for states in peers.values())
    assert error(net.states[0, 0], exact) < 1.5 * error(plain, exact) < 1e-5


@pytest.mark.gpu
def test_the_benchmarks_peer_verifies_the_same_tree():
    problem = DeltaProblem(5, layers=1)
    assert problem.error_of(problem.verify(0)) < 1e-2
    assert problem.error_of(problem.sglangs_kernel()[1](0)) < 1e-2


def test_a_node_takes_under_two_percent_of_a_states_memory():
    net = DeltaNet(DeltaSizes(), 1, "cpu", slots=1)
    assert sum(part.nbytes for part in net.steps) < 0.02 * net.states.nbytes


def test_what_the_kernels_cannot_take_is_named(kernel_device):
    slots = torch.tensor([0], device=kernel_device)
    for sizes, tokens, room, message in (
        (SMALL, 66, 66, "1 to 65 tokens for each request"),
        (SMALL, 9, 8, "at most 8 in all"),
        (DeltaSizes(1, 1, 48), 4, 4, "values in 32s"),
    ):
        net = DeltaNet(sizes, room, kernel_device)
        with pytest.raises(ValueError, match=message):
            net.verify(0, *net.draw(tokens), slots, None)
