"""Runs a module of the tests as two real ranks, on loopback."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support import warm


def run_two(module, folder, *arguments, **env):
    def run(rank):
        command = [sys.executable, "-m", module, folder / "rendezvous", str(rank), *arguments]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **env}
        return warm.run(command, environment)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, (0, 1)))
