"""Device time of CUDA-graph replays from a cold L2, and this GPU's two ceilings."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from sglang_ddtree.measure.problem import Shape

_REPLAYS = 7


def microseconds_each(calls: Sequence[Callable[[], object]]) -> float:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    filler = torch.ones(2 * l2_bytes, device="cuda")
    times = []
    for _ in range(_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        filler.sum()  # evicts by reading, which leaves no dirty lines to write back
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times)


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
        keys = shape.batch * shape.keys
        flops = keys * shape.nodes * shape.heads * 2 * (576 + 512)
        return max(keys * 576 * 2 / self.copy_gb_per_s / 1e3, flops / self.matmul_tflops / 1e6)
