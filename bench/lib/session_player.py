"""Plays scripts on a server turn by turn, and times each turn."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

from bench.lib import streams
from bench.lib.session_loads import Script
from bench.lib.session_plugin import NGRAM_CORPUS
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server


class Figures(TypedDict):
    turn_tokens_per_second: float  # of all users, over the wall time of whole turns
    decode_tokens_per_second: float  # of one user, after each first token
    ttft_ms: float  # the median
    acceptance_length: float
    seconds: float
    output_tokens: int
    prefilled_tokens: int  # that missed the prefix cache
    ttft_ms_by_turn: list[float]


def prepare(server: Server, scripts: list[Script]) -> None:
    """Leaves the server as if it had served each session up to its timed turns.

    A context that is still cached from an earlier round costs no prefill.
    """
    contexts = [script.tokens[: script.cached] for script in scripts]
    for context in contexts:
        server.call("/generate", {"input_ids": context, "sampling_params": streams.greedy(1)})
    earlier = [each.tokens[start:end] for each in scripts for start, end in each.earlier_answers]
    params = {**streams.greedy(1), "custom_params": {NGRAM_CORPUS: json.dumps(earlier)}}
    server.call("/generate", {"input_ids": contexts[0], "sampling_params": params})


def play(server: Server, scripts: list[Script], round_number: int) -> Figures:
    """All users at once. Bodies are serialised before the clock starts, and parsed after it."""
    bodies = [_bodies(script, round_number) for script in scripts]
    with ThreadPoolExecutor(len(scripts)) as users:
        began = time.perf_counter()
        by_user = list(users.map(lambda own: [streams.send(server, one) for one in own], bodies))
        seconds = time.perf_counter() - began

    tokens = steps = prefilled = 0
    for script, own in zip(scripts, by_user, strict=True):
        for turn, ((start, end), reply) in enumerate(zip(script.answers, own, strict=True), 1):
            event = reply.parsed()
            if "error" in event:
                raise CommandError(f"turn {turn} of {script.trace} failed: {event['error']}")
            if event["output_ids"] != script.tokens[start:end]:
                raise CommandError(f"answer {turn} of {script.trace} is not the recorded one")
            tokens += end - start
            steps += event["meta_info"].get("spec_verify_ct") or end - start - 1
            prefilled += start - event["meta_info"]["cached_tokens"]
    replies = [reply for own in by_user for reply in own]
    decoded = tokens - len(replies)
    return Figures(
        turn_tokens_per_second=tokens / seconds,
        decode_tokens_per_second=decoded / sum(reply.seconds - reply.ttft for reply in replies),
        ttft_ms=1e3 * statistics.median(reply.ttft for reply in replies),
        acceptance_length=decoded / max(steps, 1),
        seconds=seconds,
        output_tokens=tokens,
        prefilled_tokens=prefilled,
        ttft_ms_by_turn=[round(1e3 * reply.ttft, 1) for reply in replies],
    )


def _bodies(script: Script, round_number: int) -> list[bytes]:
    tokens = script.in_round(round_number)
    return [streams.body(tokens[:start], end - start) for start, end in script.answers]
