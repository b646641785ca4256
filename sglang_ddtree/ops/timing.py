"""Device time of CUDA-graph replays from a cold L2, and of eager calls."""

from collections.abc import Callable, Sequence
from statistics import median

import torch

_REPLAYS = 7


class Replay:
    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        calls[0]()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = calls  # which keep alive the tensors that the graph reads
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):  # NCCL has threads
            for call in calls:
                call()

    def microseconds_each(self, typical: Callable[[list[float]], float] = median) -> float:
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        filler = torch.ones(2 * l2_bytes, device="cuda")
        times = []
        for _ in range(_REPLAYS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            filler.sum()  # evicts by reading, which leaves no dirty lines to write back
            start.record()
            self._graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / len(self._calls))
        return typical(times)


def eager_microseconds(call: Callable[[], object], calls: int = 5, rounds: int = 3) -> float:
    """Device time of a call with no graph. A delay in front lets the host get ahead."""
    call()
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(calls * 10**6)
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return median(times)
