"""No request holds up the others: one that is too large is refused before the work on it."""

import json
import resource

import psutil
import pytest

from tests.server.test_odd_requests import assert_it_still_serves
from tests.support.answers import GREEDY
from tests.support.odd_requests import send
from tests.support.servers import on

_SECONDS, _SPARE_BYTES = 30, 2 << 30
_CODE = "x = foo(1)\n" * 450_000
_BIASES = dict.fromkeys(map(str, range(10**6)), 1)
_WIDE = {"type": "object", "properties": {f"p{at}": {"type": "string"} for at in range(5000)}}
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_PARSE = {"text": "def parse(self, line):\n"}


@pytest.fixture
def capped(served):
    """The server, with little more memory for its front end than that has now."""
    front_end = psutil.Process(served.server.pid)
    before = front_end.rlimit(resource.RLIMIT_DATA)
    front_end.rlimit(resource.RLIMIT_DATA, (front_end.memory_info().data + _SPARE_BYTES, before[1]))
    yield served.server
    front_end.rlimit(resource.RLIMIT_DATA, before)


def _sampling(text="def", **params):
    return "/generate", {"text": text, "sampling_params": {"max_new_tokens": 1, **params}}


def _chat(text="def f():", route=_CHAT, **fields):
    messages = [{"role": "user", "content": text}]
    return route, {"model": "demo", "messages": messages, "max_tokens": 1, **fields}


def _arrays(depth):
    return json.loads('{"type": "array", "items": ' * depth + '{"type": "integer"}' + "}" * depth)


def _formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


_TOO_LONG = "context length (640 tokens)", "characters"
_TOO_LARGE = {  # what the reply must say, and the request
    "stop": (("stop", "1024"), _sampling(stop=["a" * 2000])),
    "stop tokens": (("stop_token_ids", "65536"), _sampling(stop_token_ids=[5] * 70_000)),
    "regex": (("regex", "65536"), _sampling(regex="a" * 70_000)),
    "images": (("image_data", "1024"), ("/generate", {**_PARSE, "image_data": ["AAAA"] * 2000})),
    "tools": (("tools", "2048"), _chat(tools=[_tool(f"f{at}", {}) for at in range(3000)])),
    "text": (_TOO_LONG, _sampling(_CODE)),
    "text in a batch": (_TOO_LONG, _sampling(["a", _CODE])),
    "completion": (_TOO_LONG, (_COMPLETIONS, {"model": "demo", "prompt": _CODE})),
    "chat": (_TOO_LONG, _chat(_CODE)),
    "message": (_TOO_LONG, _chat(_CODE, "/v1/messages")),
    "response": (_TOO_LONG, ("/v1/responses", {"input": _CODE})),
    "score": (_TOO_LONG, ("/v1/score", {"model": "demo", "query": _CODE, "items": ["a"]})),
    "ollama": (_TOO_LONG, _chat(_CODE, "/api/chat", stream=False)),
    "tokenize": (_TOO_LONG, ("/tokenize", {"model": "demo", "prompt": _CODE})),
    "biases": (("logit_bias", "65536"), _sampling(logit_bias=_BIASES)),
    "biases in a chat": (("logit_bias", "65536"), _chat(logit_bias=_BIASES)),
    "schema": (("response_format", "64"), _chat(response_format=_formatted(_arrays(900)))),
    "schema as text": (("json_schema", "64"), _sampling(json_schema=json.dumps(_arrays(900)))),
    "wide schema": (("json_schema", "1024"), _chat(response_format=_formatted(_WIDE))),
    "tool's schema": (("tools", "64"), _chat(tools=[_tool("f", _arrays(900))])),
    "messages": (("messages", "262144"), _chat(messages=[{"role": "user", "content": ""}] * 10**5)),
    "values": (("The body", "8388608"), ("/generate", {"input_ids": [5] * 9_000_000})),
    "sequences": (("times n", "4096"), _sampling(["a"] * 4096, n=4096)),
    "completions": (
        ("times n", "4096"),
        (_COMPLETIONS, {"model": "demo", "prompt": ["a"] * 100, "n": 100}),
    ),
    "embeddings": (("prompts", "4096"), ("/encode", {"text": ["a"] * 5000})),
    "copied biases": (
        ("logit_bias", "1048576"),
        _sampling(["a"] * 2000, logit_bias=dict.fromkeys(map(str, range(1000)), 1)),
    ),
}


@on("dflash")
@pytest.mark.parametrize("case", _TOO_LARGE)
def test_a_request_past_a_limit_is_refused_with_its_field_and_the_limit(capped, case):
    words, (route, body) = _TOO_LARGE[case]
    if route == "/v1/responses":
        body = {**body, "model": capped.call("/v1/models")["data"][0]["id"]}
    status, text = send(capped, route, body, _SECONDS)
    assert status in (400, 413) and all(word in text for word in words), (status, text[:300])


@on("dflash", "two-front-ends")
def test_a_body_of_too_many_bytes_is_refused(served, capped):
    status, text = send(capped, *_chat(user="a" * (257 << 20)), _SECONDS)
    assert status == 413 and "256 MiB" in text, (status, text[:300])
    assert_it_still_serves(served)


@on("dflash")
def test_a_request_within_the_limits_is_answered(served, capped):
    for route, body in (
        _chat(response_format=_formatted(_arrays(60))),
        _chat(user='\\",[{' * 3_000_000),  # inside a string, these are no values
        _sampling(["a"] * 4, n=4, logit_bias=dict.fromkeys(map(str, range(1000)), 1)),
        ("/tokenize", {"model": "demo", "prompt": _CODE[:50_000]}),
    ):
        status, text = send(capped, route, body, _SECONDS)
        assert status == 200, text[:300]
    assert_it_still_serves(served)


@on("dflash")
def test_a_stop_regex_that_would_backtrack_does_not_stall_the_scheduler(capped):
    def answer(**params):
        body = {**_PARSE, "sampling_params": {**GREEDY, "max_new_tokens": 60, **params}}
        return send(capped, "/generate", body, _SECONDS)

    whole = json.loads(answer()[1])["text"]
    assert "?" not in whole
    for pattern in (r"(\w+\s?)+\?", r"(?s)(.|..){1,200}\?"):
        status, text = answer(stop_regex=pattern)
        is_refused = status == 400 and "stop_regex" in text  # as SGLang 1.0 does
        assert is_refused or json.loads(text)["text"] == whole
    status, text = answer(stop_regex=r"(?<=a)b")
    assert status == 400 and "stop_regex" in text and "look-around" in text
