"""Requests with odd values in any of their fields, for every route that generates or scores."""

import functools
import json
import urllib.error
from typing import get_type_hints

import pydantic
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.openai import protocol
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams

_NUMBERS = [0, 1, -1, -2, 2, 3, 700, 99_999, 2**31, 10**12, -(10**12), 2**63, 0.5, 1e-300, 1e300]
_TEXTS = ["", " ", "a", "(", "a{99999999999}", "[]", "\0", "é" * 300]
_SCALARS = [None, True, False, *_NUMBERS, *_TEXTS]
_CHAT = [{"role": "user", "content": "def f():"}]
_ROUTES = {  # a good body, and the class with the route's fields
    "/generate": ({"text": "def f():"}, GenerateReqInput),
    "/v1/completions": (
        {"model": "demo", "prompt": "def f():", "max_tokens": 5},
        protocol.CompletionRequest,
    ),
    "/v1/chat/completions": (
        {"model": "demo", "messages": _CHAT, "max_tokens": 5},
        protocol.ChatCompletionRequest,
    ),
    "/v1/responses": (
        {"model": "demo", "input": "def f():", "max_output_tokens": 5, "store": False},
        protocol.ResponsesRequest,
    ),
    "/v1/messages": (
        {"model": "demo", "messages": _CHAT, "max_tokens": 5},
        AnthropicMessagesRequest,
    ),
    "/v1/score": (
        {"model": "demo", "query": "def", "items": [" f", " g"], "label_token_ids": [5, 6]},
        protocol.ScoringRequest,
    ),
}
_PROMPTS = [
    {"text": "a"},
    {"input_ids": [5, 6]},
    {"text": ["a", "b"]},
    {"input_ids": [[5], [6, 7]]},
]
# Odd values here mean a long answer or many, not a bad request.
_COUNTS = ("n", "beam_width", "max_tokens", "max_new_tokens", "max_completion_tokens")
_COUNTS += ("max_output_tokens", "best_of")
_ADDRESSES = ("encoder_urls", "bootstrap_host", "image_data", "video_data", "audio_data")


def odd_value(rng, depth=0):
    kind = rng.choices(["scalar", "list", "object"], [6, 3 * (depth < 3), depth < 2])[0]
    if kind == "list":
        return [odd_value(rng, depth + 1)] * rng.randrange(3)
    if kind == "object":
        keys = ["5", "-1", "99999", "id", "offset", "type", "thinking_budget", "ddtree_steps"]
        return {key: odd_value(rng, depth + 1) for key in rng.sample(keys, rng.randrange(3))}
    return rng.choice(_NUMBERS if rng.random() < 0.4 else _SCALARS)


@functools.cache
def _fields_of(declaring):
    kinds = get_type_hints(declaring)
    known = getattr(declaring, "model_fields", kinds)
    return {field: kinds[field] for field in known if field not in _ADDRESSES}


@functools.cache
def _adapter(declaring, field):
    try:
        return pydantic.TypeAdapter(_fields_of(declaring)[field])
    except pydantic.PydanticSchemaGenerationError:
        return pydantic.TypeAdapter(object)


def _has_its_type(declaring, field, value):
    try:
        return _adapter(declaring, field).validate_python(value) is not None
    except (ValueError, TypeError, AttributeError):
        return False


def _spoil(rng, body, declaring):
    """Mostly with a value of the field's type, since another is refused at the door."""
    field = rng.choice(list(_fields_of(declaring)))
    values = [odd_value(rng) for _ in range(40 if rng.random() < 0.85 else 1)]
    value = next((each for each in values if _has_its_type(declaring, field, each)), values[0])
    if not (field in _COUNTS and value in (None, 700)):
        body[field] = value


def draw(rng):
    """A route and a body."""
    route = rng.choices(list(_ROUTES), [8, 2, 3, 1, 1, 1])[0]
    good, declaring = _ROUTES[route]
    body, sampling = dict(good), {"max_new_tokens": 5}
    if route == "/generate":
        body = {**rng.choice(_PROMPTS), "sampling_params": sampling}
        body["return_logprob"] = rng.random() < 0.4
    for _ in range(rng.choice((1, 1, 1, 2))):
        if route == "/generate" and rng.random() < 0.5:
            _spoil(rng, sampling, SamplingParams)
        else:
            _spoil(rng, body, declaring)
    return route, body


def send(server, route, body, timeout=120):
    """The reply's status and its text."""
    try:
        return 200, json.dumps(server.call(route, body, timeout))
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()
