"""The tokens a step that copying alone gives, when real text is replayed as the target's picks.

Edits are this repository's: a file before a commit is the prompt, and after it the answer. Prose is
Python's reference manual, with half of a topic as the prompt. No model runs, so nothing is timed.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from sglang_ddtree import ops
from sglang_ddtree.ops.copying import Copier
from sglang_ddtree.ops.tree import lone_root_shape

FORMAT_VERSION = 1
ROOT = Path(__file__).resolve().parents[1]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WIDTHS, _TEXTS, _ANSWER_TOKENS = (4, 8, 17, 33), 24, 512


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


def tokens_per_step(pairs: list[tuple[list[int], list[int]]], width: int) -> float:
    """One copier serves the pairs of prompt and answer in turn, and learns as it goes."""
    copier = Copier(1, max(len(prompt + answer) for prompt, answer in pairs) + width, "cpu")
    zero, steps = torch.zeros(1, 1, dtype=torch.int64), 0
    for prompt, answer in pairs:
        text = torch.tensor(prompt + answer + [-1] * width)
        copier.texts[0, : len(text)] = text  # it reads nothing past a root
        end = len(prompt)
        while end < len(prompt + answer) - 1:
            root = ops.Tree(text[end] + zero, *lone_root_shape(1, "cpu"), 0)
            grafted = copier.graft(zero[0], zero[0] + end, root, width)
            accepted = ops.accept_tree(grafted.tree, text[end + 1 + grafted.tree.depths])
            copier.learn(grafted, accepted)
            end, steps = end + int(accepted.lengths), steps + 1
    return sum(len(answer) - 1 for _, answer in pairs) / steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--revision", default="HEAD", help="the latest commit whose edit is taken")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    encode, rows = AutoTokenizer.from_pretrained(TOKENIZER).encode, {}
    for kind, texts in (("Edits", _edits(args.revision)), ("Prose", _prose())):
        pairs = [(encode(old), encode(new)[:_ANSWER_TOKENS]) for old, new in islice(texts, _TEXTS)]
        rows[kind] = {width: tokens_per_step(pairs, width) for width in _WIDTHS}
        print(f"{kind}, {len(pairs)} texts: {rows[kind]}")
    results = {"format_version": FORMAT_VERSION, "tokenizer": TOKENIZER, "rows": rows}
    results["revision"] = _git("rev-parse", "--short", args.revision).strip()
    (args.out / "replay.json").write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
