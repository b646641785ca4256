"""Replay recorded agent sessions turn by turn on the Kimi stand-in, against stock SGLang."""

import argparse
import contextlib
import dataclasses
import http.client
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/sessions.py`

from bench.lib import (
    machine,
    session_loads,
    session_player,
    session_plugin,
    session_report,
    session_servers,
    session_traces,
    simulated_drafter,
    sm120_plugin,
    stand_in,
)
from bench.lib.session_loads import LOADS, Load, Script
from bench.lib.session_servers import CONTENDERS
from bench.lib.tables import Results
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server

FORMAT_VERSION = 1
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WARM_UP = Load("warm-up", users=1, context=2, turns=2)
_START_SECONDS = 360
_SPARE_TOKENS = 8192  # in the pool, for drafts and for what the scheduler holds back
_NEAR_THE_BEST = 0.95
_NOT_STARTED = "did not start"


def _parse(argv: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to every SGLang server.", allow_abbrev=False
    )
    add, loads = parser.add_argument, [load.name for load in LOADS]
    add("traces", type=Path, help="a folder of chat logs in OpenAI's form")
    add("--tokenizer", default=_TOKENIZER, help="a name or a folder (default: %(default)s)")
    add("--servers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--at-once", type=int, default=len(CONTENDERS), help="the most servers on the card")
    add("--loads", nargs="+", choices=loads, default=loads)
    add("--rounds", type=int, default=3, help="the most for each load (default: %(default)s)")
    add("--minutes", type=float, default=9, help="no repeat round ends later (default: 9)")
    add("--layers", type=int, default=stand_in.LAYERS, help="of the stand-in")
    add("--out", type=Path, default=Path("results"), help="folder for the results")
    args, flags = parser.parse_known_args(argv)
    if not 1 <= args.rounds <= session_loads.MOST_ROUNDS:
        parser.error(f"--rounds must be from 1 to {session_loads.MOST_ROUNDS}")
    if args.at_once < 1:
        parser.error("--at-once must be at least 1")
    if args.layers < 2:
        parser.error("--layers must be at least 2")
    return args, flags


def _scripts(args: argparse.Namespace, vocab: int) -> dict[Load, list[Script]]:
    """Of the warm-up, and of each chosen load that the traces can supply."""
    traces = session_traces.read(args.traces)
    encode = session_traces.load_encoder(args.tokenizer)
    recordings = [session_traces.tokenize(trace, encode) for trace in traces]
    chosen = {load: load.recordings(recordings) for load in LOADS if load.name in args.loads}
    for load in [load for load, own in chosen.items() if not own]:
        print(f"{load.name} is left out: it needs {load.needs()}")
        del chosen[load]
    if not chosen:
        raise CommandError(f"the traces in {args.traces} are too few or too short for any load")
    scripts, count = {}, 0
    for load, own in {_WARM_UP: max(chosen.values(), key=len), **chosen}.items():
        scripts[load] = [
            session_loads.script(recording, load, number, vocab)
            for number, recording in enumerate(own, count)
        ]
        count += len(own)
    return scripts


class _Run:
    """The servers share the GPU, and take turns on it."""

    def __init__(self, args: argparse.Namespace, flags: list[str]) -> None:
        self._began = time.monotonic()
        self._args, self._flags, self._shape = args, flags, stand_in.Shape(args.layers)
        self._scripts = _scripts(args, self._shape.vocab)
        loads = [load for load in self._scripts if load != _WARM_UP]
        # The longest context comes last, so that it is still cached when the order is reversed.
        self._loads = sorted(loads, key=lambda load: load.context)
        self._servers: dict[str, Server] = {}
        self.results: Results = {
            "format_version": FORMAT_VERSION,
            **machine.describe(),
            "model": self._shape.label,
            "layers": args.layers,
            "tokenizer": Path(args.tokenizer).name,
            "flags": machine.without_keys(flags),
            "simulated_acceptance_length": simulated_drafter.ACCEPTANCE_LENGTH,
            "loads": {
                load.name: {
                    **dataclasses.asdict(load),
                    "traces": [script.trace for script in self._scripts[load]],
                }
                for load in loads
            },
            "left_out": {
                load.name: load.needs()
                for load in LOADS
                if load.name in args.loads and load not in loads
            },
            "servers": {
                name: session_report.ServerRecord(
                    label=each.label,
                    is_stock=each.is_stock,
                    simulated_drafter=each.drafter is not None,
                    failure=None,
                )
                for name, each in CONTENDERS.items()
                if name in args.servers
            },
            "rows": [],
        }

    def start(self, names: list[str], stack: contextlib.ExitStack) -> None:
        """These replace the servers that ran before."""
        self._servers = {}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        loads = self._scripts.values()
        scripts = [script for own in loads for script in own]
        environment = session_plugin.save(scripts, self._args.tokenizer, folder)
        needed = max(sum(len(script.tokens) for script in own) for own in loads)
        sizing = session_servers.sizing_flags(max(map(len, loads)), needed + _SPARE_TOKENS)
        for name in names:
            server = session_servers.start(
                CONTENDERS[name], folder / name, self._shape, sizing + self._flags, environment
            )
            self._servers[name] = stack.enter_context(server)
        deadline = time.monotonic() + _START_SECONDS
        for name, server in list(self._servers.items()):
            with self._dropping(name, _NOT_STARTED):
                server.wait_until_ready(deadline - time.monotonic())
                if (pool := server.call("/server_info")["max_total_num_tokens"]) < needed:
                    raise CommandError(f"its pool has {pool:,} tokens, and a load has {needed:,}")
                self._say(f"{name} is ready")

    def measure(self) -> None:
        for name, server in list(self._servers.items()):
            with self._dropping(name, "failed in the warm-up"):
                session_player.play(server, self._scripts[_WARM_UP], 0)
        for number in range(1, self._args.rounds + 1):
            for load in self._loads if number % 2 else reversed(self._loads):
                names = list(self._servers) if number == 1 else self._to_repeat(load)
                if number > 1 and not self._has_time(load, names):
                    self._say(f"{load.name}: no time for round {number} within --minutes")
                    continue
                for name in names:
                    with self._dropping(name, f"failed on {load.name}"):
                        self._play(name, load, number)

    def _to_repeat(self, load: Load) -> list[str]:
        """Ours, and the stock servers that were best or near it in tok/s."""
        figure: session_report.Figure = "turn_tokens_per_second"
        best = session_report.best_stock(self.results, load.name, figure) or 0
        return [
            name
            for name, rates in session_report.by_server(self.results, load.name, figure).items()
            if name in self._servers
            if not CONTENDERS[name].is_stock or statistics.median(rates) >= _NEAR_THE_BEST * best
        ]

    def _has_time(self, load: Load, names: list[str]) -> bool:
        rows = [row for row in self.results["rows"] if row["load"] == load.name]
        took = {row["server"]: row["seconds"] for row in rows}
        end = time.monotonic() + sum(took[name] for name in names)
        return bool(end - self._began <= 60 * self._args.minutes)

    def _play(self, name: str, load: Load, number: int) -> None:
        server, scripts = self._servers[name], self._scripts[load]
        session_player.prepare(server, scripts)
        figures = session_player.play(server, scripts, number)
        self.results["rows"].append({"load": load.name, "server": name, "round": number, **figures})
        if not CONTENDERS[name].is_stock:  # the paths that it chose, and its governor's counts
            self.results["servers"][name]["info"] = server.info()
        shown = (
            "{turn_tokens_per_second:.0f} tok/s, decoding {decode_tokens_per_second:.0f}, "
            "TTFT {ttft_ms:.0f} ms, acceptance length {acceptance_length:.2f}"
        )
        self._say(f"{load.name}, round {number}, {name}: {shown.format_map(figures)}")

    @contextlib.contextmanager
    def _dropping(self, name: str, failure: str) -> Iterator[None]:
        """Goes on without a server that fails, and saves the results and its log either way."""
        server, out = self._servers[name], self._args.out
        try:
            yield
        except (CommandError, OSError, http.client.HTTPException) as error:
            self._say(f"{name} {failure}, and the run goes on without it: {error}")
            self.results["servers"][name]["failure"] = failure
            del self._servers[name]
        (out / f"sessions-{name}.log").write_text(server.log())
        (out / "sessions.json").write_text(json.dumps(self.results, indent=1) + "\n")
        if name not in self._servers:
            server.stop()

    def _say(self, what: str) -> None:
        print(f"[{time.monotonic() - self._began:3.0f} s] {what}", flush=True)


def main(argv: list[str] | None = None) -> int:
    args, flags = _parse(argv)
    os.environ.update(sm120_plugin.ON_SM120S_PATHS)
    try:
        run = _Run(args, flags)
        machine.require_gpu()
        args.out.mkdir(parents=True, exist_ok=True)
        names = list(run.results["servers"])
        for first in range(0, len(names), args.at_once):
            with contextlib.ExitStack() as stack:
                run.start(names[first : first + args.at_once], stack)
                run.measure()
    except (CommandError, OSError) as error:
        sys.exit(str(error))
    print(f"\n{session_report.full(run.results)}\nWrote sessions.json and the logs to {args.out}")
    has_failed = any(
        server["failure"] and not (server["is_stock"] and server["failure"] == _NOT_STARTED)
        for server in run.results["servers"].values()
    )
    return 1 if has_failed or not run.results["rows"] else 0


if __name__ == "__main__":
    sys.exit(main())
