"""The `sglang-ddtree` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import distributions, version

from sglang_ddtree.cli import build, compare, demo, doctor, serve
from sglang_ddtree.errors import CommandError


def _sglang_version() -> str:
    return next((found.version for found in distributions(name="sglang")), "not installed")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="sglang-ddtree", description="Fast speculative decoding for MLA models in SGLang."
    )
    versions = f"sglang-ddtree {version('sglang-ddtree')} with SGLang {_sglang_version()}"
    parser.add_argument("--version", action="version", version=versions)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (serve, doctor, compare, demo, build):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except CommandError as error:
        print(f"sglang-ddtree: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nsglang-ddtree: interrupted", file=sys.stderr)
        return 130
