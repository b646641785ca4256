"""Device time of CUDA-graph replays from a cold L2, and this GPU's two ceilings."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from sglang_ddtree.measure.problem import Shape

_REPLAYS = 7


class Replay:
    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        calls[0]()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = calls  # which keep alive the tensors that the graph reads
        with torch.cuda.graph(self._graph):
            for call in calls:
                call()

    def microseconds_each(self) -> float:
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
        return statistics.median(times)


def microseconds_each(calls: Sequence[Callable[[], object]]) -> float:
    return Replay(calls).microseconds_each()


@dataclass(frozen=True)
class Roofline:
    copy_gb_per_s: float  # read plus written
    matmul_tflops: float

    @classmethod
    def measure(cls) -> "Roofline":
        source = torch.randn(8192 * 4, 8192, dtype=torch.bfloat16, device="cuda")
        target = torch.empty_like(source)
        copy = microseconds_each([lambda: torch.neg(source, out=target)] * 4)
        a, b, *_ = source.split(8192)
        matmul = microseconds_each([lambda: torch.mm(a, b.T, out=target[:8192])] * 2)
        return cls(2 * source.nbytes / copy / 1e3, 2 * 8192**3 / matmul / 1e6)

    def floor_us(self, shape: Shape) -> float:
        keys = sum(shape.prefixes) + shape.batch * shape.nodes
        flops = keys * shape.nodes * shape.heads * 2 * (576 + 512)
        read = keys * shape.key_bytes
        return max(read / self.copy_gb_per_s / 1e3, flops / self.matmul_tflops / 1e6)
