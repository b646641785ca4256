import contextlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from bench.lib import machine
from sglang_ddtree.measure import chat
from sglang_ddtree.ops.tuning import MMA, WGMMA
from tests.support import shares
from tests.support.cases import on_kernel_path
from tests.support.models import TARGET
from tests.support.servers import force
from tests.support.setup import ON_GPU
from tests.support.setups import SETUPS


def pytest_addoption(parser):
    parser.addoption("--share", action="store_true", help="only this release's share of set-ups")
    parser.addoption("--conversation", type=Path, help="a chat log for the rehearsal to replay")


def pytest_configure():
    search_path = [str(Path(__file__).parent / "support" / "site"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    if not ON_GPU:  # several processes share two cores, where waiting threads would spin
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def _setup_of(item):
    return getattr(item, "callspec", SimpleNamespace(params={})).params.get("served")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("share"):
        others = {name for name in SETUPS if not shares.is_installed_releases(name)}
        config.hook.pytest_deselected(items=[item for item in items if _setup_of(item) in others])
        items[:] = [item for item in items if _setup_of(item) not in others]
    # Each server starts once, for its tests in all files.
    items.sort(key=lambda item: [None, *SETUPS].index(_setup_of(item)))
    if not ON_GPU:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


_KERNEL_PATHS = [pytest.param(path, marks=pytest.mark.gpu) for path in (MMA, WGMMA)]


@pytest.fixture(params=["cpu", *_KERNEL_PATHS])
def device(request):
    if request.param == "cpu":
        yield "cpu"
        return
    with on_kernel_path(request.param):
        yield "cuda"


@pytest.fixture(params=_KERNEL_PATHS)
def kernel_path(request):
    with on_kernel_path(request.param):
        yield request.param


@pytest.fixture
def resolve(monkeypatch):
    """SGLang's own parser and resolution, without their effects on this process."""
    from sglang.srt.arg_groups.overrides import resolving_view
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    environment = dict(os.environ)
    monkeypatch.setattr(sys, "path", list(sys.path))
    load_plugins()

    def run(flags, backend="--attention-backend ddtree"):
        args = prepare_server_args(f"--model-path {TARGET} --device cpu {backend} {flags}".split())
        args.resolve_once()
        run.server_args = args
        return resolving_view(args)

    yield run
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def start(request, tmp_path_factory):
    """Starting takes most of the time. GPU machines have the cores to start a group's selected
    servers together, once those of the group before have given their memory back."""
    selected = dict.fromkeys(filter(None, map(_setup_of, request.session.items)))
    wanted = [peer for name in selected for peer in (name, *SETUPS[name].peers)]
    if any("reference" in item.fixturenames for item in request.session.items):
        wanted.append("reference")
    with contextlib.ExitStack() as stack:
        started = {}

        def start_one(name):
            if name not in started:
                started[name] = SETUPS[name].start(tmp_path_factory.mktemp(name))
                stack.enter_context(started[name][0])
            return started[name]

        def wait_for(name):
            group = SETUPS[name].group
            for other, (server, _) in started.items():
                if SETUPS[other].group != group and other != "reference" != name:
                    server.stop()
            server, model = start_one(name)
            for other in wanted:
                if other == "reference" or (ON_GPU and SETUPS[other].group == group):
                    start_one(other)
            server.wait_until_ready()
            client = chat.client_for(server.url).with_options(timeout=300)
            return SimpleNamespace(
                name=name, setup=SETUPS[name], server=server, model=model, client=client
            )

        yield wait_for


@pytest.fixture
def record():
    """Adds a figure to `results/rehearsal-RELEASE.json`, from which the docs take it."""

    def add(name, figure):
        print(f"{name}: {figure}")
        if not ON_GPU:
            return
        described = {**machine.describe(), "kernel_path": MMA}
        path = Path("results", f"rehearsal-{described['versions']['sglang']}.json")
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            figures = json.loads(path.read_text())["figures"] if path.exists() else {}
            results = {"format_version": 1, **described, "figures": {**figures, name: figure}}
            path.write_text(json.dumps(results, indent=1) + "\n")

    return add


@pytest.fixture(scope="session")
def reference(start):
    """No speculation and no overlap."""
    return start("reference")


@pytest.fixture(scope="session")
def served(request, start):
    """Tests choose their servers with `servers.on`."""
    running = start(request.param)
    if running.setup.governed:
        force(running)
    yield running
    log = running.server.log()
    is_peer = any(running.name in setup.peers for setup in SETUPS.values())
    if running.name != "reference" and not is_peer:
        running.server.stop()
    assert "Scheduler hit an exception" not in log, log[-6000:]
