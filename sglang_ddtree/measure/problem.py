"""One row of the kernel benchmark: its inputs, and what the right output is."""

import random
from dataclasses import dataclass
from functools import cached_property

import torch

from sglang_ddtree.ops import reference

SM_SCALE = 192**-0.5
PAGE = 64  # FlashMLA's only page size; the others are given token slots
_POOL_BYTES = 300 << 20


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    nodes: int
    prefix: int

    @property
    def keys(self) -> int:
        return self.prefix + self.nodes


GRID = [
    Shape(batch, heads, nodes, prefix)
    for batch, prefix in ((1, 256), (1, 4096), (1, 32_768), (1, 200_000), (16, 8192))
    for heads in (8, 64)
    for nodes in (1, 9, 33, 65)
]


def _random_tree(nodes: int, rng: random.Random) -> torch.Tensor:
    mask = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        mask[node] |= mask[rng.randrange(node)]
    return mask


class Problem:
    """Each pool stands for one layer, so a pass over them reads every latent once."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        torch.manual_seed(0)
        rng = random.Random(0)
        width = -(-shape.keys // PAGE) * PAGE
        rows = shape.batch * width
        layers = min(max(_POOL_BYTES // (rows * 1152), 4), 61)
        with torch.device("cuda"):
            self.pools = [torch.randn(rows, 1, 576, dtype=torch.bfloat16) for _ in range(layers)]
            self.q = torch.randn(shape.batch, shape.nodes, shape.heads, 576, dtype=torch.bfloat16)
            self.slots = torch.arange(rows, dtype=torch.int32).view(shape.batch, width)
            self.prefix_lens = torch.full((shape.batch,), shape.prefix, dtype=torch.int32)
        self.mask = torch.stack([_random_tree(shape.nodes, rng) for _ in self.slots]).cuda()

    def offsets(self, stride: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.arange(self.shape.batch + 1, dtype=dtype, device="cuda") * stride

    def _exact(self, mask: torch.Tensor | None) -> torch.Tensor:
        inputs = (self.pools[0], self.slots, self.prefix_lens, mask, SM_SCALE)
        heads = self.q.double().split(8, dim=2)  # all at once, the scores would take gigabytes
        return torch.cat([reference.verify_attention(q, *inputs) for q in heads], dim=2)

    @cached_property
    def exact_tree(self) -> torch.Tensor:
        return self._exact(self.mask)

    @cached_property
    def exact_chain(self) -> torch.Tensor:
        return self._exact(None)
