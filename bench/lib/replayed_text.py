"""Real text that stands for a target's picks: pairs of prompt and answer, in SmolLM2's tokens.

Edits are this repository's: a file before a commit is the prompt, and after it the answer. Prose is
Python's reference manual, with half of a topic as the prompt.
"""

import subprocess
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXTS, _ANSWER_TOKENS = 24, 512

Pair = tuple[list[int], list[int]]


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", "-C", ROOT, *arguments], text=True)


def _edits(revision: str) -> Iterator[tuple[str, str]]:
    """The first Python file that each commit changed, latest first."""
    for commit in _git("rev-list", "--min-parents=1", revision).split():
        changed = _git("diff", "--name-only", "--diff-filter=M", f"{commit}~", commit, "--", "*.py")
        for name in changed.splitlines()[:1]:
            yield _git("show", f"{commit}~:{name}"), _git("show", f"{commit}:{name}")


def _prose() -> Iterator[tuple[str, str]]:
    for text in sorted(text for text in topics.values() if len(text) > 4000):
        words = " ".join(text.split())
        yield words[: len(words) // 2], words[len(words) // 2 :]


def pairs_by_kind(revision: str) -> dict[str, list[Pair]]:
    encode = AutoTokenizer.from_pretrained(TOKENIZER).encode
    return {
        kind: [(encode(old), encode(new)[:_ANSWER_TOKENS]) for old, new in islice(texts, _TEXTS)]
        for kind, texts in (("Edits", _edits(revision)), ("Prose", _prose()))
    }


def describe(revision: str) -> dict[str, str]:
    return {"tokenizer": TOKENIZER, "revision": _git("rev-parse", "--short", revision).strip()}
