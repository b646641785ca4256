"""Simulated tok/s with copying and with a size for each request, on replayed edits and prose."""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/sizing.py`

from bench.lib import replayed_text
from bench.lib.simulated_server import LADDER, Mode, SimulatedServer

FORMAT_VERSION = 1
_USERS, _TURN = 16, 96
_MODES = {
    "no copying": Mode(copies=False, sizes=False),
    "copying": Mode(sizes=False),
    "sizing": Mode(),
    "ragged": Mode(is_ragged=True),
    **{f"width {width}": Mode(forced=width) for width in LADDER.widths},
}


def tokens_a_second(server: SimulatedServer, tokens: int) -> float:
    """All of them count, so a governor pays for what it must first learn."""
    while server.tokens < tokens:
        server.step()
    return server.tokens / server.seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--revision", default="HEAD", help="the latest commit whose edit is taken")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    by_kind = replayed_text.pairs_by_kind(args.revision)
    edits, prose = ([(kind, pair) for pair in pairs] for kind, pairs in by_kind.items())
    mixed = [text for both in zip(edits, prose, strict=False) for text in both]
    loads = {
        "Edits, 1 user": [edits],
        "Prose, 1 user": [prose],
        "Both in turns, 1 user": [[(kind, (old, new[:_TURN])) for kind, (old, new) in mixed]],
        f"Both, {_USERS} users": [mixed[user:] + mixed[:user] for user in range(_USERS)],
    }
    rows: dict[str, dict[str, float]] = {}
    for load, texts in loads.items():
        tokens = sum(len(answer) - 1 for _, (_, answer) in texts[0]) * (1 if len(texts) == 1 else 2)
        rows[load] = {
            name: tokens_a_second(SimulatedServer(mode, texts), tokens)
            for name, mode in _MODES.items()
        }
        print(load, {name: round(rate) for name, rate in rows[load].items()}, flush=True)
    results = {"format_version": FORMAT_VERSION, **replayed_text.describe(args.revision)}
    (args.out / "sizing.json").write_text(json.dumps({**results, "rows": rows}, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
