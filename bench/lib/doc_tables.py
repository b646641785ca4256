"""The docs' generated tables, in Markdown, from the stored results and the table of features."""

from collections import ChainMap, Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.lib import budget_report, kernel_report, timing_tables
from bench.lib.tables import Results, context, table
from sglang_ddtree.compare import report
from sglang_ddtree.settings.features import FEATURES, flag_of
from sglang_ddtree.settings.ladder import AUTO
from sglang_ddtree.settings.refusals import Part

# The servers, by the names that docs/load.md gives them in its commands.
_OURS, _FULL_DRAFTER = "ddtree", "full drafter"
_STOCK = {
    "flashinfer": "Stock `flashinfer`",
    "flashinfer, DFLASH": "The same with DFLASH",
    "triton": "Stock `triton`",
}
_KINDS = ("ddtree", "long", "agents", "eagle3", "plain")
_NOT_RUN = "no result yet"


def _by_context(serving: Results, server: str, width: int | None = None) -> dict[int, Results]:
    own = (row for row in serving["rows"] if (row["server"], row["width"]) == (server, width))
    return {row["context"]: row for row in sorted(own, key=lambda row: row["context"])}


def _headline(serving: Results) -> str:
    rows = []
    for tokens, ours in _by_context(serving, _OURS, AUTO).items():
        rate = ours["tokens_per_second"]
        stock = [_by_context(serving, name)[tokens]["tokens_per_second"] for name in _STOCK]
        shown = (f"{each:.0f}" for each in (rate, *stock))
        rows.append([context(tokens), *shown, f"**{rate / max(stock):.2f}x**"])
    return table(["Context", "DDTREE", *_STOCK.values(), "Against the best stock"], rows)


def _drafter_steps(serving: Results) -> str:
    rows = []
    for tokens in _by_context(serving, _OURS, 8):
        at_width_8 = (_by_context(serving, name, 8)[tokens] for name in (_OURS, _FULL_DRAFTER))
        sliding, full = (
            1e3 * row["tokens_per_step"] / row["tokens_per_second"] for row in at_width_8
        )
        rows.append([context(tokens), f"{sliding:.1f}", f"{full:.1f}", f"{sliding / full:.2f}x"])
    return table(["Context", "Five sliding layers and a full one", "Six full ones", "Ratio"], rows)


def plot_contexts(serving: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, width in ((_OURS, AUTO), *((name, None) for name in _STOCK)):
        rows = _by_context(serving, name, width)
        rates = [row["tokens_per_second"] for row in rows.values()]
        axes.plot(
            [*map(context, rows)],
            rates,
            "o-",
            label=f"stock {name}" if name in _STOCK else "DDTREE",
        )
    axes.set(xlabel="context, tokens", ylabel="tok/s, one user", ylim=(0, None))
    axes.set_title(f"Kimi rank stand-in, simulated acceptance\n{serving['gpu']}", size="medium")
    axes.legend(fontsize="small", loc="lower left")
    figure.savefig(path, dpi=90)


def _answers(figures: Results, kind: str) -> str:
    if (by_width := figures.get(f"kimi-{kind}")) is None:
        return _NOT_RUN
    verdicts = Counter[str]()
    for found in by_width.values():
        verdicts += Counter(found["greedy"]) + Counter(found["constrained"])
    return ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())


def _rehearsal(by_release: dict[str, Results]) -> str:
    def row(name: str, cell: Callable[[Results], str]) -> list[str]:
        return [name, *map(cell, by_release.values())]

    rows = [row(f"`{kind}`, two ranks", partial(_answers, kind=kind)) for kind in _KINDS]
    eight = "kimi-eight-ranks"
    rows.append(row("`ddtree`, eight ranks", lambda own: "answers" if eight in own else _NOT_RUN))
    return table(["Config", *(f"SGLang {release}" for release in by_release)], rows, "---")


def _prefill(figures: Results) -> str:
    names = [name for name in figures if name.startswith(("chunked prefix", "one shot", "200,000"))]
    rows = ([name.capitalize(), f"{figures[name]:.3f}"] for name in names)
    return table(["Prefill", "Mean gap to Triton's logprobs"], rows)


def _fp8_loss(figures: Results) -> str:
    rows = (
        [kind, f"{found['gap']:.3f}", f"{found['other_choices']} of {found['tokens']:,}"]
        for kind in ("bf16", "fp8")
        for found in [figures[f"decoding, {kind} KV"]]
    )
    return table(["KV", "Mean gap in logprob", "Tokens that float32 would not choose"], rows)


def _memory(memory: Results) -> str:
    sizes = {
        **{f"Estimated: {part}": size for part, size in memory["estimate"].items() if size},
        "**Estimated in all**": sum(memory["estimate"].values()),
        "Measured after start-up": memory["after_start"],
        "**Measured at the peak**": memory["peak"],
    }
    return table(
        ["Outside the pool", "GB"], ([name, f"{b / 1e9:.2f}"] for name, b in sizes.items())
    )


def _kernels(results: Results) -> str:
    names = results["contenders"]
    rows = (kernel_report.table_row(row, names) for row in results["rows"])
    return "\n".join([kernel_report.table_header(names), *rows, ""])


def _features() -> str:
    rows = (
        [
            f"{feature.what[0].upper()}{feature.what[1:]}: "
            + ", ".join(f"`{flag_of(field)}`" for field in feature.fields),
            *("no" if part in feature.refused_by else "" for part in Part),
            feature.why,
        ]
        for feature in FEATURES
    )
    header = ["Feature", "Backend", "DDTREE", "Governor", "Defrag", "`--dcp-size`", "Why"]
    return table(header, rows, "---")


_TABLES = timing_tables.TABLES | {
    "headline": ("serving", _headline),
    "drafter-steps": ("drafter-layouts", _drafter_steps),
    "kernels": ("kernels", _kernels),
    "budgets": ("budgets", lambda results: budget_report.markdown(results).partition("\n\n")[2]),
    "compare": ("compare", lambda results: report.markdown(results) + "\n"),
}


def tables(results: dict[str, Results]) -> dict[str, str]:
    """Each generated block's text by its name, for the results that exist."""
    made = {name: make(results[file]) for name, (file, make) in _TABLES.items() if file in results}
    made["features"] = _features()
    rehearsals: dict[str, Results] = {}
    for name, found in results.items():
        if name.startswith("rehearsal"):  # a release may have a file for each card
            rehearsals.setdefault(found["versions"]["sglang"], {}).update(found["figures"])
    if rehearsals:
        oldest = next(iter(rehearsals.values()))
        made |= {"rehearsal": _rehearsal(rehearsals), "prefill": _prefill(oldest)}
        of_any = ChainMap(*rehearsals.values())
        made |= {"memory": _memory(of_any["kimi-memory"]), "fp8-loss": _fp8_loss(dict(of_any))}
    return made
