"""The docs' generated tables, in Markdown, from the stored results and the table of features."""

from collections import ChainMap, Counter
from collections.abc import Callable
from functools import partial

from bench.lib import budget_report, kernel_report, session_report, timing_tables
from bench.lib.tables import Results, table
from sglang_ddtree.settings.features import FEATURES, flag_of
from sglang_ddtree.settings.refusals import Part

_KINDS = ("ddtree", "long", "agents", "eagle3", "plain")
_PREFILLS = {
    "turns": "Turns, bf16",
    "turns-sharded": "Turns, bf16, two shards",
    "turns-fp8": "Turns, fp8",
    "turns-sharded-fp8": "Turns, fp8, two shards",
    "turns-flashinfer-fp8": "Turns, fp8, on SGLang's FlashInfer backend",
    "chunked-prefix": "1,000 tokens in chunks, bf16",
    "chunked-prefix-fp8": "1,000 tokens in chunks, fp8",
    "flashinfer-prefill": "1,000 tokens in chunks, on FlashInfer",
    "flashinfer-prefill-unpatched": "The same without [`prefix-merge`](patches.md)",
    "200,000 tokens, in one chunk": "200,000 tokens, where the prefix is one chunk",
    "200,000 tokens, in chunks": "200,000 tokens, where it is several",
}
_NOT_RUN = "no result yet"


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
    rows = (
        [label, f"{found['mean'] if isinstance(found, dict) else found:.3f}"]
        for name, label in _PREFILLS.items()
        if (found := figures.get(name)) is not None
    )
    return table(["Prefill", "Mean gap to Triton's logprobs"], rows)


def _prefill_attention(results: Results) -> str:
    rows = (
        [
            f"{row['tokens']:,} over {row['prefix']:,}, {row['pool']}",
            f"{ours:,.0f}",
            f"{peer:,.0f}",
            f"{peer / ours:.2f}x",
        ]
        for row in results["rows"]
        for ours, peer in [(row["ddtree"]["us"], row["sglang"]["us"])]
    )
    shards = (
        "\nOn {size} shards, {tokens} new tokens over {prefix:,} bring a rank {ddtree_bytes:,} B "
        "in a layer.\nSGLang's gather brings {sglang_bytes:,}.\n"
    )
    header = [f"New and cached tokens, on an {results['gpu']}", "Ours, us", "SGLang's, us", "Speed"]
    return table(header, rows) + shards.format_map(results["shards"])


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
    "headline": ("sessions", session_report.headline),
    "sessions": ("sessions", session_report.full),
    "prefill-attention": ("prefill", _prefill_attention),
    "kernels": ("kernels", _kernels),
    "budgets": ("budgets", lambda results: budget_report.markdown(results).partition("\n\n")[2]),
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
