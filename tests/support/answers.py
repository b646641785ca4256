"""Prompts for the bundled models, and checks of what a server made of them."""

import time

import pytest

from sglang_ddtree.measure import chat
from tests.support import models
from tests.support.servers import assert_greedy
from tests.support.setup import ON_GPU

GREEDY = {"temperature": 0, "ignore_eos": True}
TEXT = [token for prompt in chat.held_out_prompts() for token in models.chat_tokens(prompt)]


def prompt_of(length, start=0):
    return TEXT[start : start + length]


def assert_right(served, prompt, reply):
    assert_greedy(served, prompt, reply.tokens)
    logits = models.logits_for(served.model, prompt, reply.tokens)
    log_probs = logits.log_softmax(-1)[range(len(logits)), reply.tokens].tolist()
    assert reply.log_probs == pytest.approx(log_probs, abs=served.setup.rounding)


def assert_no_slot_is_lost(served):
    """Once it is idle, SGLang also audits the pool, and dies if a slot is missing."""
    deadline = time.monotonic() + 30
    while (load := served.server.call("/v1/loads")["loads"][0])["num_used_tokens"]:
        assert time.monotonic() < deadline, load
        time.sleep(0.1)
    assert "flushed" in served.server.call("/flush_cache?timeout=30", {})


def steps_of(reply):
    return {first: step for first, step in enumerate(reply.meta["ddtree_steps"]) if step}


def paths_in(step):
    paths = [()]
    for token, parent in zip(step["tokens"][1:], step["parents"][1:], strict=True):
        paths.append((*paths[parent], token))
    return dict(zip(paths, step["probabilities"], strict=True))


def assert_same_but_for_a_near_tie(served, plain, tokens):
    """`plain` was generated with runners-up. A CPU server's float32 leaves no near-tie."""
    near_tie = chat.NEAR_TIE * (4 if served.setup.has_fp8 else 1) if ON_GPU else -1
    assert chat.compare(plain, tokens, near_tie) is not chat.Agreement.DIFFERENT
