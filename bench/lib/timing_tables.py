"""The docs' tables of how long one part takes: a kernel, or a step's work on the host."""

from collections.abc import Callable

from bench.lib.tables import Results, context, table
from sglang_ddtree.measure.gqa_problem import KIMIS_DRAFTER, QWEN3_6, QWEN3_8B

_HEADS = {QWEN3_6: "Qwen3.6-35B-A3B", QWEN3_8B: "Qwen3-8B", KIMIS_DRAFTER: "Kimi's drafter"}


def _times(ours: float, peer: float) -> list[str]:
    """Both times, and our speed against the peer's."""
    return [f"{ours:,.1f}", f"{peer:,.1f}", f"{peer / ours:.2f}x"]


def _mean(speed: Results, columns: int) -> list[str]:
    return ["**Geometric mean**", *[""] * (columns - 2), f"**{speed['geometric_mean']:.2f}x**"]


def _experts(results: Results) -> str:
    header = "Routing", "Tokens", "Active experts", "Floor, us", "Ours", "Marlin", "Speed"
    rows = (
        [
            "Shared" if row["is_shared"] else "Uniform",
            *(row["tokens"], f"{row['woken']:.0f}", f"{row['floor_us']:.1f}"),
            *_times(row["ddtree"]["us"], row["marlin"]["us"]),
        ]
        for row in results["rows"]
    )
    return table(header, [*rows, _mean(results["speed"], len(header))])


def fused_layers(results: Results) -> str:
    steps = "KV", "Width", "Step, ms: `off`", "`auto`", "Speed"
    header = *steps, "Layer, us: floor", "`off`, with launches", "`auto`"
    rows = (
        [
            *(row["kv"], row["width"], f"{off:.2f}", f"{auto:.2f}", f"{off / auto:.2f}x"),
            f"{row['floor_us']:.1f}",
            *(f"{own['us']:.1f} in {len(own['kernels'])}" if own else "" for own in layers),
        ]
        for row in results["rows"]
        for off, auto in [(row["step_ms"]["off"], row["step_ms"]["auto"])]
        for layers in [map(row.get("layer", {}).get, ("off", "auto"))]
    )
    return table(header, rows)


def _gqa(results: Results) -> str:
    header = "Heads of", "Context", "Nodes", "Of copy bandwidth", "Ours, us", "fa2", "Speed"
    rows = (
        [
            _HEADS[row["heads"], row["kv_heads"], row["dim"]],
            *(context(row["prefix"]), row["nodes"], f"{row['share_of_copy_bandwidth']:.0%}"),
            *_times(row["ddtree"]["us"], row["fa2"]["us"]),
        ]
        for row in results["gqa"]["rows"]
    )
    return table(header, [*rows, _mean(results["gqa"]["speed"], len(header))])


def _drafter_block(results: Results) -> str:
    rows = []
    for row in results["drafter"]:
        *peers, ours = (row[name]["us"] for name in ("extend", "decode", "ddtree"))
        times = (f"{us:,.1f}" for us in (*peers, ours))
        rows.append([context(row["prefix"]), *times, f"{ours / min(peers):.2f}x"])
    return table(["Context", "Triton's extend", "Its decode", "Ours", "Of the better's time"], rows)


def _steps(results: Results) -> str:
    ours, *stock = (by_backend := results["milliseconds"]).values()
    header = "Milliseconds", "DDTREE", *(f"DFLASH on `{name}`" for name in [*by_backend][1:])
    rows = (
        [
            name.capitalize(),
            *(f"{own[name]:.1f}" for own in (ours, *stock)),
            f"{min(own[name] for own in stock) / ours[name]:.2f}x",
        ]
        for name in ours
    )
    return table([*header, "Against the best stock"], rows)


def _delta(results: Results) -> str:
    trees = (
        [f"A tree of {row['nodes']}", *_times(row["ddtree"]["us"], row["sglang"]["us"])]
        for row in results["delta"]
    )
    prefills = (
        [f"A prefill of {row['tokens']:,}", *_times(row["ddtree"], row["sglang"])]
        for row in results["delta_prefill"]
    )
    return table(["Microseconds a layer", "Ours", "SGLang's", "Speed"], [*trees, *prefills])


def _host_time(results: Results) -> str:
    names = "stock plain", "ddtree, several graphs", "ddtree"
    rows = (
        [kind.capitalize(), *(f"{ms[name]:.2f}" for name in names), f"{share:.2f}x"]
        for kind, ms in results["ms"].items()
        for share in [ms["ddtree"] / ms["stock plain"]]
    )
    ours = "Width 8, several graphs", "Width 8, one graph"
    return table(["Milliseconds a step", "Stock plain", *ours, "Of stock's time"], rows)


# Each table's title, its file of results, and what makes it.
TABLES: dict[str, tuple[str, Callable[[Results], str]]] = {
    "INT4 experts, us a layer": ("experts", _experts),
    "GQA trees": ("hybrid-kernels", _gqa),
    "A block of Kimi's drafter, us a layer": ("hybrid-kernels", _drafter_block),
    "A step on the Qwen3.6 stand-in": ("steps-qwen", _steps),
    "Gated delta nets": ("hybrid-kernels", _delta),
    "A step on the bundled models": ("host-time", _host_time),
}
