"""The tokens a step that copying alone gives, when real text is replayed as the target's picks.

No model runs, so nothing is timed.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/replay.py`

import torch

from bench.lib import replayed_text
from sglang_ddtree import ops
from sglang_ddtree.ops.copying import Copier
from sglang_ddtree.ops.tree import lone_root_shape

FORMAT_VERSION = 1
_WIDTHS = 4, 8, 17, 33


def tokens_per_step(pairs: list[replayed_text.Pair], width: int) -> float:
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
    rows = {}
    for kind, pairs in replayed_text.pairs_by_kind(args.revision).items():
        rows[kind] = {width: tokens_per_step(pairs, width) for width in _WIDTHS}
        print(f"{kind}, {len(pairs)} texts: {rows[kind]}")
    results = {
        "format_version": FORMAT_VERSION,
        **replayed_text.describe(args.revision),
        "rows": rows,
    }
    (args.out / "replay.json").write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
