"""One rank of a contest over gloo, with faulty paths. It prints its results as JSON.

Each path says what it costs to a clock of our own, so nothing here depends on real time.
"""

import json
import sys
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist

from sglang_ddtree.allreduce import contest
from sglang_ddtree.allreduce.contest import Contest, Path

WIDTH, SIZES = 7168, (1, 16, 17, 300)
clock = SimpleNamespace(now=0.0)


def use_our_clock():
    contest.time = SimpleNamespace(perf_counter=lambda: clock.now)
    contest._REPLAYS = contest._TIMINGS = 1  # it has no noise, and gloo is slow


def path(name, microseconds, spoil=lambda total: total, **fields):
    def run(part, residual):
        dist.all_reduce(part)
        clock.now += microseconds(len(part)) / 1e6
        return [spoil(part)]

    return Path(name, f"--no-{name}", run, **fields)


def fail(total):
    raise RuntimeError("no kernel for this size")


def scenarios(rank):
    seen = {}

    def stale(total):
        return seen.setdefault(len(total), total.clone())

    def one_bad_row(total):
        total[-1] = float("nan") if rank == 1 else total[-1]
        return total

    def free(tokens):
        return 1

    def overflow(total):
        total[20:] = 0
        return total

    return {
        "faults": [
            path("empty-kernel", free, lambda total: total * (len(total) > 16)),
            path("stale", free, stale),
            path("nan-on-one-rank", free, one_bad_row),
            path("raises-late", free, lambda total: fail(total) if len(total) > 16 else total),
            *[path("on-one-rank", free)] * rank,
        ],
        "speeds": [
            path("small", lambda tokens: 2 * tokens),
            path("large", lambda tokens: 50 + tokens / 10),
            path("slow-on-one-rank", lambda tokens: 1000 if rank == 1 else 1),
        ],
        "buffers": [
            path("declines", free, accepts=lambda part: len(part) <= 18, capacity=18),
            path("vast", lambda tokens: 1000, capacity=10**6),
            path("overflows", lambda tokens: 2, overflow, capacity=20),
        ],
        "hang": [path("stuck", free, lambda total: threading.Event().wait() if rank else total)],
        "bad-baseline": [],
    }


def main(rendezvous, rank, names):
    dist.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
    use_our_clock()
    held, results = Contest(dist.new_group(), torch.device("cpu"), WIDTH, torch.bfloat16, SIZES), {}
    for name in names:
        spoil = torch.neg if name == "bad-baseline" else torch.clone
        baseline = path("nccl", lambda tokens: 40 + tokens, spoil)
        routes = held.hold(baseline, scenarios(rank)[name], lambda total, residual: [total])
        results[name] = routes.rows()
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
