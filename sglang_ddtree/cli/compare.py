"""Serve one agent workload with a config and with stock SGLang, and report the difference."""

import argparse
import contextlib
import dataclasses
import json
import re
import signal
import socket
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sglang_ddtree.cli import doctor
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch import configs, gpus

FORMAT_VERSION = 1
_MODEL_NAMES = ("served-model-name", "model-path", "model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", help="a shipped config's name, or a path")
    add("--quick", action="store_true", help="fewer and shorter sessions, and no slow check")
    add("--prompts", type=Path, help="your own requests, as JSON lines with messages and tools")
    add("--out", type=Path, default=Path("results"), help="folder for compare.json and its plot")


def run(args: argparse.Namespace) -> int:
    from sglang_ddtree.compare import loads, report, setups
    from sglang_ddtree.compare.comparison import Comparison
    from sglang_ddtree.measure import prompt_files

    config, (gpu, arch) = configs.find_config(args.config), gpus.first_gpu() or (None, None)
    configs.check(config)
    rivals, extent = setups.derive(config, arch), loads.QUICK if args.quick else loads.FULL
    settings = rivals[0].settings
    if gpu is None or settings.get("device") == "cpu":
        gpu, extent = None, dataclasses.replace(extent, contexts=(loads.CPU_CONTEXT,))
    traces = prompt_files.read(args.prompts) if args.prompts else None
    comparison = Comparison(rivals, extent, traces)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(f"cannot make {args.out}: {error}") from error
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)  # stop the server, as Ctrl-C does
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": Path(next(filter(None, map(settings.get, _MODEL_NAMES)))).name,
        "gpu": gpu,
        "versions": {name: version(name) for name in ("sglang-ddtree", "sglang")},
        "workload": {"traces": traces is not None, **dataclasses.asdict(extent)},
        "servers": comparison.servers,
        "rows": comparison.rows,
    }
    try:
        comparison.run()
    except BaseException:
        if comparison.rows:  # they may have taken hours
            _save(results, path := args.out / "compare-unfinished.json")
            print(f"The rows measured so far are in {path}", file=sys.stderr)
        raise

    print("Checking this machine", flush=True)
    results |= {
        "gains": report.gains(comparison.rows),
        "agreement": comparison.agreement(),
        "without_reference": comparison.without_reference(),
        "doctor": _findings(args.quick),
    }
    _save(results, args.out / "compare.json")
    report.plot(results, args.out / "compare.png")
    print(f"\n{report.markdown(results)}\n\nWrote compare.json and compare.png to {args.out}")
    has_failed = any(row["failed"] for row in comparison.rows if row["server"] == setups.OURS)
    agreement = results["agreement"]
    return 1 if has_failed or agreement["different"] or not any(agreement.values()) else 0


def _save(results: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(results, indent=1) + "\n")


def _findings(is_quick: bool) -> list[dict[str, Any]]:
    """Without what would name this machine or its user."""
    with contextlib.redirect_stdout(sys.stderr):  # what SGLang prints
        found = list(doctor.findings(tunes=False, measures=not is_quick))
    host, path = rf"\b{re.escape(socket.gethostname())}\b", r"(?<![\w/])/[\w.-]+/[^\s:,;'\"]*"
    return [
        {
            **dataclasses.asdict(finding),
            "summary": re.sub(host, "HOST", re.sub(path, "PATH", finding.summary)),
            "remedy": finding.remedy and re.sub(path, "PATH", finding.remedy),
        }
        for finding in found
    ]
