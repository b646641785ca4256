"""A size for each request's tree, inside a step of one width."""

import re

from sglang_ddtree.measure import chat
from sglang_ddtree.settings.ladder import AUTO
from tests.server.test_copying import repeating  # noqa: F401
from tests.support import models
from tests.support.answers import GREEDY, assert_no_slot_is_lost, assert_right, prompt_of, steps_of
from tests.support.servers import force, generate, governor_of, on
from tests.support.setup import ON_GPU

# ruff: noqa: F811

_SIZED = on("copying", "ddtree", "ddtree-sharded")


def params_for(served, tokens, **custom):
    custom |= {"widths": governor_of(served)["widths"][-1:], "ddtree_steps": True}
    return {**GREEDY, "max_new_tokens": tokens, "custom_params": custom}


def sizes_of(reply):
    return [len(step["tokens"]) for step in steps_of(reply).values()]


@_SIZED
def test_a_request_that_copies_gets_many_nodes_and_one_that_guesses_few(served, repeating):
    prompts, before = [repeating[0], prompt_of(30, 200)], served.server.info()["idle"]
    params = params_for(served, 40, node_cost=0.2, watch_idle=True)
    copies, guesses = replies = generate(served, [(prompt, params) for prompt in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_right(served, prompt, reply)
        verified = reply.meta["spec_num_proposed_drafts"] + reply.meta["spec_verify_ct"]
        assert verified == sum(sizes_of(reply)[: reply.meta["spec_verify_ct"]])
    assert max(sizes_of(copies)) > 8 and min(sizes_of(guesses)) <= 2
    nodes, gaps = (now - before[key] for key, now in served.server.info()["idle"].items())
    assert nodes > 50 and gaps / nodes < (0.02 if ON_GPU else 1e-5)  # so they route as it does
    assert_no_slot_is_lost(served)


@_SIZED
def test_grammars_and_penalties_hold_beside_idle_nodes(served, reference, repeating):
    prompt, answer = repeating
    pattern = re.escape(models.tokenizer().decode(answer[:12])) + "[a-z ]{20}"
    for limit in ({"regex": pattern, "ignore_eos": False}, {"frequency_penalty": 0.3}):
        (reply,) = generate(served, [(prompt, params_for(served, 30, node_cost=0.2) | limit)])
        (plain,) = generate(reference, [(prompt, {**GREEDY, "max_new_tokens": 30, **limit})], 5)
        near_tie = 2 * chat.NEAR_TIE if ON_GPU else -1
        assert chat.compare(plain, reply.tokens, near_tie) is not chat.Agreement.DIFFERENT, limit
        assert min(sizes_of(reply)) < 17


@on("ddtree-expert-parallel", "ddtree")
def test_the_governor_sizes_only_a_mixture_of_experts_and_never_a_forced_width(served):
    """Hot sampling, so that many nodes are too unlikely for any cost that it tries."""
    width, prompt = governor_of(served)["widths"][-1], prompt_of(20)
    params = params_for(served, 48) | {"temperature": 1.5}
    assert set(sizes_of(generate(served, [(prompt, params)])[0])) == {width}
    force(served, AUTO)
    try:
        (reply,) = generate(served, [(prompt, params)])
    finally:
        force(served)
    assert (min(sizes_of(reply)) < width) == (served.name != "ddtree")
