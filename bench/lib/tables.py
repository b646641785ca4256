"""Tables in Markdown, of stored results."""

from collections.abc import Iterable
from typing import Any

Results = dict[str, Any]


def table(header: Iterable[object], rows: Iterable[Iterable[object]], align: str = "--:") -> str:
    first, *others = header
    lines: list[Iterable[object]] = [[first, *others], ["---", *[align] * len(others)], *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def context(tokens: int) -> str:
    return str(tokens) if tokens < 1024 else f"{tokens // 1024}k"
