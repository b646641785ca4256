"""Times one user's steps and first tokens on a stand-in's server."""

import random
import statistics
import time
from typing import Any

from bench.lib import stand_in, streams
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server

_REPEATS = 3


class StepTimer:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._rng = random.Random(0)

    def fresh_tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(2, stand_in.VOCAB - 2), k=count)

    def generate(self, prompt: list[int], tokens: int) -> tuple[float, dict[str, Any]]:
        asked = {"input_ids": prompt, "sampling_params": streams.greedy(tokens)}
        started = time.perf_counter()
        reply = self._server.call("/generate", asked)
        return (time.perf_counter() - started) * 1e3, reply["meta_info"]

    def step_ms(self, context: int, steps: int) -> float:
        """Random weights repeat themselves, so a server that copies needs more tokens for these."""
        prompt = self.fresh_tokens(context)
        _, first = self.generate(prompt, steps)
        tokens = steps * round(steps / first["spec_verify_ct"])
        return statistics.median(self.answers_step_ms(prompt, tokens) for _ in range(_REPEATS))

    def answers_step_ms(self, prompt: list[int], tokens: int) -> float:
        """From the first token of a streamed answer to its last, so the prefill has no part."""
        reply = streams.send(self._server, streams.body(prompt, tokens))
        return 1e3 * (reply.seconds - reply.ttft) / reply.parsed()["meta_info"]["spec_verify_ct"]

    def first_token_ms(self, cached: int, new: int) -> float:
        prefix = self.fresh_tokens(cached)
        times = []
        for _ in range(1 + _REPEATS):  # the first fills the cache and compiles kernels
            ms, meta = self.generate(prefix + self.fresh_tokens(new), 1)
            times.append(ms)
        if not cached <= meta["cached_tokens"] < cached + 8:
            raise CommandError(f"{meta['cached_tokens']} tokens were cached, not {cached}")
        return statistics.median(times[1:])
