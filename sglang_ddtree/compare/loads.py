"""The loads of a comparison, and what one server makes of each."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sglang_ddtree.compare import sessions
from sglang_ddtree.compare.sessions import Session
from sglang_ddtree.errors import CommandError
from sglang_ddtree.measure import users
from sglang_ddtree.measure.endpoint import Endpoint, Reply
from sglang_ddtree.measure.prompt_files import Prompt

_FILL = 0.8  # of a limit in tokens, since sessions are sized in characters
_SAMPLE_CHARACTERS = 1000


@dataclass(frozen=True)
class Extent:
    users: tuple[int, ...]
    contexts: tuple[int, ...]
    turns: int
    answer_tokens: int
    most_traces: int | None = None


FULL = Extent(users=(1, 4, 16), contexts=(16_384, 131_072), turns=6, answer_tokens=512)
QUICK = Extent(users=(1, 4), contexts=(8192,), turns=3, answer_tokens=64, most_traces=12)
CPU_CONTEXT = 1024  # torch's attention takes seconds for each prefill beyond it


@dataclass(frozen=True)
class Load:
    sessions: list[Session]
    context: int | None  # about the tokens of each last request; None for the owner's traces

    def __str__(self) -> str:
        count = len(self.sessions)
        at = f" at up to {self.context:,} tokens" if self.context else ""
        return f"{count} user{'s' * (count > 1)}{at}"


def of_traces(traces: list[Prompt], extent: Extent) -> list[Load]:
    """Each user needs a request to start with, and one to be timed."""
    traces = traces[: extent.most_traces]
    if len(traces) < 2:
        raise CommandError("--prompts needs at least two requests")
    counts = [count for count in extent.users if 2 * count <= len(traces)]
    return [Load(sessions.deal(traces, count), None) for count in counts]


async def scripted(endpoint: Endpoint, extent: Extent, pool: int, longest: int) -> list[Load]:
    """Cut to a pool of `pool` tokens, and to requests of `longest`, by the server's own counts."""

    async def tokens(characters: int) -> int:
        request = sessions.script("sample", characters, extent.turns)[-1]
        await endpoint.stream(reply := Reply(), request, max_tokens=1)
        if reply.failure:
            raise CommandError(f"the server refused a short agent's session: {reply.failure}")
        return reply.prompt_tokens

    bare = await tokens(0)
    sample = max(_SAMPLE_CHARACTERS, min(longest, max(extent.contexts), 16_384) // 2)
    per_token = sample / max(await tokens(sample) - bare, 1)
    sizes = {
        (min(context, int(_FILL * min(longest, pool // count)) - extent.answer_tokens), count)
        for context in extent.contexts
        for count in extent.users
    }
    if not (fitting := sorted((count, size) for size, count in sizes if size > bare)):
        raise CommandError(f"a pool of {pool} tokens and requests of {longest} hold no session")
    return [
        Load(
            [
                sessions.script(
                    f"{count} {size} {user}", int((size - bare) * per_token), extent.turns
                )
                for user in range(count)
            ],
            size,
        )
        for count, size in fitting
    ]


async def run(endpoint: Endpoint, load: Load, answer_tokens: int) -> dict[str, Any]:
    """All users' first requests fill the cache. The later ones are timed."""

    async def send(requests: list[Prompt]) -> list[Reply]:
        replies = []
        for request in requests:
            replies.append(reply := Reply())
            await endpoint.stream(
                reply, request, temperature=0, max_tokens=answer_tokens, ignore_eos=False
            )
        return replies

    async def send_all(turns: slice) -> tuple[list[Reply], dict[str, Any]]:
        start = time.perf_counter()
        by_user = await asyncio.gather(*(send(session[turns]) for session in load.sessions))
        replies = [reply for own in by_user for reply in own]
        return replies, users.summarise(replies, len(by_user), start, time.perf_counter())

    cold, first = await send_all(slice(1))
    before = await endpoint.governor()
    warm, row = await send_all(slice(1, None))
    for failure in {reply.failure for reply in cold + warm} - {None}:
        print(f"  a request failed: {failure}")
    # A server's message may quote the request.
    kinds = Counter(reply.failure.partition(":")[0] for reply in cold + warm if reply.failure)
    prompt_tokens = sum(reply.prompt_tokens for reply in warm)
    return {
        "users": len(load.sessions),
        "context": load.context,
        **row,
        "requests": len(cold + warm),
        "failed": kinds.total(),
        "failures": dict(kinds),
        "cold_first_token_ms": first["first_token_ms"],
        "longest_prompt_tokens": max(reply.prompt_tokens for reply in cold + warm),
        "cache_hit_share": sum(reply.cached_tokens for reply in warm) / max(prompt_tokens, 1),
        "by_width": _by_width(before, await endpoint.governor()),
    }


def _by_width(before: Any, after: Any) -> dict[str, dict[str, float]] | None:
    """From two of the governor's reports."""
    if before is None or after is None:
        return None
    ran = {}
    for width, counts in after["verified"].items():
        steps, tokens = (
            counts[key] - before["verified"][width][key] for key in ("steps", "tokens")
        )
        if steps:
            ran[width] = {"steps": steps, "tokens_per_step": tokens / steps}
    return ran
