"""Time the first token of the Qwen3.6 stand-in, beside stock SGLang on FlashInfer."""

import contextlib
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/qwen_ttft.py`

from bench.lib import machine, qwen_stand_in, sm120_plugin, stand_in
from sglang_ddtree.launch.server import Server

FORMAT_VERSION = 1
_CONTEXT, _TURNS, _ROUNDS = 100_000, (448, 4096), 3
# An H100 would run the linear layers' prefill on a kernel that sm_120 lacks.
_BOTH = (
    "--linear-attn-prefill-backend triton --max-mamba-cache-size 40 --max-running-requests 1 "
    "--max-total-tokens 120000 --mem-fraction-static 0.97"
)
_SERVERS = {
    "ddtree": "--attention-backend ddtree --speculative-algorithm DDTREE "
    "--speculative-ddtree-budget 32",
    # Past these sizes the GPU sets the pace, and a graph only lengthens the start.
    "flashinfer": "--attention-backend flashinfer --cuda-graph-bs-prefill 256 448 512",
}


def _milliseconds(server: Server, prompt: list[int]) -> float:
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
    began = time.perf_counter()
    server.call("/generate", body)
    return 1e3 * (time.perf_counter() - began)


def _round(server: Server, seed: int, context: int) -> dict[str, float]:
    """A cold prompt, and then turns that each add to all before them."""
    rng, prompt, times = random.Random(seed), [], {}
    server.call("/flush_cache?timeout=30", {})
    for name, count in {"cold": context, **{str(turn): turn for turn in _TURNS}}.items():
        prompt += rng.choices(range(2, stand_in.VOCAB), k=count)
        times[name] = _milliseconds(server, prompt)
    return times


def main() -> int:
    os.environ.update(sm120_plugin.ON_SM120S_PATHS)
    out, shape = machine.begin_on_gpu(__doc__), qwen_stand_in.Shape()
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, flags in _SERVERS.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = stand_in.start(folder, shape, f"{flags} {_BOTH}".split())
            servers[name] = stack.enter_context(server)
        for server in servers.values():
            server.wait_until_ready()
            _round(server, _ROUNDS, 10_000)  # compiles the kernels
        rounds = [
            {name: _round(server, seed, _CONTEXT) for name, server in servers.items()}
            for seed in range(_ROUNDS)
        ]
    ms = {
        name: {load: statistics.median(each[name][load] for each in rounds) for load in own}
        for name, own in rounds[0].items()
    }
    found = {"model": shape.label, "context": _CONTEXT, "ms": ms, "rounds": rounds}
    results = {"format_version": FORMAT_VERSION, **machine.describe(), **found}
    (out / "qwen-ttft.json").write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(ms, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
