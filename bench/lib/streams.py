"""Times a streamed answer of `/generate`."""

import json
import time
import urllib.request
from dataclasses import dataclass

from bench.lib.tables import Results
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import WITHOUT_PROXY, Server

_STALL_SECONDS = 120
_EVENT = b"data: {"


@dataclass(frozen=True)
class Reply:
    ttft: float
    seconds: float
    last_event: bytes

    def parsed(self) -> Results:
        return dict(json.loads(self.last_event.removeprefix(b"data: ")))


def greedy(tokens: int) -> dict[str, object]:
    return {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}


def body(prompt: list[int], tokens: int) -> bytes:
    asked = {"input_ids": prompt, "sampling_params": greedy(tokens), "stream": True}
    return json.dumps(asked).encode()


def send(server: Server, body: bytes) -> Reply:
    request = urllib.request.Request(f"{server.url}/generate", body, server.headers)
    began = time.perf_counter()
    with WITHOUT_PROXY.open(request, timeout=_STALL_SECONDS) as stream:
        events = (line for line in stream if line.startswith(_EVENT))
        if (last := next(events, None)) is None:
            raise CommandError("a stream ended without a token")
        ttft = time.perf_counter() - began
        for event in events:  # each holds the whole answer so far
            last = event
    return Reply(ttft, time.perf_counter() - began, last)
