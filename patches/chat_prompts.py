"""Keeps the front end from tokenizing and decoding a whole conversation again in every turn."""

import functools
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from sglang.srt.environ import envs

from sglang_ddtree.compat import hooks
from sglang_ddtree.patches.status import State, Status

if TYPE_CHECKING:
    from sglang.srt.entrypoints.openai.protocol import (
        ChatCompletionRequest,
        MessageProcessingResult,
        ResponsesRequest,
    )
    from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
    from transformers import PreTrainedTokenizerBase

    from sglang_ddtree.patches.prompt_encoder import Encoder

_OPENAI = "sglang.srt.entrypoints.openai"
_CHAT = f"{_OPENAI}.serving_chat.OpenAIServingChat"

_Prompt = tuple[str, str | list[int]]  # a field of `GenerateReqInput`, and its value

_salt: ContextVar[str] = ContextVar("salt", default="")


def apply() -> Status:
    """The ranks only report it: the hooks are the front end's."""
    if not envs.SGLANG_PARALLEL_PROMPT_ENCODE.get():
        return Status(State.NOT_NEEDED, "SGLANG_PARALLEL_PROMPT_ENCODE is off")
    return Status(State.APPLIED, "only a chat's new text is tokenized, if the tokenizer allows it")


def install_front_end_hooks() -> None:
    has_chats = "sglang.srt.entrypoints.http_server" in sys.modules  # `sglang.Engine` has none
    if not has_chats or apply().state is not State.APPLIED:
        return
    hooks.wrap_front_end(f"{_CHAT}._apply_jinja_template", _salt_chat)
    hooks.wrap_front_end(
        f"{_OPENAI}.serving_responses.OpenAIServingResponses._make_request", _salt_response
    )
    hooks.wrap_front_end(f"{_OPENAI}.parallel_prompt_encode.parallel_prompt_encode", _encode)
    hooks.wrap_front_end(f"{_CHAT}._render_and_encode_chat_template", _skip_decoding)
    hooks.wrap_front_end(f"{_CHAT}._engine_prompt", _decode_if_needed)


@contextmanager
def _salted(request: "ChatCompletionRequest | ResponsesRequest") -> Iterator[None]:
    """What separates requests in the prefix cache separates them here."""
    token = _salt.set(_salt.get() or repr((request.cache_salt, request.extra_key)))
    try:
        yield
    finally:
        _salt.reset(token)


def _salt_chat(
    original: Callable[..., "MessageProcessingResult"],
    serving: "OpenAIServingChat",
    request: "ChatCompletionRequest",
    *args: object,
    **named: object,
) -> "MessageProcessingResult":
    with _salted(request):
        return original(serving, request, *args, **named)


async def _salt_response(
    original: Callable[..., Awaitable[object]],
    serving: "OpenAIServingChat",
    request: "ResponsesRequest",
    *args: object,
    **named: object,
) -> object:
    """The chat request that SGLang makes of this one has no salt."""
    with _salted(request):
        return await original(serving, request, *args, **named)


@functools.cache
def _encoder_for(tokenizer: "PreTrainedTokenizerBase") -> "Encoder | None":
    from sglang_ddtree.patches import prompt_encoder  # it imports SGLang's HTTP side

    return prompt_encoder.encoder_for(tokenizer, prompt_encoder.ChunkCache())


def _encode(
    original: Callable[..., list[int]],
    tokenizer: "PreTrainedTokenizerBase",
    text: str,
    options: dict[str, bool] | None = None,
) -> list[int]:
    if not (salt := _salt.get()) or (encoder := _encoder_for(tokenizer)) is None:
        return original(tokenizer, text, options)
    return encoder.encode(text, options or {}, salt)


def _skip_decoding(
    original: Callable[..., tuple[list[int], str | None]], *args: object, **named: Any
) -> tuple[list[int], str]:
    """For a multimodal model SGLang decodes every prompt, and keeps both forms with no salt.

    Only `_engine_prompt` needs the text, as a rule for a request with media.
    """
    ids, _ = original(*args, **{**named, "use_cache": False})
    return ids, ""


def _decode_if_needed(
    original: Callable[..., _Prompt],
    serving: "OpenAIServingChat",
    messages: "MessageProcessingResult",
    is_multimodal: bool,
) -> _Prompt:
    # The chat route asks this itself, but /v1/responses would tokenize the text once more.
    if serving._can_reuse_text_only_prompt_ids(messages, is_multimodal):
        return "input_ids", messages.prompt_ids
    field, prompt = original(serving, messages, is_multimodal)
    if field == "text" and not prompt:
        return field, serving.tokenizer_manager.tokenizer.decode(messages.prompt_ids)
    return field, prompt
