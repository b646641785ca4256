"""Time the verify kernel and the tree kernels beside their peers, and check every output."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/kernels.py`

from bench import kernel_report, machine, tree_kernels
from sglang_ddtree.measure.contenders import OURS, PEERS, AbsentError, Contender, measure, plan_ours
from sglang_ddtree.measure.problem import GRID, Problem, Shape
from sglang_ddtree.measure.timing import Roofline, microseconds_each

FORMAT_VERSION = 1


def _measure_row(shape: Shape, peers: list[Contender], absent: dict[str, str]) -> dict[str, Any]:
    problem = Problem(shape)
    kernels = {OURS.name: measure(OURS, problem)}
    for peer in peers:
        if peer.name in absent:
            continue
        try:
            kernels[peer.name] = measure(peer, problem)
        except AbsentError as reason:
            absent[peer.name] = str(reason)
        except Exception as error:  # such as a tile too large for this GPU; the run goes on
            kernels[peer.name] = {"failure": repr(error)}
            print(f"{peer.name} failed on {shape}: {error!r}", file=sys.stderr)
    return {
        **asdict(shape),
        "kernels": kernels,
        "plan_us": microseconds_each([lambda: plan_ours(problem)] * 8),
        "scratch_bytes": plan_ours(problem).nbytes,
    }


def _shape(text: str) -> Shape:
    sizes = text.split(",")
    if len(sizes) != 4 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not BATCH,HEADS,NODES,PREFIX")
    return Shape(*map(int, sizes))


def main() -> int:
    peer_names = [peer.name for peer in PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    parser.add_argument("--peers", nargs="*", choices=peer_names, default=peer_names)
    parser.add_argument(
        "--shapes", nargs="*", type=_shape, default=GRID, help="such as 1,8,9,32768, for the grid"
    )
    args = parser.parse_args()
    machine.require_gpu()
    args.out.mkdir(parents=True, exist_ok=True)

    peers = [peer for peer in PEERS if peer.name in args.peers]
    names = [contender.name for contender in (OURS, *peers)]
    roofline = Roofline.measure()
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **machine.describe(),
        "roofline": asdict(roofline),
        "contenders": names,
        "absent": {},
        "rows": [],
        "tree_rows": [],
    }
    print(f"{results['gpu']}: {roofline}\n\n{kernel_report.table_header(names)}")
    for shape in args.shapes:
        row = _measure_row(shape, peers, results["absent"])
        results["rows"].append({**row, "floor_us": roofline.floor_us(shape)})
        print(kernel_report.table_row(results["rows"][-1], names), flush=True)
    for tree_shape in tree_kernels.TREE_GRID:
        results["tree_rows"].append(tree_kernels.measure(tree_shape, microseconds_each))

    (args.out / "kernels.json").write_text(json.dumps(results, indent=1) + "\n")
    (args.out / "kernels.md").write_text(kernel_report.markdown(results))
    if args.shapes:
        print(f"\n{kernel_report.summary(results)}")
        kernel_report.plot(results, args.out / "kernels.png")
    print(f"\n{kernel_report.tree_table(results['tree_rows'])}\nWrote the results to {args.out}")
    ours = [row["kernels"][OURS.name] for row in results["rows"]] + results["tree_rows"]
    return 0 if all(result["accurate"] for result in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
