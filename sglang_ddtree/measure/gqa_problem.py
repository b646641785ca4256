"""A random tree over a random prefix with grouped queries, and our kernel beside its peers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sglang_ddtree import ops
from sglang_ddtree.measure.trees import random_masks
from sglang_ddtree.ops import gqa_reference, gqa_triton
from sglang_ddtree.ops.gqa_reference import GqaLayer
from sglang_ddtree.ops.timing import Replay

MOST_ERROR = 1e-2
Kernel = Callable[[torch.Tensor], torch.Tensor]  # from a layer's two pools to its output


@dataclass(frozen=True)
class GqaShape:
    heads: int
    kv_heads: int
    dim: int
    nodes: int
    prefix: int

    @property
    def label(self) -> str:
        return f"{self.heads}/{self.kv_heads} x {self.dim}, {self.nodes} at {self.prefix}"

    @property
    def read_bytes(self) -> int:
        return 4 * (self.prefix + self.nodes) * self.kv_heads * self.dim

    @property
    def flops(self) -> int:
        return 4 * (self.prefix + self.nodes) * self.nodes * self.heads * self.dim


QWEN3_6, QWEN3_8B, KIMIS_DRAFTER = (16, 2, 256), (32, 8, 128), (8, 1, 128)
GQA_GRID = [
    GqaShape(*heads, nodes, prefix)
    for heads in (QWEN3_6, QWEN3_8B, KIMIS_DRAFTER)
    for prefix in (4096, 32_768, 131_072)
    for nodes in (1, 8, 33)
]


class GqaProblem:
    """Each of its layers has pools of its own, so that none is in L2 when its turn comes."""

    def __init__(
        self,
        shape: GqaShape,
        where: torch.device | str = "cuda",
        dtypes: tuple[torch.dtype, torch.dtype] = (torch.bfloat16, torch.bfloat16),  # q's, KV's
        layers: int = 8,
    ) -> None:
        self.shape, keys = shape, shape.prefix + shape.nodes
        draw = functools.partial(
            torch.randn, generator=torch.Generator(where).manual_seed(0), device=where
        )
        self.q = draw(1, shape.nodes, shape.heads, shape.dim).to(dtypes[0])
        self.pools = [draw(2, keys, shape.kv_heads, shape.dim).to(dtypes[1]) for _ in range(layers)]
        self.slots = torch.arange(keys, dtype=torch.int32, device=where)[None]
        self.lens = self.slots.new_tensor([shape.prefix])
        self.mask = random_masks(1, shape.nodes).to(where)

    def _layer(self, pools: torch.Tensor) -> GqaLayer:
        return GqaLayer(pools[0], pools[1], self.shape.dim**-0.5)

    @functools.cached_property
    def _exact(self) -> torch.Tensor:
        layout = self.slots, self.lens, self.mask
        return gqa_reference.attend(self.q.double(), self._layer(self.pools[0]), *layout)[0]

    def error_of(self, kernel: Kernel) -> float:
        """That of the worst head of the worst node, against float64."""
        gaps = kernel(self.pools[0]).view_as(self._exact) - self._exact
        return float((gaps.norm(dim=-1) / self._exact.norm(dim=-1)).max())

    def replay(self, kernel: Kernel) -> Replay:
        return Replay([functools.partial(kernel, pools) for pools in self.pools])

    def ours(self) -> Kernel:
        s, layout = self.shape, (self.slots, self.lens)
        plan = ops.plan_gqa(*layout, s.nodes, s.heads, s.kv_heads, s.dim)
        return lambda pools: ops.verify_gqa(
            self.q, pools[0], pools[1], *layout, self.mask, plan=plan
        )

    def split_triton(self) -> Kernel:
        sm_count = torch.cuda.get_device_properties(self.q.device).multi_processor_count
        layout = self.slots, self.lens, self.mask, 1, sm_count
        return lambda pools: gqa_triton.attend(self.q, self._layer(pools), *layout)

    def fa2(self) -> Kernel:
        import flashinfer

        s, ints = self.shape, self.slots.new_tensor
        scratch = self.slots.new_empty(512 << 20, dtype=torch.uint8)
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch, backend="fa2")
        sees = torch.nn.functional.pad(self.mask[0], (s.prefix, 0), value=True).flatten()
        pages = ints([0, s.nodes]), ints([0, s.prefix + s.nodes]), self.slots[0], ints([1])
        sizes = s.heads, s.kv_heads, s.dim, 1
        wrapper.plan(*pages, *sizes, custom_mask=sees, q_data_type=self.q.dtype)
        return lambda pools: wrapper.run(self.q[0], tuple(pools[:, :, None]))

    def measure(self, kernel: Kernel) -> dict[str, float]:
        return {"error": self.error_of(kernel), "us": self.replay(kernel).microseconds_each()}
