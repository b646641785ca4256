"""Time the search for copied branches in one request of Kimi's whole context."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/match.py`

import torch

from bench.lib import machine
from bench.lib.tree_kernels import KIMI_VOCAB
from sglang_ddtree import ops
from sglang_ddtree.measure.timing import microseconds_each
from sglang_ddtree.ops.copying import Copier

FORMAT_VERSION = 1
TOKENS, _NODES, _DEPTH = 262_144, 33, 7
_STEPS = 8  # in one graph, each with a text of its own, so that none finds it in L2
_PERIODS = {"Random tokens": TOKENS, "A file of 4,096 tokens, repeated": 4096, "One token": 1}


def _times(period: int, where: str = "cuda") -> dict[str, float]:
    copier = Copier(_STEPS, TOKENS, where)
    copier.texts.copy_(torch.randint(KIMI_VOCAB, (_STEPS, period)).repeat(1, TOKENS // period))
    rows = torch.arange(_STEPS, device=where).split(1)
    ends = torch.full_like(rows[0], TOKENS - 1)
    drafted = ops.build_tree(5 * torch.randn(1, _DEPTH, 512, device=where), ends * 0, _NODES - 1)
    calls: dict[str, Callable[..., object]] = {
        "match": functools.partial(copier.find_matches, ends=ends),
        "match and graft": functools.partial(
            copier.graft, ends=ends, drafted=drafted, nodes=_NODES
        ),
    }
    return {
        name: microseconds_each([functools.partial(call, row) for row in rows])
        for name, call in calls.items()
    }


def main() -> int:
    out = machine.begin_on_gpu(__doc__)
    torch.manual_seed(0)
    rows = {text: _times(period) for text, period in _PERIODS.items()}
    results = {"format_version": FORMAT_VERSION, **machine.describe(), "tokens": TOKENS}
    (out / "match.json").write_text(json.dumps({**results, "us": rows}, indent=1) + "\n")
    for text, times in rows.items():
        print(f"{text}:", "; ".join(f"{name} {us:.1f} us" for name, us in times.items()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
