"""Measure what KV defragmentation achieves, what it costs, and what it buys."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/defrag.py`

import torch

from bench.lib import defrag_pool, defrag_server, machine, stand_in
from sglang_ddtree.errors import CommandError
from sglang_ddtree.measure.timing import Roofline

FORMAT_VERSION = 1
_PARTS = ("planning", "kernel", "moves", "churn", "cores", "server")


def _measure(part: str, args: argparse.Namespace, flags: list[str]) -> Any:
    if part == "planning":
        return defrag_pool.planning_times()
    if part == "churn":
        return defrag_pool.churn_both_ways(args.slots)
    if part == "cores":
        return defrag_pool.core_costs(args.slots)
    machine.require_gpu()
    torch.cuda.empty_cache()
    if part == "kernel":
        return defrag_pool.kernel_times()
    if part == "moves":
        dtypes = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
        rates = {
            name: defrag_pool.move_gb_per_s(defrag_pool.kimi_buffers(args.slots, dtype, "cuda"))
            for name, dtype in dtypes.items()
        }
        return {**rates, "copy": Roofline.measure().copy_gb_per_s}
    with (
        tempfile.TemporaryDirectory() as folder,
        defrag_server.start(Path(folder, "off"), args.layers, args.context, "off", flags) as off,
        defrag_server.start(Path(folder, "on"), args.layers, args.context, "auto", flags) as on,
    ):
        clients = [defrag_server.Client(server, args.context) for server in (off, on)]
        for server, client in zip((off, on), clients, strict=True):
            server.wait_until_ready()
            client.generate(8)
        found = defrag_server.compare(*clients)
    return {"model": stand_in.LABEL, "layers": args.layers, "context": args.context, **found}


def _lines(part: str, found: Any) -> Iterator[str]:
    if part == "planning":
        for row in found:
            pause = f"the scheduler held up for {row['longest_pause_seconds'] * 1e3:.1f} ms"
            yield f"{row['slots']:,} slots: {row['seconds'] * 1e3:.1f} ms, {pause}"
    elif part == "kernel":
        for row in found:
            times = (f"{pool} {row[pool]:.1f}" for pool in ("fresh", "churned", "compacted"))
            yield f"{row['prefix']:,} tokens, {row['nodes']} nodes, us: {', '.join(times)}"
    elif part == "moves":
        for name, rate in found.items():
            yield f"{name}: {rate:.0f} GB/s, {rate / found['copy']:.2f} of the copy bandwidth"
    elif part == "cores":
        for core, seconds in found.items():
            yield f"{core}: {seconds * 1e3:.2f} ms a request, {seconds / found['rust']:.2f}x"
    elif part == "churn":
        for name, row in found.items():
            fills = ", ".join(f"{share:.1%}" for share in row["share_after_each_fill"])
            shares = f"{fills} in long runs, and {1 - row['fragmentation']:.1%} when repaired"
            yield f"{name}: {shares}; {row['rows_moved']:,} rows in {row['wall_seconds']:.2f} s"
    else:
        for name, row in found["pools"].items():
            first = f"first token {row['first_token_seconds'] * 1e3:.0f} ms"
            yield f"{name}: {row['step_seconds'] * 1e3:.2f} ms a step, {first}"
        times = (f"{name} {seconds * 1e3:.2f}" for name, seconds in found["slice_seconds"].items())
        yield f"{found['slices']} slices, ms: {', '.join(times)}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to SGLang.", allow_abbrev=False
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument(
        "--slots", type=int, default=262_144, help="for moves and churn; 73 kB each"
    )
    parser.add_argument("--layers", type=int, default=61, help="of the server's stand-in")
    parser.add_argument("--context", type=int, default=32_768, help="of each of the server's users")
    args, flags = parser.parse_known_args(argv)
    if args.slots < 65_536 or args.layers < 2 or args.context < 1:
        parser.error("it needs at least 65,536 slots, 2 layers and a token of context")
    args.out.mkdir(parents=True, exist_ok=True)
    results = {"format_version": FORMAT_VERSION, **machine.describe()}
    for part in args.parts:
        try:
            results[part] = _measure(part, args, flags)
        except CommandError as error:
            sys.exit(str(error))
        (args.out / "defrag.json").write_text(json.dumps(results, indent=1) + "\n")
        print(part, *_lines(part, results[part]), sep="\n  ", flush=True)
    print(f"Wrote defrag.json to {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
