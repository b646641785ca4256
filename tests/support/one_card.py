"""An SGLang plugin that runs every tensor-parallel rank on the first card, over real NCCL.

NCCL refuses two ranks on one card of one host, so each rank names a host of its own, and they talk
over loopback sockets. They take turns on the card, so this shows results and never speed.
"""

import contextlib
import dataclasses
import os
import sys

ENVIRONMENT = {
    "ONE_CARD": "1",  # read by `sitecustomize`
    "SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS": "1",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE": "0",
}
# These paths, like the PCIe one, map a second card's memory.
FLAGS = [
    "--disable-custom-all-reduce",
    "--enforce-disable-flashinfer-allreduce-fusion",
    "--disable-torch-symm-mem",
]


@contextlib.contextmanager
def _as_another_host(original, platform, rank):
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    yield 0
    del os.environ["NCCL_HOSTID"]


def _at_fewer_sizes(original, contest, *args):
    return original(dataclasses.replace(contest, sizes=(1, 16, 17, 128, 512)), *args)


def register():
    from sglang_ddtree.compat import hooks

    hooks.wrap("sglang.srt.platforms.cuda.CudaDeviceMixin.reindex_device_id", _as_another_host)
    if "sglang.srt.managers.scheduler" in sys.modules:
        from sglang_ddtree.allreduce import contest

        # Its times mean nothing here, and each all-reduce takes milliseconds.
        contest._REPLAYS = contest._TIMINGS = 1
        hooks.wrap(f"{contest.__name__}.Contest.hold", _at_fewer_sizes)
