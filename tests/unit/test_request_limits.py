"""The limits at sizes that the demo's context does not reach."""

import asyncio
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from sglang_ddtree.patches import long_texts, request_limits
from tests.support.models import TARGET


@pytest.mark.parametrize("run", [" " * 1000, "\n" + " " * 31, " " * 200 + "<|im_end|>"])
def test_a_long_text_is_refused_only_if_it_cannot_fit(run):
    tokenizer, text = AutoTokenizer.from_pretrained(TARGET), run * (300_000 // len(run))
    tokens = len(tokenizer.encode(text))

    def check(context, truncates=False):
        manager = SimpleNamespace(tokenizer=tokenizer, allow_auto_truncate=truncates)
        manager.model_config = SimpleNamespace(context_len=context)
        asyncio.run(long_texts.check(manager, "text", [text]))

    assert len(text) > 8 * tokens  # or its length alone would let it pass
    check(tokens)
    check(tokens // 3, truncates=True)
    with pytest.raises(ValueError, match=f"text is longer .* context length .{tokens // 3} tokens"):
        check(tokens // 3)


def test_an_agents_request_is_within_the_limits():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
    properties = {f"p{at}": {"type": "string", "description": "a"} for at in range(20)}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
    request_limits.check_body({"messages": turn * 10_000, "tools": [tool] * 1000})
    request_limits.check_body({"input_ids": [list(range(1 << 18))] * 8})
    with pytest.raises(ValueError, match="input_ids has more JSON values than .* 262144"):
        request_limits.check_body({"input_ids": [*range(1 << 18), "a"]})


def test_the_samples_of_a_long_prompt_are_limited():
    request_limits.check_samples(1 << 18, 128)
    with pytest.raises(ValueError, match="n = 129 samples, but the limit is 33554432"):
        request_limits.check_samples(1 << 18, 129)
