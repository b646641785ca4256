"""Starts a small random model of Kimi's width on all GPUs, and reads its all-reduce contest."""

import json
import os
from collections.abc import Iterator
from typing import Any

import torch

from sglang_ddtree import paths
from sglang_ddtree.allreduce import entrants
from sglang_ddtree.allreduce.contest import RAISED, SIZES, WRONG
from sglang_ddtree.allreduce.routes import table
from sglang_ddtree.doctor.findings import Finding, failed, ok, skipped
from sglang_ddtree.doctor.hardware import why_not_several
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.configs import read_environment
from sglang_ddtree.launch.gpus import gpu_count
from sglang_ddtree.launch.server import Server
from sglang_ddtree.names import ALWAYS_CONTEST
from sglang_ddtree.patches import allreduce_fusion
from sglang_ddtree.patches.status import State

_NAME = "all-reduce"
_WIDTH = 7168
_MODEL = [
    "--load-format",
    "dummy",
    "--json-model-override-args",
    json.dumps({"hidden_size": _WIDTH}),
]
# SGLang would size its PCIe all-reduce for this server's few requests.
_SETTINGS = {ALWAYS_CONTEST: "1", "SGLANG_PCIE_IPC_MAX_NUMEL": str(max(SIZES) * _WIDTH)}
_START_SECONDS = 3600  # the first start compiles FlashInfer's kernels


def contest() -> Iterator[Finding]:
    if why := why_not_several():
        yield skipped(_NAME, why)
        return
    flags = ["--tp-size", str(max(size for size in (2, 4, 8) if size <= gpu_count()))]
    flags += ["--enable-torch-symm-mem"]
    major = torch.cuda.get_device_capability()[0]
    if major in (9, 10, 12) and allreduce_fusion.apply().state is not State.REFUSED:
        flags += ["--flashinfer-allreduce-fusion-backend", "trtllm"]
    shipped = read_environment(paths.SERVE_CONFIGS / "pcie.env") if major == 12 else {}
    torch.cuda.empty_cache()
    yield from hold(flags, {**shipped, **os.environ})


def hold(flags: list[str], environment: dict[str, str]) -> Iterator[Finding]:
    with Server("demo-plain", *_MODEL, *flags, env={**environment, **_SETTINGS}) as server:
        try:
            server.wait_until_ready(_START_SECONDS)  # it has answered a request by then
        except CommandError as error:
            ours = [line for line in server.log().splitlines() if "Start again with" in line]
            remedy = ours[0] if ours else "Fix what its log names, and run this again."
            yield failed(_NAME, "start-up failed" if ours else str(error), remedy)
            return
        yield from judge(server.info()["allreduce"])


def judge(results: dict[str, list[dict[str, Any]]]) -> Iterator[Finding]:
    for kind, rows in results.items():
        name, summary = f"{_NAME}, {kind.replace('_', ' ')}", f"microseconds a call\n{table(rows)}"
        faulty = [path for path in rows[0] if any(row[path] in (WRONG, RAISED) for row in rows)]
        if faulty:
            off = " and ".join(dict.fromkeys(entrants.OFF_FLAGS[path] for path in faulty))
            remedy = f"A server avoids these sizes, but do not trust the others: serve with {off}."
            yield failed(name, summary, remedy, rows)
        else:
            yield ok(name, summary, rows)
