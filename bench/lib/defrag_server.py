"""What defragmentation buys and costs in a server, on the Kimi-rank stand-in."""

import random
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.lib import defrag_plugin, stand_in, streams
from sglang_ddtree.launch.server import Server

_USERS, _ROUNDS, _TOKENS = 2, 3, 96
_FLAGS = (
    "--attention-backend ddtree --speculative-algorithm DDTREE --speculative-ddtree-budget 7 "
    f"--max-running-requests {_USERS}"
)


def start(folder: Path, layers: int, context: int, defrag: str, flags: list[str]) -> Server:
    own = f"{_FLAGS} --max-total-tokens {_USERS * context + 16_384} --ddtree-defrag {defrag}"
    shape = stand_in.Shape(layers)
    return stand_in.start(folder, shape, [*own.split(), *flags], plugin=defrag_plugin.__name__)


class Client:
    """Its users have long prompts, which stay in the cache."""

    def __init__(self, server: Server, context: int) -> None:
        self._server, rng = server, random.Random(0)
        self._prompts = [
            rng.choices(range(2, stand_in.VOCAB - 2), k=context) for _ in range(_USERS)
        ]

    def generate(self, tokens: int, mode: str | None = None) -> tuple[float, int]:
        """Seconds, and steps."""
        params = streams.greedy(tokens)
        asks = [{**params, "custom_params": {defrag_plugin.KEY: mode} if mode else {}}]
        body = {"input_ids": self._prompts, "sampling_params": asks + [params] * (_USERS - 1)}
        started = time.perf_counter()
        replies = self._server.call("/generate", body)
        steps = max(reply["meta_info"].get("spec_verify_ct", 0) for reply in replies)
        return time.perf_counter() - started, steps

    def wait_for_repair(self) -> dict[str, Any]:
        while (info := self._server.info()).get("defrag", {}).get("busy"):
            time.sleep(0.25)
        return info

    def measure(self) -> dict[str, float]:
        """A step is the difference between a long and a short answer, over that in steps."""
        firsts, steps = [], []
        for _ in range(_ROUNDS):
            (short, few), (long, many) = self.generate(8), self.generate(8 + _TOKENS)
            firsts.append(self.generate(1)[0])
            steps.append((long - short) / (many - few))
        return {
            "step_seconds": statistics.median(steps),
            "first_token_seconds": statistics.median(firsts),
            "fragmentation": self.wait_for_repair().get("defrag", {}).get("fragmentation"),
        }


def compare(without: Client, with_defrag: Client) -> dict[str, object]:
    """Both have prefilled. The repair runs while the users decode."""
    rows = {"off": without.measure(), "fresh": with_defrag.measure()}
    with_defrag.generate(2, defrag_plugin.SCATTER)
    with_defrag.wait_for_repair()
    rows["churned"] = with_defrag.measure()
    with_defrag.generate(5 * _TOKENS, defrag_plugin.AUTO)
    slices = with_defrag.wait_for_repair()["slice_seconds"]
    rows["compacted"] = with_defrag.measure()
    shares = dict(zip(("p50", "p99", "longest"), np.percentile(slices, (50, 99, 100)), strict=True))
    return {"users": _USERS, "pools": rows, "slices": len(slices), "slice_seconds": shares}
