"""Keeps the ranks of `sglang-ddtree serve` off the network, where they can be."""

import argparse
import os


def stay_on_loopback(parsed: argparse.Namespace) -> None:
    """Lets one group of ranks on one machine meet in a file. Variables that are set already win.

    Whatever --host says, torch's own rendezvous listens on every interface. The file has no name
    on a disk, so it goes with this process, however that ends.
    """
    is_one_group = parsed.nnodes == parsed.dp_size == 1 and parsed.disaggregation_mode == "null"
    if not is_one_group or parsed.dist_init_addr is not None:
        return
    file = f"/proc/{os.getpid()}/fd/{os.memfd_create('rendezvous')}"
    for name, value in meeting_in(file).items():
        os.environ.setdefault(name, value)


def meeting_in(file: str) -> dict[str, str]:
    """The environment of ranks that meet in this file, and talk over loopback."""
    return {
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{file}",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
