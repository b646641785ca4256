"""Encodes a chat prompt to exactly the tokenizer's ids, reusing the chunks that it has seen.

A prompt is cut only where the tokenizer itself cuts it. The cuts are chosen from the start of the
text on, so a conversation's earlier chunks stay the same as it grows.
"""

import logging
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from sglang.srt.entrypoints.openai.parallel_prompt_encode import _cuts_at, _plan_for, split_prompt
from sglang.srt.utils.patch_tokenizer import _is_kimi_tiktoken_tokenizer

if TYPE_CHECKING:
    import tiktoken
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

CACHE_BYTES = 128 << 20
_ENTRY_BYTES = 200  # a key's tuple, and its place in the dictionary
_KIMI_END = "<|im_end|>"
_WHITESPACE = re.compile(r"\s")

_EncodeBatch = Callable[[list[str]], Iterable[list[int]]]


class ChunkCache:
    """The ids of the most recently used chunks of text, by salt, in at most `capacity` bytes."""

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        self._capacity, self._used = capacity, 0
        self._entries: OrderedDict[tuple[str, str], tuple[int, ...]] = OrderedDict()
        self._ints: dict[int, int] = {}  # one object for each id, so that a token takes 8 bytes
        self._lock = threading.Lock()

    def encode(self, chunks: list[str], salt: str, encode_batch: _EncodeBatch) -> list[int]:
        keys = [(salt, chunk) for chunk in chunks]
        with self._lock:
            if missing := [key for key in dict.fromkeys(keys) if key not in self._entries]:
                encoded = encode_batch([chunk for _, chunk in missing])
                for key, new in zip(missing, encoded, strict=True):
                    self._entries[key] = tuple(map(self._ints.setdefault, new, new))
                    self._used += _size(key, self._entries[key])
            ids: list[int] = []
            for key in keys:
                ids += self._entries[key]
                self._entries.move_to_end(key)
            while self._used > self._capacity:
                self._used -= _size(*self._entries.popitem(last=False))
        return ids


def _size(key: tuple[str, str], ids: tuple[int, ...]) -> int:
    """A string's own size may change, so this counts the most that a character takes."""
    return 4 * sum(map(len, key)) + sys.getsizeof(ids) + _ENTRY_BYTES


class Encoder(Protocol):
    def encode(self, text: str, options: dict[str, bool], salt: str) -> list[int]:
        """The ids of `tokenizer.encode(text, **options)`."""


def encoder_for(tokenizer: "PreTrainedTokenizerBase", cache: ChunkCache) -> Encoder | None:
    """None, and a line in the log, for a tokenizer that has no known safe cuts."""
    if _plan_for(tokenizer) is not None:
        return _FastEncoder(tokenizer, cache)
    if _is_kimi_tiktoken_tokenizer(tokenizer) and _KimiEncoder.supports(tokenizer):
        return _KimiEncoder(tokenizer, cache)
    logger.warning(
        "ddtree: %s may give other ids for a prompt in parts, so each chat is tokenized whole.",
        type(tokenizer).__name__,
    )
    return None


class _FastEncoder:
    """For Hugging Face's fast tokenizers, with the cuts of SGLang's parallel encoder."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", cache: ChunkCache) -> None:
        self._tokenizer, self._cache = tokenizer, cache
        _, self._specials_added, *self._patterns = _plan_for(tokenizer)

    def encode(self, text: str, options: dict[str, bool], salt: str) -> list[int]:
        if self._specials_added and options.get("add_special_tokens", True):
            return self._tokenizer.encode(text, **options)
        # With no limit on their number, the chunks' size does not depend on the text's.
        chunks = split_prompt(text, *self._patterns, max_chunks=sys.maxsize)
        return self._cache.encode(chunks, salt, self._encode_batch)

    def _encode_batch(self, chunks: list[str]) -> list[list[int]]:
        return self._tokenizer(chunks, add_special_tokens=False)["input_ids"]


class _KimiEncoder:
    """For Kimi's tiktoken tokenizer, which also cuts a text by length, even inside a token.

    Its own `encode` therefore runs, on a view of it in which the two slow parts are replaced.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", cache: ChunkCache) -> None:
        self._tokenizer, self._cache = tokenizer, cache

    @staticmethod
    def supports(tokenizer: "PreTrainedTokenizerBase") -> bool:
        specials = getattr(getattr(tokenizer, "model", None), "special_tokens_set", ())
        return _KIMI_END in specials and _cuts_at(_KIMI_END, specials)

    def encode(self, text: str, options: dict[str, bool], salt: str) -> list[int]:
        if options:  # with any, it takes transformers' generic path
            return self._tokenizer.encode(text, **options)
        view = _KimiView(self._tokenizer, self._cache, salt)
        return type(self._tokenizer).encode(view, text)


class _KimiView:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", cache: ChunkCache, salt: str) -> None:
        self._tokenizer = tokenizer
        self.model = _CachedTiktoken(tokenizer.model, cache, salt)

    def __getattr__(self, name: str) -> object:
        return getattr(self._tokenizer, name)

    def _split_whitespaces_or_nonwhitespaces(self, text: str, longest: int) -> Iterable[str]:
        """The original cuts runs of over `longest`, in a Python loop over every character."""
        if any(_uniform_blocks(text, longest // 2)):
            return self._tokenizer._split_whitespaces_or_nonwhitespaces(text, longest)
        return [text]


def _uniform_blocks(text: str, size: int) -> Iterator[bool]:
    """Whether each block is all whitespace or has none. A run of twice the size covers one."""
    for start in range(0, len(text) - size + 1, size):
        block = text[start : start + size]
        yield block.isspace() or not _WHITESPACE.search(block)


class _CachedTiktoken:
    """tiktoken encodes the text between special tokens piece by piece."""

    _END = re.compile(re.escape(_KIMI_END))

    def __init__(self, model: "tiktoken.Encoding", cache: ChunkCache, salt: str) -> None:
        self._model, self._cache, self._salt = model, cache, salt

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def encode(self, text: str, **options: Any) -> list[int]:
        if options != {"allowed_special": "all"}:
            return self._model.encode(text, **options)
        chunks = split_prompt(text, self._END, None, max_chunks=sys.maxsize)
        return self._cache.encode(
            chunks, self._salt, lambda new: [self._model.encode(each, **options) for each in new]
        )
