"""The docs' generated tables, in Markdown, from the stored results and the table of features."""

from collections import ChainMap, Counter
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

from bench.lib import kernel_report, session_report, timing_tables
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
    "flashinfer-prefill-unpatched": "The same without the `prefix-merge` patch",
    "200,000 tokens, in one chunk": "200,000 tokens, where the prefix is one chunk",
    "200,000 tokens, in chunks": "200,000 tokens, where it is several",
}
_PARTS = dict(
    zip(
        Part,
        ("the backend", "the step", "the governor", "defragmentation", "`--dcp-size`"),
        strict=True,
    )
)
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


def _qwen_ttft(results: Results) -> str:
    rows = (
        [
            f"A cold {results['context']:,}" if load == "cold" else f"{int(load):,} more",
            f"{ours:,.0f}",
            f"{peer:,.0f}",
            f"{ours / peer:.2f}x",
        ]
        for load, ours in results["ms"]["ddtree"].items()
        for peer in [results["ms"]["flashinfer"][load]]
    )
    header = [f"Tokens, on an {results['gpu']}", "DDTREE, ms", "Stock FlashInfer, ms", "Time"]
    return table(header, rows)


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
    """A line for each reason, under the parts that refuse for it."""
    by_parts: dict[tuple[Part, ...], dict[str, list[str]]] = {}
    for feature in FEATURES:
        flags = ", ".join(f"`{flag_of(field)}`" for field in feature.fields)
        alike = by_parts.setdefault(feature.refused_by, {}).setdefault(feature.why, [])
        alike.append(f"{feature.what} ({flags})")
    return "".join(
        f"- **Refused by {', '.join(_PARTS[part] for part in parts)}:**\n"
        + "".join(f"  - {'; '.join(alike)}: {why}\n" for why, alike in by_reason.items())
        for parts, by_reason in by_parts.items()
    )


def _copying(results: Results) -> str:
    rows = (
        [row["name"], f"{row['alone']:.2f}", f"{row['with_views']:.2f}"] for row in results["rows"]
    )
    return table(["Replayed", "Own text alone", "With views"], rows)


def _parts(results: dict[str, Results]) -> str:
    """Our speed against a peer's, over all rows of each raw table."""
    hybrid, qwen = results["hybrid-kernels"], results["qwen-ttft"]["ms"]

    def speeds(rows: list[Results], peer: str) -> list[float]:
        return [row[peer]["us"] / row["ddtree"]["us"] for row in rows]

    ttfts = [qwen["flashinfer"][load] / ms for load, ms in qwen["ddtree"].items()]
    parts = (
        (
            "MLA prefill attention",
            "SGLang's on fa2",
            "prefill",
            speeds(results["prefill"]["rows"], "sglang"),
        ),
        ("Qwen3.6 stand-in's TTFT", "Stock FlashInfer", "qwen-ttft", ttfts),
        ("INT4 experts", "Marlin", "experts", speeds(results["experts"]["rows"], "marlin")),
        ("GQA trees", "fa2", "hybrid-kernels", speeds(hybrid["gqa"]["rows"], "fa2")),
        ("Delta-net trees", "SGLang's kernel", "hybrid-kernels", speeds(hybrid["delta"], "sglang")),
    )
    rows = (
        [
            *(part, peer, f"{geometric_mean(each):.2f}x ({min(each):.2f}–{max(each):.2f})"),
            *(results[file]["gpu"], f"`bench/{file.replace('-', '_')}.py`"),
        ]
        for part, peer, file, each in parts
    )
    return table(["Part", "Peer", "Speed: geometric mean (range)", "Card", "Script"], rows, "---")


# Each raw table's title, its file of results, and what makes it.
_RAW = {
    "Whole turns": ("sessions", session_report.full),
    "MLA verify kernel, us a layer": ("kernels", _kernels),
    "MLA prefill attention": ("prefill", _prefill_attention),
    "The Qwen3.6 stand-in's TTFT": ("qwen-ttft", _qwen_ttft),
    **timing_tables.TABLES,
}


def _raw(results: dict[str, Results]) -> str:
    return "".join(
        f"\n## {title}\n\nFrom `{file}.json`, on an {results[file]['gpu']}.\n\n"
        + make(results[file])
        for title, (file, make) in _RAW.items()
        if file in results
    )


def tables(results: dict[str, Results]) -> dict[str, str]:
    """Each generated block's text, by its name."""
    rehearsals: dict[str, Results] = {}
    for name, found in results.items():
        if name.startswith("rehearsal"):  # a release may have a file for each card
            rehearsals.setdefault(found["versions"]["sglang"], {}).update(found["figures"])
    return {
        "headline": session_report.headline(results["sessions"]),
        "copying": _copying(results["copying"]),
        "parts": _parts(results),
        "fused-layers": timing_tables.fused_layers(results["fused-layers"]),
        "features": _features(),
        "raw": _raw(results),
        "rehearsal": _rehearsal(rehearsals),
        "prefill": _prefill(next(iter(rehearsals.values()))),
        "memory": _memory((of_any := dict(ChainMap(*rehearsals.values())))["kimi-memory"]),
        "fp8-loss": _fp8_loss(of_any),
    }
