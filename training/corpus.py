"""Reads the standard library and cuts it into chat exchanges and plain code."""

import ast
import os
import sysconfig
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# Third-party code, tests, generated tables and files that describe the local machine.
SKIPPED_FOLDERS = ("site-packages", "dist-packages", "test", "idle_test", "encodings", "pydoc_data")
SKIPPED_FILES = ("_sysconfig", "sitecustomize", "python-config")
HELD_OUT_ONE_IN = 14
PLAIN_LINES = 80


@dataclass(frozen=True)
class Exchange:
    """A function's signature and docstring, and the body that follows them."""

    prompt: str
    answer: str


@dataclass
class Split:
    exchanges: list[Exchange] = field(default_factory=list)
    plain: list[str] = field(default_factory=list)


def read_standard_library() -> tuple[Split, Split]:
    """Returns the training and held-out splits, which share no module and no function body."""
    root = Path(sysconfig.get_path("stdlib"))
    train, held_out = Split(), Split()
    seen_answers: set[str] = set()
    for path in sorted(_module_paths(root)):
        try:
            source = path.read_text(encoding="utf-8")
            tree = ast.parse(source)
        except (UnicodeDecodeError, SyntaxError):
            continue
        name_hash = zlib.crc32(path.relative_to(root).as_posix().encode())
        split = held_out if name_hash % HELD_OUT_ONE_IN == 0 else train
        lines = source.split("\n")
        for start in range(0, len(lines), PLAIN_LINES):
            piece = lines[start : start + PLAIN_LINES]
            if _is_varied(piece):
                split.plain.append("\n".join(piece) + "\n")
        for exchange in _exchanges(tree.body, lines):
            if exchange.answer not in seen_answers:
                seen_answers.add(exchange.answer)
                split.exchanges.append(exchange)
    return train, held_out


def _module_paths(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(SKIPPED_FOLDERS)]
        for name in names:
            if name.endswith(".py") and not name.startswith(SKIPPED_FILES):
                yield Path(folder, name)


def _is_varied(lines: list[str]) -> bool:
    """Rejects tables of constants, which teach a small model to repeat one line."""
    filled = [line.strip() for line in lines if line.strip()]
    return len({line[:4] for line in filled}) > len(filled) / 5


def _exchanges(statements: list[ast.stmt], lines: list[str]) -> Iterator[Exchange]:
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield from _exchanges(node.body, lines)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = node.body[0]
            has_docstring = ast.get_docstring(node) is not None
            body_start = first.end_lineno if has_docstring else first.lineno - 1
            indent = " " * node.col_offset
            prompt, answer = (
                "\n".join(line.removeprefix(indent) for line in part).strip("\n")
                for part in (
                    lines[node.lineno - 1 : body_start],
                    lines[body_start : node.end_lineno],
                )
            )
            # With one- and two-line bodies, greedy decoding stops after a handful of tokens.
            if prompt and answer.count("\n") >= 3:
                yield Exchange(prompt, answer)
