"""Sweep users and context over OpenAI-compatible servers, and compare them."""

import argparse
import asyncio
import contextlib
import itertools
import json
import secrets
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/serving.py`

import aiohttp

from bench import machine, prompt_files, serving_report, stand_in, users
from bench.endpoint import Endpoint
from sglang_ddtree import paths
from sglang_ddtree.cli.server import Server
from sglang_ddtree.errors import CommandError
from sglang_ddtree.speculation.governor.ladder import AUTO, OFF

FORMAT_VERSION = 1
_LEAD_IN_SECONDS = 0.25
_NAMED_WIDTHS = {"auto": AUTO, "off": OFF}
_SERVERS_HELP = (
    "each a URL, or what to start: a config's name or path, or stand-in:LAYERS, with any SGLang "
    "flags in the same quotes. NAME= in front names it in the results"
)


def _at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not {least} or more")
        return value

    return number


def _width(text: str) -> int | str:
    if text not in ("all", *_NAMED_WIDTHS) and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not all, auto, off or a width")
    return text if text == "all" else int(_NAMED_WIDTHS.get(text, text))


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add, seconds = parser.add_argument, _at_least(0, float)
    add("servers", nargs="+", help=_SERVERS_HELP)
    add("--users", nargs="+", type=_at_least(1), default=[1, 4, 16, 64], help="in this order")
    add("--contexts", nargs="+", type=_at_least(0), default=[0], help="pad prompts to these tokens")
    add("--temperatures", nargs="+", type=seconds, default=[0.0])
    add("--widths", nargs="+", type=_width, help="forced in turn on a governor: all, auto, off, 8")
    add("--prompts", type=Path, help="lines of text, JSON lines or a ShareGPT list")
    add("--max-tokens", type=_at_least(2), default=256, help="for each answer")
    add("--warm-up", type=seconds, default=2.0, help="seconds at each load, not measured")
    add("--seconds", type=_at_least(0.1, float), default=10.0, help="of each measurement")
    add("--rounds", type=_at_least(1), default=1, help="the median one is reported")
    add("--together", action="store_true", help="start all servers at once, if they fit")
    add("--model", help="by default the first that a server lists")
    add("--api-key", help="sent to every server")
    add("--admin-key", help="for --widths on a URL, if that server has one")
    add("--out", type=Path, default=Path("results"), help="folder for the results")
    return parser.parse_args(argv)


def _named(servers: list[str]) -> dict[str, str]:
    named = {}
    for server in servers:
        name, equals, rest = server.partition("=")
        is_named = equals and "://" not in name and " --" not in name
        name, server = (name, rest) if is_named else (server, server)
        if name in named or not server.strip():
            raise CommandError(f"the server {name!r} is named twice, or is empty")
        named[name] = server
    return named


def _start(server: str, admin_key: str, stack: contextlib.ExitStack) -> Server | None:
    if server.startswith(("http://", "https://")):
        return None
    print(f"starting {server}", flush=True)
    try:
        config, *flags = shlex.split(server)
    except ValueError as error:
        raise CommandError(f"cannot split {server!r} into flags: {error}") from error
    flags += ["--admin-api-key", admin_key]  # without one, SGLang 1.0 forces no width
    if not config.startswith("stand-in:"):
        return stack.enter_context(Server(config, *flags))
    if not (layers := config.removeprefix("stand-in:")).isdecimal() or int(layers) < 2:
        raise CommandError(f"{config} must name 2 or more layers")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    return stack.enter_context(stand_in.start(folder, int(layers), flags, simulate_acceptance=True))


async def _widths_for(endpoint: Endpoint, asked: list[Any] | None) -> list[int | None]:
    """None leaves the server as it is."""
    if not asked or (governor := await endpoint.governor()) is None:
        if asked:
            print(f"{endpoint.url} shows no governor, so it runs as it is")
        return [None]
    offered = [AUTO, *governor["widths"]]
    if unknown := [width for width in asked if width not in ("all", *offered)]:
        raise CommandError(f"{endpoint.url} has the widths {offered[1:]}, and not {unknown[0]}")
    return list(offered if "all" in asked else asked)


async def _sweep(
    endpoint: Endpoint, widths: list[int | None], args: argparse.Namespace
) -> AsyncIterator[dict[str, Any]]:
    workloads = await users.workloads(endpoint, args.prompts, args.contexts)
    for temperature, context, count in itertools.product(
        args.temperatures, args.contexts, args.users
    ):
        load = {"temperature": temperature, "context": context, "users": count}
        fields = {"temperature": temperature, "max_tokens": args.max_tokens}
        common = endpoint, workloads[context], count
        rounds: dict[int | None, list[dict[str, Any]]] = {width: [] for width in widths}
        if len(widths) > 1 and args.warm_up:  # a pass of its own, so that all meet the same prompts
            await endpoint.force_width(AUTO)
            await users.run(*common, 0, args.warm_up, **fields)
        lead_in = _LEAD_IN_SECONDS if len(widths) > 1 else args.warm_up
        for _, width in itertools.product(range(args.rounds), rounds):
            if width is not None:
                await endpoint.force_width(width)
            rounds[width].append(await users.run(*common, lead_in, args.seconds, **fields))
        for width, results in rounds.items():
            yield {**load, "width": width, **serving_report.median_round(results)}


async def _measure(
    name: str, url: str, admin_key: str | None, args: argparse.Namespace, results: dict[str, Any]
) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        endpoint = Endpoint(session, url, args.api_key, admin_key)
        await endpoint.connect(args.model, args.prompts[0])
        if not endpoint.takes_extensions:
            print(f"{name} refuses ignore_eos, so its answers may be shorter than the others'")
        results["servers"][name]["model"] = endpoint.model
        widths = await _widths_for(endpoint, args.widths)
        before = None if widths == [None] else await endpoint.governor()
        total = len(widths) * len(args.temperatures) * len(args.contexts) * len(args.users)
        done = 0
        try:
            async for row in _sweep(endpoint, widths, args):
                results["rows"].append(row := {"server": name, **row})
                (args.out / "serving.json").write_text(json.dumps(results, indent=1) + "\n")
                print(f"[{(done := done + 1)}/{total}] {serving_report.progress(row)}", flush=True)
        finally:
            if before is not None:
                await endpoint.force_width(before["forced_width"])


def _run(args: argparse.Namespace) -> dict[str, Any]:
    servers = _named(args.servers)
    args.prompts = prompt_files.read(args.prompts or paths.MODELS / "prompts.jsonl")
    args.out.mkdir(parents=True, exist_ok=True)
    results = {
        "format_version": FORMAT_VERSION,
        **machine.describe(),  # of this machine, which a URL need not be
        **{name: getattr(args, name) for name in ("max_tokens", "warm_up", "seconds", "rounds")},
        "prompts": len(args.prompts),
        "servers": {name: {"given": server} for name, server in servers.items()},
        "rows": [],
    }
    own_key = secrets.token_hex()
    for group in [list(servers)] if args.together else [[name] for name in servers]:
        with contextlib.ExitStack() as stack:
            started = {name: _start(servers[name], own_key, stack) for name in group}
            for server in filter(None, started.values()):  # one that is starting slows the others
                server.wait_until_ready()
            for name, own in started.items():
                url, key = (own.url, own_key) if own else (servers[name], args.admin_key)
                asyncio.run(_measure(name, url, key, args, results))
    return results


def main(argv: list[str] | None = None) -> int:
    args = _parse(argv)
    try:
        results = _run(args)
    except (CommandError, OSError) as error:
        sys.exit(str(error))
    print(f"\n{serving_report.markdown(results)}")
    serving_report.plot(results, args.out / "serving.png")
    print(f"Wrote serving.json and serving.png to {args.out}")
    return 1 if any(row["failed"] for row in results["rows"]) else 0


if __name__ == "__main__":
    sys.exit(main())
