"""Says what another SGLang release changes at the points that the package touches.

It reads both releases' source and imports neither, so the other need not be installed.
"""

import argparse
import ast
import copy
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from sglang_ddtree.compat import release
from sglang_ddtree.compat.points import Kind, Point, points_of
from sglang_ddtree.compat.source import Function, Source
from sglang_ddtree.errors import CommandError, UnsupportedError


class Change(StrEnum):
    VANISHED = "Vanished"
    SIGNATURE = "Changed signature"
    BODY = "Changed body"


@dataclass(frozen=True)
class Drift:
    point: Point
    change: Change
    details: tuple[str, ...] = ()


def compare(points: list[Point], old: Source, new: Source) -> Iterator[Drift]:
    """Comments, docstrings, layout and the annotations of parameters do not count."""
    for point in points:
        before, after = old.find(point.anchor), new.find(point.anchor)
        if not after:
            yield Drift(point, Change.VANISHED)
        elif point.kind is Kind.ADD:
            continue
        elif (was := _signature(before)) != (now := _signature(after)):
            yield Drift(point, Change.SIGNATURE, (f"was {was}", f"now {now}"))
        elif _body(before) != _body(after):
            yield Drift(point, Change.BODY)


def _signature(statements: list[ast.stmt]) -> str:
    functions = [each for each in statements if isinstance(each, Function)]
    if not functions:
        return "no function"
    parameters = copy.deepcopy(functions[-1].args)
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None
    prefix = "async " if isinstance(functions[-1], ast.AsyncFunctionDef) else ""
    return f"{prefix}({ast.unparse(parameters)})"


def _body(statements: list[ast.stmt]) -> list[str]:
    parts: list[ast.AST] = []
    for each in statements:
        if isinstance(each, Function | ast.ClassDef):
            parts += [*each.decorator_list, *each.body[ast.get_docstring(each) is not None :]]
        else:
            parts.append(each)
    return [ast.dump(part) for part in parts]


def report(points: list[Point], old: Source, new: Source) -> Iterator[str]:
    drifts = list(compare(points, old, new))
    yield f"{len(points) - len(drifts)} of {len(points)} points are unchanged."
    for change in Change:
        found = [drift for drift in drifts if drift.change is change]
        yield f"\n{change}: {len(found)}"
        for drift in found:
            yield f"  {drift.point.path} ({drift.point.kind})"
            yield from (f"    {detail}" for detail in drift.details)
    before, after = old.server_flags(), new.server_flags()
    for title, flags in (("New", after - before), ("Removed", before - after)):
        yield f"\n{title} server flags: {len(flags)}"
        yield from (f"  {flag}" for flag in sorted(flags))


def _fetch(wanted: str, scratch: Path) -> Source:
    if (Path(wanted) / "sglang" / "srt").is_dir():
        return Source(Path(wanted))
    if Path(wanted).exists() or "/" in wanted or not wanted[:1].isdigit():
        raise CommandError(f"{wanted!r} is neither a version nor a folder that holds `sglang`.")
    # Only a wheel will do, since pip would run the build script of a source archive.
    download = "download --quiet --no-deps --only-binary :all: --ignore-requires-python --dest"
    command = [sys.executable, "-m", "pip", *download.split(), str(scratch), f"sglang=={wanted}"]
    if subprocess.run(command).returncode:
        raise CommandError(
            f"pip could not download a wheel of SGLang {wanted}. Check the version, or pass a "
            "folder that holds `sglang`."
        )
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        wheel.extractall(scratch, [name for name in wheel.namelist() if name.endswith(".py")])
    return Source(scratch)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m sglang_ddtree.compat.drift", description=__doc__)
    parser.add_argument("sglang", help="a version to download, or a folder that holds `sglang`")
    wanted, installed = parser.parse_args(arguments).sglang, release.INSTALLED.version
    try:
        old = Source.installed()
        release.check()
        with tempfile.TemporaryDirectory() as scratch:
            lines = list(report(points_of(installed), old, _fetch(wanted, Path(scratch))))
    except (CommandError, UnsupportedError) as error:
        sys.exit(str(error))
    except SyntaxError as error:
        sys.exit(f"This Python cannot parse {error.filename} ({error.msg}). Use a newer one.")
    print(f"From SGLang {installed} to {wanted}:", "\n".join(lines))


if __name__ == "__main__":
    main()
