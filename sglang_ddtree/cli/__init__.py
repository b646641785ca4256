"""The `sglang-ddtree` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import distributions, version

from sglang_ddtree.cli import build, compare, demo, doctor, serve
from sglang_ddtree.errors import CommandError


class _Version(argparse.Action):
    """Looks the versions up only when asked, since every server starts through `main`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        sglang = next((found.version for found in distributions(name="sglang")), "not installed")
        print(f"sglang-ddtree {version('sglang-ddtree')} with SGLang {sglang}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="sglang-ddtree", description="Fast speculative decoding for MLA models in SGLang."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the versions and exit")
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
