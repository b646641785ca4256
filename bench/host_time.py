"""Time a step on the bundled models, where the host sets the pace, and count its calls of CUDA."""

import contextlib
import json
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/host_time.py`

from bench.lib import layer_timeline, machine
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server
from sglang_ddtree.names import STEP_GRAPHS

FORMAT_VERSION = 1
_FEW, _MANY, _ROUNDS, _PROFILED = 16, 500, 7, 100
_ONE_USER = "--max-running-requests 1 --context-length 640 --max-total-tokens 2048"
_WIDTH_8 = "--speculative-ddtree-budget 7 --ddtree-governor off"
_PAUSED = "eagle3 at width 1"
_SERVERS = {
    "stock plain": ("demo-plain", "--attention-backend triton", {}),
    "ddtree": ("demo-ddtree", _WIDTH_8, {}),
    "ddtree, several graphs": ("demo-ddtree", _WIDTH_8, {STEP_GRAPHS: "0"}),
    "no drafter": ("demo-plain", "", {}),
    _PAUSED: ("demo-eagle3", "", {}),
}
_SAMPLING: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1, "top_p": 0.95},
}


def _answer(server: Server, sampling: dict[str, float], tokens: int) -> tuple[float, int]:
    """Its milliseconds and its steps."""
    params = {**sampling, "max_new_tokens": tokens, "ignore_eos": True}
    started = time.perf_counter()
    meta = server.call("/generate", {"text": "class ", "sampling_params": params})["meta_info"]
    return (time.perf_counter() - started) * 1e3, meta.get("spec_verify_ct") or tokens - 1


def _step_ms(server: Server, sampling: dict[str, float]) -> float:
    (short_ms, few), (long_ms, many) = (_answer(server, sampling, n) for n in (_FEW, _MANY))
    return (long_ms - short_ms) / (many - few)


def _calls_a_step(server: Server, sampling: dict[str, float]) -> dict[str, float]:
    """Of CUDA's runtime and driver, between the first graph's launch and the last one's."""
    with layer_timeline.recorded(server) as events:
        steps = _answer(server, sampling, _PROFILED)[1]
    calls = [event for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver")]
    launches = [call["ts"] for call in calls if call["name"] == "cudaGraphLaunch"]
    first, last = min(launches), max(launches)
    counts = Counter(call["name"] for call in calls if first <= call["ts"] < last)
    return {name: count / steps for name, count in counts.most_common()}


def _measure(servers: dict[str, Server]) -> dict[str, object]:
    """The servers take turns, so that the host's drift touches all alike."""
    ms: dict[str, dict[str, float]] = {}
    for kind, sampling in _SAMPLING.items():
        rounds = [[_step_ms(one, sampling) for one in servers.values()] for _ in range(_ROUNDS)]
        ms[kind] = dict(
            zip(servers, map(statistics.median, zip(*rounds, strict=True)), strict=True)
        )
        print(kind, {name: round(own, 2) for name, own in ms[kind].items()}, flush=True)
    calls = {
        kind: _calls_a_step(servers["ddtree"], sampling) for kind, sampling in _SAMPLING.items()
    }
    print(calls)
    return {"ms": ms, "calls_a_step": calls}


def main() -> int:
    out = machine.begin_on_gpu(__doc__)
    try:
        with contextlib.ExitStack() as stack:
            servers = {
                name: stack.enter_context(Server(config, *f"{_ONE_USER} {flags}".split(), env=env))
                for name, (config, flags, env) in _SERVERS.items()
            }
            for server in servers.values():
                server.wait_until_ready()
            servers[_PAUSED].force_width(1)
            found = _measure(servers)
    except CommandError as error:
        sys.exit(str(error))
    results = {"format_version": FORMAT_VERSION, **machine.describe(), **found}
    (out / "host-time.json").write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
