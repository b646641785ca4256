"""Long prompts: FlashInfer's prefill against Triton's, and split drafts against unsplit ones."""

import pytest

from tests.support import models
from tests.support.answers import GREEDY, paths_in
from tests.support.rigging import AS_DRAFTED
from tests.support.servers import generate, on, prompt_log_probs

PROMPT = models.python_tokens(1000)
MOST_GAP = 0.03
ONE_SHOT_LIMIT = 131_072  # SGLang's default: a longer prompt's prefix is merged from chunks


def gap_to_triton(running, start):
    (found,), (expected,) = (
        prompt_log_probs(one, [PROMPT]) for one in (running, start("triton-prefill"))
    )
    return float((found - expected).abs().mean())


@on("chunked-prefix")
def test_a_chunked_prefix_gives_tritons_logprobs(served, start, record):
    record("chunked prefix, bf16", gap := gap_to_triton(served, start))
    assert gap < MOST_GAP
    assert served.server.info()["patches"]["prefix-merge"]["state"] == "applied"


@on("chunked-prefix")
def test_requests_whose_prefixes_end_in_different_chunks_share_a_prefill(served):
    prompts = [PROMPT[start:end] for start, end in ((1, 700), (2, 180), (3, 40))]
    generate(served, [(prompt[:-30], {"max_new_tokens": 1}) for prompt in prompts[:2]])
    replies = generate(served, [(prompt, {**GREEDY, "max_new_tokens": 4}) for prompt in prompts])
    assert [reply.meta["cached_tokens"] for reply in replies] == [669, 148, 0]
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = models.prompt_log_probs(served.model, prompt + reply.tokens)[-4:]
        assert reply.log_probs == pytest.approx(expected.tolist(), abs=0.15)


@on("chunked-prefix-unpatched")
def test_without_the_patch_it_does_not(served, start, record):
    record("chunked prefix, bf16, unpatched", gap := gap_to_triton(served, start))
    assert gap > 2 * MOST_GAP


@on("chunked-prefix-fp8")
def test_in_fp8_chunks_are_no_further_from_triton_than_one_shot(served, start, record):
    record("chunked prefix, fp8", chunked := gap_to_triton(served, start))
    record("one shot, fp8", one_shot := gap_to_triton(start("one-shot-fp8"), start))
    assert chunked <= one_shot


@on("long")
def test_a_prompt_of_200_000_tokens_agrees_between_the_prefills(served, start, record):
    """So far past its training the model may be more sensitive to rounding. The last tokens that
    are prefilled in one shot show how much."""
    before, prompt = 32_768, models.python_tokens(200_000)
    (found,), (expected,) = (
        prompt_log_probs(one, [prompt], ONE_SHOT_LIMIT - before)
        for one in (served, start("triton-prefill"))
    )
    gaps = (found - expected).abs()
    record("200,000 tokens, in one shot", one_shot := float(gaps[:before].mean()))
    record("200,000 tokens, in chunks", chunked := float(gaps[before:].mean()))
    assert len(gaps) == 200_000 - ONE_SHOT_LIMIT + before - 1
    assert chunked < max(MOST_GAP, 1.5 * one_shot)


@on("long")
@pytest.mark.parametrize("length", [300, 2047, 3000, 131_072])
def test_a_sliding_drafters_trees_are_those_of_the_unsplit_kernel(served, start, length, record):
    def first_tree(running):
        running.server.call("/flush_cache?timeout=30", {})
        params = {
            **GREEDY,
            "max_new_tokens": 2,
            "custom_params": {"ddtree_steps": True, **AS_DRAFTED},
        }
        (reply,) = generate(running, [(models.python_tokens(length), params)])
        return reply.tokens[0], paths_in(reply.meta["ddtree_steps"][1])

    assert "GQA kernel" in served.server.attention_paths()["drafter"]["decode"]
    (root, split), (same_root, unsplit) = first_tree(served), first_tree(start("unsplit-drafter"))
    shared = [path for path in unsplit if path in split]
    worst = max(abs(split[path] / unsplit[path] - 1) for path in shared)
    record(f"drafts at {length}", {"nodes": len(split), "shared": len(shared), "worst": worst})
    # One step of a bf16 logit moves a probability by up to 13%, and can swap the last nodes.
    assert root == same_root and worst < 0.3
    cut = 1.3 * min(unsplit.values())
    assert {path for path, probability in unsplit.items() if probability > cut} <= split.keys()
