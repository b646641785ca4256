"""Whatever an OpenAI client asks for, DDTREE answers as a server without speculation or overlap."""

import json
import re
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sglang_ddtree.measure import chat
from tests.support import models, rigging
from tests.support.servers import on, switching
from tests.support.setup import ON_GPU

_ONE_RANK, _ANY_RANKS = on("ddtree"), on("ddtree", "ddtree-tensor-parallel", "ddtree-sharded")

PROMPTS = chat.held_out_prompts()
END, THINK_END, CALLS_BEGIN, CALLS_END = 4, 1018, 1019, 1020
SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["self", "path"]}, "strict": {"type": "boolean"}},
    "required": ["name", "strict"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "open", "parameters": SCHEMA, "strict": True}}


def cases(reference):
    """Stops are taken from the model's own answer, so that they occur."""
    tokens = send(reference, {}).tokens
    text = lambda start, end: models.tokenizer().decode(tokens[start:end])  # noqa: E731
    first_seen = [place for place, token in enumerate(tokens) if token not in tokens[:place]]
    early, late = first_seen[6], first_seen[8]  # in one dictated run, with the token before
    json_format = {"type": "json_schema", "json_schema": {"name": "file", "schema": SCHEMA}}
    # The model knows neither JSON nor Kimi's markers. Biases keep it short and end its reasoning.
    vocab = range(len(models.tokenizer()))
    texts = dict(enumerate(map(models.tokenizer().decode, vocab)))
    blanks = {token: -6 for token in vocab if texts[token].isspace()}
    # Or rounding could make it spell a marker out, or count a call's index up for ever.
    plain = range(END + 1, THINK_END)
    detours = {token: -40 for token in plain if texts[token].isdigit() or "<" in texts[token]}
    agent = {
        "chat_template_kwargs": {"thinking": True},
        "logit_bias": {**blanks, **detours, THINK_END: 20, CALLS_BEGIN: 16, CALLS_END: 12},
        "presence_penalty": 2,
        "max_tokens": 128,
    }
    return {
        "plain": {},
        "frequency": {"frequency_penalty": 0.7},
        "presence": {"presence_penalty": 1.5},
        "repetition": {"repetition_penalty": 1.4},
        "penalties and bias": {
            "frequency_penalty": -0.2,
            "presence_penalty": 1.0,
            "logit_bias": {tokens[0]: 1.5},
        },
        "bias": {"logit_bias": {tokens[1]: -100, tokens[early]: 3}},
        "one token": {"max_tokens": 1},
        "max tokens": {"max_tokens": 6},
        "min tokens": {"min_tokens": 10, "logit_bias": {END: 100}},
        "min tokens and a stop": {"min_tokens": early + 1, "stop_token_ids": [tokens[early]]},
        "stop token": {"stop_token_ids": [tokens[early]]},
        "stop string": {"stop": [text(early - 1, early + 1)[:-1]]},
        "string before token": {"stop": [text(0, early)], "stop_token_ids": [tokens[late]]},
        "token before length": {"stop_token_ids": [tokens[early]], "max_tokens": early + 2},
        "length before token": {"stop_token_ids": [tokens[early]], "max_tokens": early},
        "stop regex": {"stop_regex": [re.escape(text(early, late))]},
        "regex": {
            "regex": r"    (return|if) self\.[a-z_]{3,12}\((self|e)\)",
            "presence_penalty": 1,
        },
        "json": {"response_format": json_format, "logit_bias": dict.fromkeys(blanks, -100)},
        "reasoned json": {**agent, "response_format": json_format},
        "tool call": {**agent, "tools": [TOOL], "tool_choice": "required"},
    }


def create(running, case, **options):
    body = {
        "max_tokens": 32,
        "temperature": 0,
        "chat_template_kwargs": {"thinking": False},
        **case,
    }
    messages = [{"role": "user", "content": PROMPTS[0]}]
    return running.client.chat.completions.create(
        model="demo", messages=messages, extra_body=body, **options
    )


def _usage(usage):
    return usage.completion_tokens, usage.reasoning_tokens


def send(running, case):
    extras = {"return_meta_info": True, "return_token_ids": True}
    reply = create(running, {**case, **extras}, logprobs=True, top_logprobs=4)
    (choice,) = reply.choices
    message, meta = choice.message, choice.meta_info
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return SimpleNamespace(
        tokens=choice.response_token_ids,
        steps=meta.get("spec_verify_ct", 0),
        log_probs=[entry.logprob for entry in choice.logprobs.content],
        runners_up=[{token: p for p, token, _ in top} for top in meta["output_top_logprobs"]],
        seen={
            "text": (message.reasoning_content or "", message.content or ""),
            "calls": [(name, json.loads(arguments)) for name, arguments in calls],
            "end": (choice.finish_reason, choice.matched_stop, _usage(reply.usage)),
        },
    )


