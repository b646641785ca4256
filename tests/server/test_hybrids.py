"""DDTREE on small hybrids of recurrent and attention layers, judged by transformers' forward pass.

Their random weights draft nothing right, so the trees are dictated.
"""

import functools

import pytest

from tests.support import models, rigging
from tests.support.answers import GREEDY, assert_no_slot_is_lost, assert_right, prompt_of, steps_of
from tests.support.servers import generate, governor_of, on, switching
from tests.support.setup import ON_GPU

INTERVAL = 64  # between checkpoints
_QWENS = "hybrid", "hybrid-nextn", "hybrid-two-ranks"
_HYBRIDS = on(*_QWENS, "kda")
_AND_IN_THE_SIMULATOR = on(*_QWENS, "kda", "hybrid-simulated")


@functools.cache
def _answer(served_model, prompt, count):
    tokens = []
    while len(tokens) < count:
        logits = models.logits_for(served_model, list(prompt), [*tokens, 0])
        tokens.append(int(logits[-1].argmax()))
    return tokens


def request_for(served, prompt, count, depth=8, **custom):
    """Its trees hold the answer, on the nodes between those of a decoy."""
    answer = _answer(served.model, tuple(prompt), count + depth)
    custom |= {**rigging.dictate(rigging.two_chains(answer, depth)), "ddtree_steps": True}
    return prompt, {**GREEDY, "max_new_tokens": count, "custom_params": custom}


def prompt_without_near_ties(served, length, count):
    """On a GPU, rounding at a near-tie would take the answer off the path that is dictated."""

    def least_lead(prompt):
        answer = _answer(served.model, tuple(prompt), count)
        return float(-models.logits_for(served.model, prompt, answer).topk(2).values.diff().max())

    return max((prompt_of(length, 400 + at) for at in range(24 if ON_GPU else 1)), key=least_lead)


def ask(served, *requests):
    replies = generate(served, requests)
    for (prompt, _), reply in zip(requests, replies, strict=True):
        assert_right(served, prompt, reply)
    return replies


@_AND_IN_THE_SIMULATOR
def test_every_width_gives_plain_decodings_logprobs(served):
    for width in governor_of(served)["widths"]:
        (reply,) = ask(served, request_for(served, prompt_of(150), 30, widths=[width]))
        longest = max(len(step["path"]) for step in steps_of(reply).values())
        assert longest == (width + 1) // 2


@_HYBRIDS
def test_a_batch_that_changes_width_and_size(served):
    widths = switching(served)
    lengths = (20, 0, 40), (61, 100, 12), (3, 300, 25)
    ask(served, *(request_for(served, prompt_of(*at), count, **widths) for *at, count in lengths))
    assert_no_slot_is_lost(served)


@on(*_QWENS)
def test_the_servers_own_trees_and_widths(served):
    prompt = prompt_of(10) * 4
    ask(served, (prompt, {**GREEDY, "max_new_tokens": 30}))


@_AND_IN_THE_SIMULATOR
@pytest.mark.parametrize("width", [1, 17])
def test_a_cached_prefix_that_ends_inside_an_accepted_run(served, width):
    assert_no_slot_is_lost(served)
    prompt = prompt_without_near_ties(served, 60, 5)
    (first,) = ask(served, request_for(served, prompt, 30, widths=[width]))
    assert (INTERVAL - len(prompt) + 1 in steps_of(first)) == (width == 1)
    (second,) = ask(served, request_for(served, prompt + first.tokens[:20], 10))
    assert second.meta["cached_tokens"] == INTERVAL


@on(*_QWENS)
@pytest.mark.parametrize(("length", "count", "cached"), [(55, 11, 1), (122, 3, 0), (60, 66, 0)])
def test_a_stop_inside_a_run_leaves_the_cache_no_wrong_checkpoint(served, length, count, cached):
    """Runs have nine tokens. The first case's last run follows a checkpoint closely, and those of
    the others reach one past their stop."""
    assert_no_slot_is_lost(served)
    prompt = prompt_of(length, 500)
    (first,) = ask(served, request_for(served, prompt, count))
    (second,) = ask(served, request_for(served, prompt + first.tokens, 4))
    assert second.meta["cached_tokens"] in (cached * INTERVAL, INTERVAL)


@_HYBRIDS
def test_a_retracted_request_resumes_with_the_right_state(served):
    """The pool fills only if a pair keeps pace, and on a GPU a near-tie can slow one of them."""

    def retractions(starts):
        replies = ask(served, *(request_for(served, prompt_of(100, at), 90) for at in starts))
        return sum(reply.meta["num_retractions"] for reply in replies)

    assert_no_slot_is_lost(served)
    assert any(map(retractions, [(0, 200), (400, 600), (100, 300), (500, 700)]))
    assert_no_slot_is_lost(served)


@_HYBRIDS
def test_verifying_the_tree_as_a_chain_would_show(served):
    """What the delta nets would do if they took no mask, as SGLang's do under DFLASH."""
    request = request_for(served, prompt_of(30, 700), 20, delta_nets_see_chains=True)
    with pytest.raises(AssertionError):
        ask(served, request)
    assert_no_slot_is_lost(served)


@on(*_QWENS, "hybrid-simulated")
def test_no_state_is_set_aside_for_each_node(served):
    assert "intermediate_ssm_state_cache" not in served.server.log()
    assert "ssm_state size" in served.server.log()
    if ON_GPU or served.name.endswith("simulated"):
        assert "GQA kernel" in served.server.attention_paths()["target"]["decode"]


@on("hybrid")
def test_it_passes_the_assertion_that_only_sm120_reaches(served):
    assert "joined as on sm_120" in served.server.log()
