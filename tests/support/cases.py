"""Seeded attention inputs in which everything that should not be read is poisoned."""

import random
from dataclasses import dataclass

import pytest
import torch

from sglang_ddtree import ops
from sglang_ddtree.ops import compiler, device, reference, tuning

FP8 = torch.float8_e4m3fn
SM_SCALE = 0.11
JUNK_SLOT = 2**31 - 7
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}
# Node 1 is the parent of node 3 only, so nodes 0, 2 and 4 do not see it.
FORKED = [-1, 0, 0, 1, 2]


def on_kernel_path(path):
    where = torch.device("cuda", torch.cuda.current_device())
    if path == tuning.WGMMA and device.gpu(where).arch != compiler.WGMMA_ARCH:
        pytest.skip("needs sm_90")
    return device.changed(where, path=path)


def tree_mask(parents):
    mask = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents[1:], 1):
        mask[node] |= mask[parent]
    return mask


def random_parents(nodes, rng):
    return [-1] + [rng.randrange(node) for node in range(1, nodes)]


@dataclass
class Case:
    q: torch.Tensor
    kv_pool: torch.Tensor
    slots: torch.Tensor
    prefix_lens: torch.Tensor
    mask: torch.Tensor | None
    sm_scale: float = SM_SCALE
    kv_scale: float = 1.0

    def run(self, **options):
        return ops.verify_attention(**{**vars(self), **options})

    def expected(self):
        return reference.verify_attention(**{**vars(self), "q": self.q.double()})

    def check(self, out=None):
        """Holds each head of each node to the tolerance, so that one bad row cannot hide."""
        if out is None:
            out = self.run(out=torch.full_like(self.q[..., :512], torch.nan).contiguous())
        expected = self.expected()
        error = (out.double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
        assert out.dtype == self.q.dtype
        assert error.max() < TOLERANCE[self.q.dtype]


def make_case(
    device,
    prefixes,
    nodes=5,
    heads=8,
    *,
    parents=None,
    dtype=torch.bfloat16,
    fp8_scale=None,
    page_size=1,
    width=None,
    pool_rows=None,
    seed=0,
):
    rng = random.Random(seed)
    generator = torch.Generator(device).manual_seed(seed)
    page_counts = [-(-(prefix + nodes) // page_size) for prefix in prefixes]
    pool_rows = pool_rows or (sum(page_counts) + 3) * page_size
    pages = torch.randperm(pool_rows // page_size, generator=generator, device=device)
    pool = torch.full((pool_rows, 576), torch.nan, device=device, dtype=dtype)
    width = width or max(prefixes) + nodes + 3
    slots = torch.full((len(prefixes), width), JUNK_SLOT, dtype=torch.int32, device=device)
    own_pages = pages[: sum(page_counts)].split(page_counts)
    for row, prefix, own in zip(slots, prefixes, own_pages, strict=True):
        live = (own[:, None] * page_size + torch.arange(page_size, device=device)).flatten()
        live = live[: prefix + nodes]
        row[: len(live)] = live
        pool[live] = torch.randn(len(live), 576, generator=generator, device=device, dtype=dtype)

    q = torch.randn(len(prefixes), nodes, heads, 576, generator=generator, device=device)
    masks = [tree_mask(parents or random_parents(nodes, rng)) for _ in prefixes]
    return Case(
        q.to(dtype),
        pool if fp8_scale is None else (pool / fp8_scale).to(FP8),
        slots,
        torch.tensor(prefixes, dtype=torch.int32, device=device),
        torch.stack(masks).to(device),
        kv_scale=fp8_scale or 1.0,
    )
