"""Time the verify kernel with and without the log-sum-exps by which shards are merged."""

import functools
import json
import statistics
import sys
from dataclasses import asdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/shards.py`

from bench.lib import machine
from sglang_ddtree.measure.contenders import calls_of, our_layer
from sglang_ddtree.measure.problem import GRID, Problem
from sglang_ddtree.ops.timing import Replay

FORMAT_VERSION = 1
_ROUNDS = 3


def _times(problem: Problem) -> dict[str, float]:
    """The two take turns, so that the card's clock touches both alike."""
    layer = functools.partial(our_layer, problem)
    plain, with_lse = (Replay(calls_of(layer(return_lse=asks), problem)) for asks in (False, True))
    rounds = [(plain.microseconds_each(), with_lse.microseconds_each()) for _ in range(_ROUNDS)]
    us, us_with_lse = map(statistics.median, zip(*rounds, strict=True))
    return {"us": us, "us_with_lse": us_with_lse}


def main() -> int:
    out = machine.begin_on_gpu(__doc__)
    rows = [{**asdict(shape), **_times(Problem(shape))} for shape in GRID]
    ratios = [row["us_with_lse"] / row["us"] for row in rows]
    cost = {"geometric_mean": statistics.geometric_mean(ratios), "most": max(ratios)}
    results = {"format_version": FORMAT_VERSION, **machine.describe(), "rows": rows, "cost": cost}
    (out / "shards.json").write_text(json.dumps(results, indent=1) + "\n")
    print(
        f"With them it takes {cost['geometric_mean']:.3f}x as long, and at most {max(ratios):.3f}x"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
