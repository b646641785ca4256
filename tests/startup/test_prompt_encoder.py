"""A prompt in cached chunks has exactly the ids of the whole."""

import itertools
import json
import random
import tracemalloc
from pathlib import Path

import pytest
import tiktoken
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

from sglang_ddtree.patches.prompt_encoder import ChunkCache, encoder_for
from tests.support.models import TARGET

SOURCE = Path(json.decoder.__file__).read_text()
ODD = [
    *("<|end|>", "<|im_end|>", "<|user|>", "<think>", "<|end", "|>", "<|im_", "<|end|>x"),
    *(
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "\x1c",
        "\u3000",
        "e",
        "\u0301",
        "ﬁ",
        "汉字",
        "🙂",
        "'s",
        "12",
    ),
]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def fast(added=(), **parts):
    """The bundled tokenizer, with some of its parts replaced."""
    backend = Tokenizer.from_file(str(TARGET / "tokenizer.json"))
    backend.add_tokens(list(added))
    for name, part in parts.items():
        setattr(backend, name, part)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def qwen():
    model = json.loads((TARGET / "tokenizer.json").read_text())["model"]
    merges = list(map(tuple, model["merges"]))
    tokenizer = transformers.Qwen2Tokenizer(vocab=model["vocab"], merges=merges)
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("<|end|>", "<think>")])
    return tokenizer


def llama_3():
    steps = [
        pre_tokenizers.Split(Regex(LLAMA_3), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    bos = processors.TemplateProcessing("<|system|> $A", special_tokens=[("<|system|>", 0)])
    return fast(pre_tokenizer=pre_tokenizers.Sequence(steps), post_processor=bos)


class TikTokenTokenizer:
    """Cuts a text as Kimi's remote code does: into windows, and within long runs. Both limits are
    smaller here, so that prompts reach them often."""

    __module__ = "tokenization_kimi"
    WINDOW, LONGEST_RUN = 9_000, 300

    def __init__(self, specials=("<|im_end|>", "<|end|>", "<think>")):
        backend = fast()
        texts = {backend.decode([token]) for token in range(6, 1017)}
        words = {bytes([byte]) for byte in range(256)} | {text.encode() for text in texts}
        ranks = {word: rank for rank, word in enumerate(sorted(words, key=lambda w: (len(w), w)))}
        self.model = tiktoken.Encoding(
            "kimi",
            pat_str=LLAMA_3,
            mergeable_ranks=ranks,
            special_tokens={name: len(ranks) + index for index, name in enumerate(specials)},
        )

    def encode(self, text, add_special_tokens=None):
        return [
            token
            for start in range(0, len(text), self.WINDOW)
            for part in self._split_whitespaces_or_nonwhitespaces(
                text[start : start + self.WINDOW], self.LONGEST_RUN
            )
            for token in self.model.encode(part, allowed_special="all")
        ]

    @staticmethod
    def _split_whitespaces_or_nonwhitespaces(text, longest):
        cuts, at = [0], 0
        for _, run in itertools.groupby(text, str.isspace):
            start, at = at, at + len(list(run))
            cuts += range(start + longest, at, longest)
        return [text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])]


SAFE = {
    "bundled": fast,
    "qwen": qwen,
    "llama 3": llama_3,
    "prefix space": lambda: fast(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "normalizers": lambda: fast(
        [AddedToken("fi", normalized=True)],
        normalizer=normalizers.Sequence(
            [normalizers.NFKC(), normalizers.Strip(), normalizers.Prepend("_")]
        ),
    ),
    "overlapping tokens": lambda: fast(
        [AddedToken(name, normalized=False) for name in ("<|end|>x", "|><|", "end|> ")]
    ),
    "kimi": TikTokenTokenizer,
}
UNSAFE = {
    "lstrip": lambda: fast([AddedToken("<a>", lstrip=True)]),
    "rstrip": lambda: fast([AddedToken("<a>", rstrip=True)]),
    "single word": lambda: fast([AddedToken("<a>", single_word=True)]),
    "metaspace": lambda: fast(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first")),
    "slow": transformers.ByT5Tokenizer,
    "kimi with overlapping tokens": lambda: TikTokenTokenizer(("<|im_end|>", "<|im_end|>x")),
    "kimi without the token": lambda: TikTokenTokenizer(("<|end|>",)),
}


def message(rng):
    def odd():
        return "".join(rng.choices(ODD, k=rng.randrange(4)))

    start = rng.randrange(len(SOURCE))
    body = SOURCE[start : start + rng.choice([0, 30, 600, 3000])]
    if rng.random() < 0.1:
        body += rng.choice([" ", "self", "<|im_end|>"]) * rng.randrange(20, 400)
    return f"{odd()}{body}{odd()}<|end|>{odd()}<|im_end|>"


@pytest.mark.parametrize("name", SAFE)
def test_a_growing_and_edited_conversation_has_the_ids_of_the_whole(name):
    tokenizer, rng = SAFE[name](), random.Random(0)
    encoder = encoder_for(tokenizer, ChunkCache(200_000))  # which overflows
    for _ in range(6):
        text = ""
        for _ in range(10):
            if rng.random() < 0.2:
                text = text[: rng.randrange(len(text) + 1)]
            text += "".join(message(rng) for _ in range(3))
            options = rng.choice([{}, {}, {"add_special_tokens": False}])
            assert encoder.encode(text, options, "salt") == tokenizer.encode(text, **options)


@pytest.mark.parametrize("name", UNSAFE)
def test_a_tokenizer_without_safe_cuts_is_left_alone_with_a_warning(name, caplog):
    assert encoder_for(UNSAFE[name](), ChunkCache()) is None
    assert caplog.text.count("each chat is tokenized whole") == 1


class CountingCache(ChunkCache):
    characters = 0

    def encode(self, chunks, salt, encode_batch):
        def counted(new):
            self.characters += sum(map(len, new))
            return encode_batch(new)

        return super().encode(chunks, salt, counted)


@pytest.mark.parametrize("name", ["qwen", "llama 3", "kimi"])
def test_only_the_end_of_a_long_conversation_is_tokenized_unless_the_salt_differs(name):
    encoder = encoder_for(SAFE[name](), cache := CountingCache())
    options = {"add_special_tokens": False} if name == "llama 3" else {}
    turns = [f"{turn} {SOURCE[turn : turn + 500]}<|end|><|im_end|>" for turn in range(400)]

    def tokenized(count, salt):
        cache.characters = 0
        encoder.encode("".join(turns[:count]), options, salt).clear()  # the list is the caller's
        return cache.characters

    assert tokenized(399, "a") > 200_000
    assert 500 < tokenized(400, "a") < 4000
    assert tokenized(400, "b") > 200_000


def test_the_cache_keeps_to_its_capacity_and_drops_the_least_recently_used():
    def encode(chunk, salt="a"):
        cache.encode([chunk], salt, lambda new: [[*range(1000, 1500)] for _ in new])

    cache = CountingCache(200_000)
    tracemalloc.start()
    for index in range(200):
        encode("kept")
        encode(f"{index}🙂" * 200, salt=f"{index}" * 1000)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 50_000 < held < 200_000
    cache.characters = 0
    encode("kept")
    assert cache.characters == 0
