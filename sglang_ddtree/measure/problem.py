"""One row of the kernel benchmark: its inputs, and what the right output is."""

import time
from dataclasses import dataclass
from functools import cached_property

import torch

from sglang_ddtree.measure.trees import random_masks
from sglang_ddtree.ops import reference

SM_SCALE = 192**-0.5
PAGE = 64  # FlashMLA's only page size; the others are given token slots
_POOL_BYTES = 300 << 20
_SETTLE_SECONDS = 0.06
_SHORT_PREFIX = 1000

PLAIN = ""
FP8 = "fp8"  # the pool
RAGGED = "ragged"  # only the first request has the whole prefix
SCATTERED = "scattered"  # each prefix's slots are in random order
KINDS = (FP8, RAGGED, SCATTERED)


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    nodes: int
    prefix: int
    kind: str = PLAIN

    @property
    def keys(self) -> int:
        return self.prefix + self.nodes

    @property
    def label(self) -> str:
        return f"{self.batch},{self.heads},{self.nodes},{self.prefix},{self.kind}".rstrip(",")

    @property
    def prefixes(self) -> list[int]:
        others = min(self.prefix, _SHORT_PREFIX) if self.kind == RAGGED else self.prefix
        return [self.prefix] + [others] * (self.batch - 1)

    @property
    def key_bytes(self) -> int:
        return 576 * (1 if self.kind == FP8 else 2)


GRID = [
    Shape(batch, heads, nodes, prefix)
    for batch, prefix in ((1, 256), (1, 4096), (1, 32_768), (1, 200_000), (16, 8192))
    for heads in (8, 64)
    for nodes in (1, 9, 33, 65)
]
FP8_ROWS = [Shape(1, 8, nodes, 200_000, FP8) for nodes in (1, 9, 33)]
OFF_GRID = [
    *(Shape(1, heads, nodes, 32_768) for heads in (16, 32, 128) for nodes in (1, 9)),
    *(Shape(1, 8, nodes, 32_768) for nodes in (3, 5, 7, 13, 17, 23, 47)),
    *(Shape(64, heads, nodes, 2048) for heads, nodes in ((8, 1), (8, 5), (8, 9), (128, 1))),
    *(Shape(16, 8, nodes, 200_000, RAGGED) for nodes in (1, 9, 33)),
    *(Shape(1, 8, nodes, 200_000, SCATTERED) for nodes in (1, 9, 33)),
]


class Problem:
    """Each pool stands for one layer, so a pass over them reads every latent once."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        torch.manual_seed(0)
        pages = [-(-(prefix + shape.nodes) // PAGE) for prefix in shape.prefixes]
        rows = sum(pages) * PAGE
        layers = min(max(_POOL_BYTES // (rows * shape.key_bytes), 4), 61)
        stored = torch.float8_e4m3fn if shape.kind == FP8 else torch.bfloat16
        with torch.device("cuda"):
            self.pools = [
                torch.randn(rows, 1, 576, dtype=torch.bfloat16).to(stored) for _ in range(layers)
            ]
            self.q = torch.randn(shape.batch, shape.nodes, shape.heads, 576, dtype=torch.bfloat16)
            own_pages = list(torch.arange(sum(pages), dtype=torch.int32).split(pages))
            self.pages = torch.nn.utils.rnn.pad_sequence(own_pages, batch_first=True)
            self.slots = (self.pages[..., None] * PAGE + torch.arange(PAGE)).flatten(1).int()
            self.prefix_lens = torch.tensor(shape.prefixes, dtype=torch.int32)
            if shape.kind == SCATTERED:  # the order of a prefix's keys changes no output
                self.slots[:, : shape.prefix] = self.slots[:, torch.randperm(shape.prefix)]
        self.mask = random_masks(shape.batch, shape.nodes).cuda()

    def offsets(self, stride: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.arange(self.shape.batch + 1, dtype=dtype, device="cuda") * stride

    def _exact(self, mask: torch.Tensor | None) -> torch.Tensor:
        inputs = (self.pools[0], self.slots, self.prefix_lens, mask, SM_SCALE)
        heads = self.q.double().split(8, dim=2)  # all at once, the scores would take gigabytes
        exact = torch.cat([reference.verify_attention(q, *inputs) for q in heads], dim=2)
        # Right after this much work and freed memory, whichever kernel is timed reads slower.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        time.sleep(_SETTLE_SECONDS)
        return exact

    @cached_property
    def exact_tree(self) -> torch.Tensor:
        return self._exact(self.mask)

    @cached_property
    def exact_chain(self) -> torch.Tensor:
        return self._exact(None)