def stream(running, case):
    *chunks, last = create(running, case, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    calls = {}
    for call in (call for choice in choices for call in choice.delta.tool_calls or []):
        name, arguments = calls.get(call.index, ("", ""))
        calls[call.index] = name or call.function.name, arguments + (call.function.arguments or "")
    return {
        "text": tuple(
            "".join(getattr(choice.delta, part, None) or "" for choice in choices)
            for part in ("reasoning_content", "content")
        ),
        "calls": [(name, json.loads(arguments)) for name, arguments in calls.values()],
        "end": (choices[-1].finish_reason, choices[-1].matched_stop, _usage(last.usage)),
    }


@pytest.fixture(scope="session")
def expected(reference):
    return {name: (case, send(reference, case)) for name, case in cases(reference).items()}


def with_its_answer_drafted(case, answer):
    """The trees run on past the answer's end, so that a stop falls inside an accepted run."""
    return {**case, "custom_params": rigging.dictate(rigging.two_chains(answer, depth=3))}


def send_together(served, sender, requests):
    """In shared batches, with sampled requests among them."""
    sampled = {"temperature": 1, "top_p": 0.9, "max_tokens": 200, "ignore_eos": True}
    with ThreadPoolExecutor(7) as pool:
        neighbour = pool.submit(create, served, sampled)
        replies = list(pool.map(lambda case: sender(served, case), requests))
        assert neighbour.result().usage.completion_tokens == 200
    return replies


def drafted_requests(expected):
    plain = expected["plain"][1].tokens
    for case, answer in expected.values():
        runs_on = plain if answer.tokens == plain[: len(answer.tokens)] else answer.tokens
        yield with_its_answer_drafted(case, runs_on)


def test_the_cases_do_what_their_names_say(expected):
    answers = {name: answer for name, (_, answer) in expected.items()}
    for name, answer in answers.items():
        assert name == "plain" or answer.tokens != answers["plain"].tokens, name
        stops = name.startswith(("stop", "string", "token", "regex", "json", "reasoned"))
        assert not stops or answer.seen["end"][0] == "stop", name
    assert len(answers["min tokens"].tokens) == 11
    assert set(json.loads(answers["reasoned json"].seen["text"][1])) == {"name", "strict"}
    call = answers["tool call"]
    assert call.seen["text"][0] and call.tokens.index(THINK_END) > 2
    assert [(name, set(keys)) for name, keys in call.seen["calls"]] == [
        ("open", {"name", "strict"})
    ]


def assert_same_answers_and_logprobs(served, replies, expected):
    for reply, (name, (_, answer)) in zip(replies, expected.items(), strict=True):
        if ON_GPU and chat.compare(answer, reply.tokens) is chat.Agreement.NEAR_TIE:
            continue
        assert (reply.tokens, reply.seen) == (answer.tokens, answer.seen), name
        assert reply.log_probs == pytest.approx(answer.log_probs, abs=served.setup.rounding), name
        for top, expected_top in zip(reply.runners_up, answer.runners_up, strict=True):
            values = list(expected_top.values())
            assert list(top.values()) == pytest.approx(values, abs=served.setup.rounding), name


@_ONE_RANK
def test_greedy_answers_are_the_same_with_the_drafters_trees_at_changing_widths(served, expected):
    rigged = {"custom_params": switching(served)}
    replies = send_together(served, send, [{**case, **rigged} for case, _ in expected.values()])
    assert_same_answers_and_logprobs(served, replies, expected)


@_ANY_RANKS
def test_greedy_answers_are_the_same_when_every_run_is_accepted(served, expected):
    replies = send_together(served, send, drafted_requests(expected))
    assert_same_answers_and_logprobs(served, replies, expected)
    for reply, (name, (_, answer)) in zip(replies, expected.items(), strict=True):
        assert reply.tokens != answer.tokens or reply.steps == (len(answer.tokens) + 2) // 4, name


@pytest.fixture(scope="session")
def expected_streams(reference, expected):
    return {name: stream(reference, case) for name, (case, _) in expected.items()}


@_ONE_RANK
def test_streams_carry_the_same_reasoning_text_and_tool_calls(served, expected, expected_streams):
    replies = send_together(served, stream, drafted_requests(expected))
    different = [
        (name, reply, wanted)
        for reply, (name, wanted) in zip(replies, expected_streams.items(), strict=True)
        if reply != wanted and name != "stop regex"  # SGLang streams a regex's partial match
    ]
    for name, reply, wanted in different:  # a stream has no logprobs, so the reference's decide
        likeliest = (sorted(top.values()) for top in expected[name][1].runners_up)
        closest = min(values[-1] - values[-2] for values in likeliest if len(values) > 1)
        assert ON_GPU and closest <= chat.NEAR_TIE, (name, reply, wanted)
    assert replies[-1]["calls"]


@_ONE_RANK
def test_each_branch_has_its_own_grammar_state(served):
    x, a, b, c, d, e = models.tokenizer().convert_tokens_to_ids(list("xabcde"))
    tree = [x, a, c, d, b, d], [0, 0, 0, 2, 2, 3]  # x and "ad" are illegal

    def case(favourite):
        bias = {x: 100, favourite: 90, a + c - favourite: 60, b: 50, d: 70, e: 50}
        trees = rigging.dictate({1: tree})
        return {"regex": "x(ab|cd)e", "logit_bias": bias, "custom_params": trees}

    first, second, free = send_together(served, send, [case(a), case(c), {}])
    assert (first.tokens, first.steps) == ([x, a, b, e, END], 2)
    assert (second.tokens, second.steps) == ([x, c, d, e, END], 2)
    assert models.shortfalls(served.model, PROMPTS[0], free.tokens).max() < served.setup.rounding


@_ANY_RANKS
def test_several_sampled_choices_differ_and_obey_their_grammar(served):
    pattern = r"    (return|raise|if) [a-z_.]{8,20}"
    reply = create(served, {"temperature": 1, "regex": pattern, "presence_penalty": 0.5}, n=6)
    texts = [choice.message.content for choice in reply.choices]
    assert len(texts) == 6 and len(set(texts)) > 2
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@_ONE_RANK
def test_a_sampling_mask_is_refused_by_name(served):
    body = {"text": "def", "sampling_params": {"top_k": 4}, "return_sampling_mask": True}
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        served.server.call("/generate", body)
    assert b"DDTREE does not support return_sampling_mask" in refusal.value.read()
    assert send(served, {"max_tokens": 3}).seen["end"][0] == "length"
