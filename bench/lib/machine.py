"""The machine that a benchmark needs, and what a result was measured on."""

import argparse
import itertools
import os
import re
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from sglang_ddtree.ops import tuning

_PACKAGES = ("sglang-ddtree", "sglang", "sglang-kernel", "flashinfer-python", "torch", "triton")


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and torch sees none.")


def begin_on_gpu(description: str | None) -> Path:
    """Starts a benchmark whose only flag is `--out`, and returns that folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    out: Path = parser.parse_args().out
    require_gpu()
    out.mkdir(parents=True, exist_ok=True)
    return out


def without_keys(flags: list[str]) -> list[str]:
    """A server's flags, as results may show them."""
    return [
        "<redacted>"
        if before.endswith("api-key")
        else re.sub("(?<=api-key=).*", "<redacted>", flag)
        for before, flag in itertools.pairwise(["", *flags])
    ]


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def describe() -> dict[str, Any]:
    versions = {package: _version(package) for package in _PACKAGES}
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    path = os.environ.get(tuning.PATH_VARIABLE) or tuning.AUTO
    return {"gpu": gpu, "versions": versions, "kernel_path": path}
