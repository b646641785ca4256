"""A comparison's results as a table and a plot."""

from pathlib import Path
from typing import Any

from sglang_ddtree.compare.setups import OURS

Row = dict[str, Any]
Results = dict[str, Any]

ON_A_CPU = (
    "SGLang's wheel cannot serve on a CPU, so the stock rows are its own algorithms on our torch "
    "attention. A CPU's speeds say nothing of a GPU's."
)


def _load(row: Row) -> str:
    return f"{row['users']} x {row['context']:,}" if row["context"] else f"{row['users']} x traces"


def _by_load(rows: list[Row]) -> dict[str, list[Row]]:
    return {_load(row): [each for each in rows if _load(each) == _load(row)] for row in rows}


def gains(rows: list[Row]) -> dict[str, float | None]:
    """Our tok/s over the best stock set-up's. A server that failed a request did other work."""
    found: dict[str, float | None] = {}
    for load, rivals in _by_load(rows).items():
        rates = {row["server"]: row["tokens_per_second"] for row in rivals if not row["failed"]}
        ours, best = rates.pop(OURS, None), max(filter(None, rates.values()), default=None)
        found[load] = ours / best if ours and best else None
    return found


def _median(percentiles: dict[str, float] | None) -> float:
    return percentiles["p50"] if percentiles else float("nan")


def _cells(row: Row, gain: float | None) -> dict[str, str]:
    widths = (row["by_width"] or {}).items()
    return {
        "Users x tokens": _load(row),
        "Server": row["server"],
        "tok/s": f"{row['tokens_per_second'] or 0:.0f}",
        "Against the best stock": f"{gain:.2f}x" if gain and row["server"] == OURS else "",
        "First token ms, cold": f"{_median(row['cold_first_token_ms']):.0f}",
        "First token ms": f"{_median(row['first_token_ms']):.0f}",
        "Cache hits": f"{row['cache_hit_share']:.0%}",
        "Tokens a step": f"{row['tokens_per_step'] or 0:.2f}",
        "By width": ", ".join(f"{width}: {ran['tokens_per_step']:.2f}" for width, ran in widths),
        "Failed": str(row["failed"]),
    }


def markdown(results: Results) -> str:
    table = [
        _cells(row, results["gains"][load])
        for load, rows in _by_load(results["rows"]).items()
        for row in rows
    ]
    lines = [f"| {' | '.join(table[0])} |", f"|{'--:|' * len(table[0])}"]
    lines += [f"| {' | '.join(cells.values())} |" for cells in table]
    agreement = "{equal} equal, {near_tie} equal up to a near-tie, {different} different"
    lines += ["", f"Greedy answers against stock: {agreement.format_map(results['agreement'])}."]
    lines += [
        f"Answers were not compared for {load}: no stock server was a sound reference."
        for load in results.get("without_reference", ())  # older reports lack it
    ]
    lines += [
        f"{name} did not start." for name, its in results["servers"].items() if not its["started"]
    ]
    lines += [
        f"The doctor's check of {each['name']} failed."
        for each in results["doctor"]
        if each["remedy"]
    ]
    return "\n".join([*lines, *[ON_A_CPU] * (results["gpu"] is None)])


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    loads = list(_by_load(results["rows"]))
    servers = list(dict.fromkeys(row["server"] for row in results["rows"]))
    measures = {
        "tok/s": lambda row: row["tokens_per_second"] or 0,
        "first token, ms": lambda row: _median(row["first_token_ms"]),
        "tokens a step": lambda row: row["tokens_per_step"] or 0,
        "cache hits, %": lambda row: 100 * row["cache_hit_share"],
    }
    figure = Figure(figsize=(11, 7), layout="constrained")
    for axes, (title, measure) in zip(figure.subplots(2, 2).flat, measures.items(), strict=True):
        for place, server in enumerate(servers):
            rows = [row for row in results["rows"] if row["server"] == server]
            offset = (place - (len(servers) - 1) / 2) / (len(servers) + 1)
            positions = [loads.index(_load(row)) + offset for row in rows]
            axes.bar(positions, list(map(measure, rows)), 1 / (len(servers) + 1), label=server)
        axes.set_xticks(range(len(loads)), loads, fontsize="small")
        axes.set(title=title, xlabel="users x tokens of context")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(servers))
    figure.suptitle(
        f"{results['model']} on {results['gpu'] or 'a CPU, which says nothing of a GPU'}"
    )
    figure.savefig(path, dpi=90)
