"""Branches copied from a request's own text, with a drafter and without one."""

import inspect
import re
import shlex
from os.path import commonprefix

import pytest

from sglang_ddtree.measure import chat
from sglang_ddtree.settings.ladder import OFF
from tests.support import models
from tests.support.answers import GREEDY, assert_no_slot_is_lost, assert_right, prompt_of, steps_of
from tests.support.servers import generate, governor_of, on
from tests.support.setup import ON_GPU

LINE = "    self.name = name\n    self.size = len(items)\n"
REPEATS = models.tokenizer().encode(LINE * 6, add_special_tokens=False)

_COPYING = on("copying", "ddtree", "ddtree-sharded")


def ask(served, prompt, tokens, widths=None, **params):
    widths = widths or governor_of(served)["widths"][-1:]
    params = {**GREEDY, "max_new_tokens": tokens, **params}
    params["custom_params"] = {"widths": widths, "ddtree_steps": True}
    return generate(served, [(prompt, params)])[0]


def longest_run(reply):
    return max(len(step["path"]) for step in steps_of(reply).values())


@pytest.fixture(scope="session")
def repeating(reference):
    """A prompt that ends in the middle of a loop of the model's own, and how that goes on."""
    (reply,) = generate(reference, [(REPEATS, {**GREEDY, "max_new_tokens": 160})])
    return REPEATS + reply.tokens[:90], reply.tokens[90:]


@_COPYING
def test_a_copied_run_goes_deeper_than_the_drafters_block(served, repeating):
    reply = ask(served, repeating[0], 70)
    assert_right(served, repeating[0], reply)
    assert longest_run(reply) > 8
    assert_no_slot_is_lost(served)


@_COPYING
def test_limits_stops_and_grammars_hold_inside_a_run(served, reference, repeating):
    prompt, answer = repeating
    text = models.tokenizer().decode(answer[:30])
    for limit in (
        {"max_new_tokens": 27},
        {"stop": [text[len(text) // 2 :]]},
        {"regex": re.escape(text) + "[0-9]{2}", "ignore_eos": False},
        {"frequency_penalty": 0.05},
    ):
        reply = ask(served, prompt, 40, **limit)
        (plain,) = generate(reference, [(prompt, {**GREEDY, "max_new_tokens": 40, **limit})], 5)
        near_tie = 2 * chat.NEAR_TIE if ON_GPU else -1
        assert chat.compare(plain, reply.tokens, near_tie) is not chat.Agreement.DIFFERENT, limit
        assert longest_run(reply) > 8, limit


@on("copying")
def test_tokens_decoded_at_width_1_can_be_copied_afterwards(served, repeating):
    """Only the answer itself holds what the first step after the pause copies."""
    pause = 90
    reply = ask(served, prompt_of(5) + repeating[0][-12:], pause + 40, [OFF] * pause + [17] * 40)
    assert len(steps_of(reply)[pause + 1]["path"]) > 8


@on("copying")
def test_no_request_copies_from_another(served):
    """The second takes the row of the first, whose text is still there past its own."""
    for _ in range(9):
        ask(served, [40, 41, 42] * 20, 2)
    first_tree = steps_of(ask(served, [43], 2, logit_bias={"41": 100}))[1]
    assert first_tree["tokens"][0] == 41 and not any(first_tree["probabilities"][1:])


@on("copying")
def test_without_a_drafter_nothing_else_is_loaded(served):
    info = served.server.info()
    assert list(info["attention"]) == ["target"]
    assert info["copies"] and info["speculation"] == {"budget": 16, "block_size": 1}


def lookup_steps(prompt, answer, drafts):
    """The steps after the first token, if each drafts what followed the longest earlier match."""
    text, done, steps = prompt + answer, len(prompt) + 1, 0
    while done < len(text):
        backwards = text[done - 1 :: -1]
        length, end = max(
            (len(commonprefix([text[end - 1 :: -1], backwards])), end) for end in range(1, done)
        )
        guess = text[end:done][:drafts] if length else []
        done, steps = done + len(commonprefix([guess, text[done:]])) + 1, steps + 1
    return steps


@on("smollm2")
def test_smollm2_keeps_its_text_in_the_steps_of_an_offline_lookup(served):
    code = inspect.getsource(shlex.quote)
    asks = {
        "edit": f"Rename s to text. Answer with the whole code.\n\n{code}",
        "prose": "Describe a harbour at dawn.",
    }
    prompts = [models.chat_tokens(ask, served.model) for ask in asks.values()]
    replies = generate(served, [(prompt, {**GREEDY, "max_new_tokens": 64}) for prompt in prompts])
    for name, prompt, reply in zip(asks, prompts, replies, strict=True):
        assert_right(served, prompt, reply)
        steps, offline = reply.meta["spec_verify_ct"], lookup_steps(prompt, reply.tokens, 15)
        print(f"{name}: {steps} steps for 63 tokens, and {offline} offline")
        assert steps <= 1.1 * offline
    assert replies[0].meta["spec_verify_ct"] < 32
