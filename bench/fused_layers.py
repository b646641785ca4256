"""Time one user's step at each width on the Kimi stand-in, with fused layers and without."""

import argparse
import contextlib
import itertools
import json
import os
import secrets
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/fused_layers.py`

from bench.lib import layer_timeline, machine, sm120_plugin, stand_in, timing_tables
from bench.lib.step_timer import StepTimer
from bench.lib.tables import Results
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server
from sglang_ddtree.measure.fused_problem import PREFIX, FusedShape
from sglang_ddtree.measure.timing import Roofline
from sglang_ddtree.ops.fused import MAX_TOKENS

FORMAT_VERSION = 1
_MODES = "off", "auto"
_KV = {"bf16": "auto", "fp8": "fp8_e4m3"}
_ROUNDS, _TOKENS, _PROFILED_TOKENS = 3, 48, 6
# Random weights repeat themselves, so copying would soon leave the context far behind.
_FLAGS = (
    f"--attention-backend ddtree --speculative-algorithm DDTREE --ddtree-copy off "
    f"--speculative-ddtree-budget {MAX_TOKENS - 1} --max-running-requests 1 "
    "--cuda-graph-bs-decode 1 --disable-prefill-cuda-graph --max-total-tokens 8192 "
    "--mem-fraction-static 0.97"
)


def _step_ms(pair: dict[str, Server], width: int) -> dict[str, float]:
    """The two servers take turns, so that a drifting clock favours neither."""
    times: dict[str, list[float]] = {mode: [] for mode in pair}
    for _, (mode, server) in itertools.product(range(_ROUNDS), pair.items()):
        server.force_width(width)
        timer = StepTimer(server)
        times[mode].append(timer.answers_step_ms(timer.fresh_tokens(PREFIX), _TOKENS))
    return {mode: statistics.median(own) for mode, own in times.items()}


def _layer(server: Server, width: int) -> Results:
    server.force_width(width)
    timer = StepTimer(server)
    prompt = timer.fresh_tokens(PREFIX)
    timer.generate(prompt, 1)
    with layer_timeline.recorded(server) as events:
        timer.generate(prompt, _PROFILED_TOKENS)
    return layer_timeline.typical_layer(events)


def _measure(pairs: dict[str, dict[str, Server]], results: Results, file: Path) -> None:
    """Profiling comes last, since it leaves a server slower."""
    for kv, pair in pairs.items():
        for server in pair.values():
            server.wait_until_ready()
        results["autotuning"][kv] = pair["auto"].info()["fused_layers"]
        for name, half in results["autotuning"][kv].items():
            print(f"{kv}, {name}: {half['reason'] or half['sizes']}", flush=True)
    for kv, pair in pairs.items():
        for width in pair["auto"].info()["governor"]["widths"]:
            floor = FusedShape(width).layer_bytes / results["copy_gb_per_s"] / 1e3
            row = {"kv": kv, "width": width, "floor_us": floor, "step_ms": _step_ms(pair, width)}
            results["rows"].append(row)
            print(row, flush=True)
    file.write_text(json.dumps(results, indent=1) + "\n")
    for row in (row for row in results["rows"] if row["width"] <= 4):
        row["layer"] = {mode: _layer(own, row["width"]) for mode, own in pairs[row["kv"]].items()}
        file.write_text(json.dumps(results, indent=1) + "\n")


def main(argv: list[str] | None = None) -> int:
    epilog = "Other flags go to every SGLang server."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--kv", nargs="+", choices=_KV, default=list(_KV), help="the KV's dtypes")
    parser.add_argument("--layers", type=int, default=stand_in.LAYERS, help="of the stand-in")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    args, flags = parser.parse_known_args(argv)
    if args.layers < 3:
        parser.error("--layers must be at least 3")
    machine.require_gpu()
    args.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(sm120_plugin.ON_SM120S_PATHS)
    shape = stand_in.Shape(args.layers)
    results = {
        "format_version": FORMAT_VERSION,
        **machine.describe(),
        "model": shape.label,
        "layers": shape.layers,
        "flags": machine.without_keys(flags),
        "copy_gb_per_s": Roofline.measure().copy_gb_per_s,
        "autotuning": {},
        "rows": [],
    }
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(kv: str, mode: str) -> Server:
            own = f"{_FLAGS} --kv-cache-dtype {_KV[kv]} --ddtree-fused-layers {mode}".split()
            own += ["--admin-api-key", secrets.token_hex(), *flags]
            return stack.enter_context(stand_in.start(folder / kv / mode, shape, own))

        pairs = {kv: {mode: start(kv, mode) for mode in _MODES} for kv in dict.fromkeys(args.kv)}
        try:
            _measure(pairs, results, args.out / "fused-layers.json")
        except (CommandError, OSError) as error:
            sys.exit(str(error))
        finally:
            for kv, mode in itertools.product(pairs, _MODES):
                (args.out / f"fused-layers-{kv}-{mode}.log").write_text(pairs[kv][mode].log())
    print(f"\n{shape.label}, on {results['gpu']}\n\n{timing_tables.fused_layers(results)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
