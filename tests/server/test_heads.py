"""Trees from drafters whose heads score a token given the one before it."""

from pathlib import Path

import pytest

from sglang_ddtree.measure import chat
from tests.support import drafters, models, rigging
from tests.support.answers import (
    GREEDY,
    assert_no_slot_is_lost,
    assert_right,
    paths_in,
    prompt_of,
    steps_of,
)
from tests.support.servers import generate, on, switching
from tests.support.setup import ON_GPU

_HEADED = on("dflash2", "dspark")
PROMPTS = [models.chat_tokens(prompt) for prompt in chat.held_out_prompts()[:3]]


def ask(served, prompts, tokens, **custom):
    params = {**GREEDY, "max_new_tokens": tokens, "custom_params": {"ddtree_steps": True, **custom}}
    return generate(served, [(prompt, params) for prompt in prompts])


@_HEADED
def test_answers_are_right_at_every_width(served):
    for prompt, reply in zip(PROMPTS, ask(served, PROMPTS, 48, **switching(served)), strict=True):
        assert_right(served, prompt, reply)
    assert_no_slot_is_lost(served)


@_HEADED
def test_each_tree_is_the_best_for_the_checkpoints_own_scores(served):
    """After accepted runs too, so the drafter's cache is judged with it."""
    folder = Path(served.server.call("/server_info")["speculative_draft_model_path"])
    slack = {"rel": 0.3, "abs": 0.02} if ON_GPU else {"rel": 0.01}
    for prompt, reply in zip(PROMPTS, ask(served, PROMPTS, 12, **rigging.AS_DRAFTED), strict=True):
        for done, step in steps_of(reply).items():
            children = drafters.step_chances(folder, prompt + reply.tokens[:done])
            paths = paths_in(step)
            offers = {
                (*path, token): probability * share
                for path, probability in paths.items()
                if len(path) < 7 + (served.name == "dspark")
                for token, share in children(path).items()
            }
            kept = [offers.pop(path, 0) for path in list(paths)[1:]]
            assert step["probabilities"][1:] == pytest.approx(kept, **slack)
            assert max(offers.values()) < kept[-1] or max(offers.values()) == pytest.approx(
                kept[-1], **slack
            )


@on("dspark")
def test_a_run_may_be_one_longer_than_the_block_if_the_roots_row_drafts(served):
    prompt = prompt_of(61)
    answer = ask(served, [prompt], 40)[0].tokens
    (reply,) = ask(served, [prompt], 40, **rigging.dictate(rigging.two_chains(answer, 8)))
    assert_right(served, prompt, reply)
    assert max(len(step["path"]) for step in steps_of(reply).values()) == 9
