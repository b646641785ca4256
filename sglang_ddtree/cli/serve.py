"""Start SGLang with a shipped config or a YAML file."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from sglang_ddtree.launch import configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="?", help="a name or a path; leave it out to list the names"
    )
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="SGLang flags; they win")


def run(args: argparse.Namespace) -> int:
    if args.config is not None:
        _start(configs.find_config(args.config), args.flags)
    shipped = configs.shipped_configs()
    width = max(map(len, shipped)) + 2
    for name, path in shipped.items():
        print(f"{name:{width}}{path.read_text().splitlines()[0].removeprefix('# ')}")
    return 0


def _start(config: Path, flags: list[str]) -> NoReturn:
    os.execve(sys.executable, *configs.launch_command(config, flags))
