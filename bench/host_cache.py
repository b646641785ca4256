"""Time a stand-in's first token after its prefix was evicted, with and without the host cache."""

import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/host_cache.py`

from bench.lib import machine, stand_in
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server

FORMAT_VERSION = 1
PREFIX, _NEW_TOKENS, _ROUNDS = 32_768, 64, 3
_FLAGS = (
    "--speculative-algorithm DDTREE --speculative-ddtree-budget 16 --ddtree-governor auto "
    f"--max-total-tokens {PREFIX + 2048} --max-running-requests 2 --cuda-graph-bs-decode 1"
)
_SERVERS = {"without": "", "with": "--enable-hierarchical-cache --hicache-ratio 3"}


def _first_token(server: Server, prompt: list[int]) -> dict[str, Any]:
    started = time.perf_counter()
    reply = server.call(
        "/generate", {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}
    )
    ms = 1e3 * (time.perf_counter() - started)
    return {"ms": ms, "cached_tokens": reply["meta_info"]["cached_tokens"]}


def _turns(server: Server) -> list[dict[str, Any]]:
    """Two sessions take turns, and the pool holds one. The first three turns are not reported."""
    rng = random.Random(0)

    def text(length: int) -> list[int]:
        return [rng.randrange(2, stand_in.VOCAB - 2) for _ in range(length)]

    prefixes = text(PREFIX), text(PREFIX)
    turns = (prefixes[turn % 2] + text(_NEW_TOKENS) for turn in range(3 + _ROUNDS))
    return [_first_token(server, prompt) for prompt in turns][3:]


def main() -> int:
    out = machine.begin_on_gpu(__doc__)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            servers = {
                name: stack.enter_context(
                    stand_in.start(Path(folder, name), stand_in.Shape(), f"{_FLAGS} {own}".split())
                )
                for name, own in _SERVERS.items()
            }
            for server in servers.values():
                server.wait_until_ready()
            turns = {name: _turns(server) for name, server in servers.items()}
    except CommandError as error:
        sys.exit(str(error))
    ms = {name: statistics.median(turn["ms"] for turn in own) for name, own in turns.items()}
    results = {"format_version": FORMAT_VERSION, **machine.describe(), "model": stand_in.LABEL}
    results |= {"prefix": PREFIX, "turns": turns, "ms": ms}
    (out / "host-cache.json").write_text(json.dumps(results, indent=1) + "\n")
    print(f"{ms['with']:.0f} ms with the host cache, and {ms['without']:.0f} ms without")
    return 0


if __name__ == "__main__":
    sys.exit(main())
