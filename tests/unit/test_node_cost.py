"""The measured cost of a node, against simulated step times with noise and stalls."""

import numpy as np
import pytest

from sglang_ddtree.speculation.governor.node_cost import NodeCost

WIDTHS = 1, 4, 8, 16, 33


def serve(seconds_a_node, sizes_at, steps=600, requests=1):
    """Returns the estimator, and the times that it gave for comparing widths."""
    cost, rng, times = NodeCost(WIDTHS), np.random.default_rng(0), []
    for _ in range(steps):
        sizes = sizes_at(rng, cost.for_next_step(), requests)
        seconds = (8e-3 + seconds_a_node * (sizes.clip(max=16) - 1).sum()) * rng.lognormal(0, 0.05)
        times.append(cost.observe(16, sizes, seconds * (10 if rng.random() < 0.01 else 1)))
    return cost, np.array(times)


def varied(rng, cost, requests):
    return rng.integers(1, 34, requests)


@pytest.mark.parametrize("requests", [1, 4])
def test_it_finds_a_nodes_share_of_a_requests_time(requests):
    cost, _ = serve(3e-4, varied, requests=requests)
    assert cost.share == pytest.approx(3e-4 * requests / 8e-3, rel=0.25)


def test_noise_alone_costs_next_to_nothing():
    assert serve(0, varied)[0].share < 1e-3


def test_it_learns_although_no_tree_is_cut_until_it_has():
    cost, _ = serve(4e-4, lambda rng, cost, requests: np.array([16 if cost < 0.02 else 6]))
    assert cost.share == pytest.approx(0.05, rel=0.25)


def test_the_times_that_compare_widths_do_not_follow_the_texts_luck():
    _, times = serve(8e-4, varied)
    low, high = np.quantile(times[200:], [0.1, 0.9])
    assert high / low < 1.25  # as they were measured, 1.9
