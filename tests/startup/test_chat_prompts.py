"""SGLang's own front end gives the scheduler the same prompts with our hooks as without."""

import json
import sys

import pytest

from tests.support import models, warm

_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}<|assistant|>"
)
_PROGRAM = """
import asyncio, json, sys
from sglang_ddtree.compat.cpu import environment
environment.prepare()
from sglang.srt import plugins, runtime_context
from sglang.srt.entrypoints import api_contract, engine, http_server
from sglang.srt.entrypoints.openai import protocol, serving_responses
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.server_args import PortArgs, prepare_server_args
from sglang.srt.utils import field_validators
from sglang_ddtree.compat import hooks
from sglang_ddtree.patches import prompt_encoder
plugins.load_plugins()
flags = f"--model-path {sys.argv[1]} --chat-template {sys.argv[2]} --attention-backend ddtree"
args = prepare_server_args(f"{flags} --device cpu".split())
args.resolve_once()
runtime_context.publish(args, role="tokenizer")
manager, templates = engine.init_tokenizer_manager(args, PortArgs.init_new(args))
manager.max_req_input_len = manager.max_req_len = 1000  # which the scheduler would report
serving = serving_responses.OpenAIServingResponses(manager, templates)

salts, decoded = [], []
hooks.wrap(
    "sglang_ddtree.patches.prompt_encoder.ChunkCache.encode",
    lambda original, *args: salts.append(args[2]) or original(*args),
)
decode = manager.tokenizer.decode
manager.tokenizer.decode = lambda ids, **named: decoded.append(len(ids)) or decode(ids, **named)
talk = [{"role": role, "content": f"x = {n}\\n" * 200}
        for n in range(3) for role in ("user", "assistant")]
image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

def chat(content="Go on.", **fields):
    messages = [*talk, {"role": "user", "content": content}] if content else talk
    request = protocol.ChatCompletionRequest(model="m", messages=messages, **fields)
    request, _ = serving._convert_to_internal_request(request)
    return request.input_ids or request.text

def response(**fields):
    request = protocol.ResponsesRequest(model="m", input=talk[:-1], **fields)
    return asyncio.run(serving._make_request(request, None, manager.tokenizer))[2][0]

def validated(ids):
    try:
        outcome = field_validators.validate_optional_list_i64_1d_2d(ids)
    except ValueError as error:
        outcome = str(error)
    return [outcome, api_contract.generate_contract_error({"input_ids": ids})]

def scheduled(ids):
    (request := GenerateReqInput(input_ids=ids)).normalize_batch_and_arguments()
    manager._init_req_state(request)
    try:
        return list(asyncio.run(manager._tokenize_one_request(request)).input_ids)
    except ValueError as error:
        return str(error)

found = {"scheduled": [scheduled([5, last]) for last in (1023, 1024, -1, 2**63, 2**70)]}
for name in ("ours", "stock"):
    hooks.set_front_end(name == "ours")
    del salts[:], decoded[:]
    own = found[name] = {"text": chat(), "response": response()}
    own["decoded"] = max(decoded, default=0)
    chat(cache_salt="a"), response(cache_salt="a"), chat(cache_salt="b"), chat(extra_key="a")
    own["salts"] = [salts.index(salt) for salt in salts]
    own["image"] = chat([image, {"type": "text", "text": "And this?"}])
    own["continued"] = chat(None, continue_final_message=True)
    lists = [[1, 2], [[1], [2]], [], [1, -1], [1, True], [1, 2.0], [1, 2**63], [[1], 2], [1, "2"]]
    own["validated"] = list(map(validated, lists))
found["response"] = manager.tokenizer.encode(found["stock"]["response"])
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    model = models.write_qwen3_vl(tmp_path_factory.mktemp("model"))
    (template := model / "parts.jinja").write_text(_TEMPLATE)
    done = warm.run([sys.executable, "-c", _PROGRAM, str(model), str(template)])
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_prompts_are_stocks(found):
    ours, stock = found["ours"], found["stock"]
    assert ours["text"] == stock["text"] and len(ours["text"]) > 2000
    assert ours["continued"] == stock["continued"]
    assert ours["image"] == stock["image"] and "<|image_pad|>" in ours["image"]
    assert ours["response"] == found["response"]  # stock tokenizes that text later


def test_a_prompt_without_media_is_not_decoded(found):
    assert found["ours"]["decoded"] < 10 < 2000 < found["stock"]["decoded"]


def test_each_route_passes_its_salt_to_the_cache(found):
    assert found["ours"]["salts"] == [0, 0, 2, 2, 4, 5]
    assert found["stock"]["salts"] == []


def test_input_ids_are_judged_as_stock_judges_them(found):
    pairs = zip(found["ours"]["validated"], found["stock"]["validated"], strict=True)
    for (ours, our_error), (stocks, stocks_error) in pairs:
        assert ours == stocks
        assert our_error == (stocks_error and f"input_ids: {stocks_error}")
    assert sum(bool(error) for _, error in found["ours"]["validated"]) == 4


def test_an_id_outside_the_vocabulary_is_named_however_large(found):
    valid, *errors = found["scheduled"]
    assert valid == [5, 1023]
    for error, token in zip(errors, (1024, -1, 2**63, 2**70), strict=True):
        assert error.startswith(f"input_ids has token {token},")
