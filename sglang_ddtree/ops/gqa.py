"""Grouped-query attention of a drafter's few new tokens over a paged prefix. It is not public."""

import math
from dataclasses import dataclass

import torch

from sglang_ddtree.ops import reference

MAX_HEAD_DIM = 256
_NO_WINDOW = 2**30
_MAX_SPLITS = 128
_WAVES = 4  # of blocks over the SMs: enough to even out a batch with one long request


@dataclass(frozen=True)
class GqaLayer:
    """What attention needs to know of one layer."""

    k_pool: torch.Tensor  # [S, KV heads, D], contiguous, in the queries' dtype or fp8 e4m3
    v_pool: torch.Tensor
    sm_scale: float  # times the keys' scale, if they are stored with one
    v_scale: float = 1.0
    window: int | None = None  # how many positions from its own a node sees
    sinks: torch.Tensor | None = None  # [H]: a score for each head that joins the softmax's sum


def attend(
    q: torch.Tensor,
    layer: GqaLayer,
    slots: torch.Tensor,
    prefix_lens: torch.Tensor,
    mask: torch.Tensor,
    nodes_per_depth: int = 1,
) -> torch.Tensor:
    """Attends [B, N, H, D] queries as `verify_attention` does, and returns the same shape.

    Node i stands `i // nodes_per_depth` positions past the prefix, which places its window. The
    mask's rows must be contiguous, and a batch may share one mask through `expand`.
    """
    if not q.is_cuda:
        return attend_in_torch(q, layer, slots, prefix_lens, mask, nodes_per_depth)
    sm_count = torch.cuda.get_device_properties(q.device).multi_processor_count
    return attend_in_triton(q, layer, slots, prefix_lens, mask, nodes_per_depth, sm_count)


def attend_in_torch(
    q: torch.Tensor,
    layer: GqaLayer,
    slots: torch.Tensor,
    prefix_lens: torch.Tensor,
    mask: torch.Tensor,
    nodes_per_depth: int,
) -> torch.Tensor:
    """The CPU path, and the oracle for the kernels. It works in float32, or float64 if q is."""
    precise = torch.promote_types(q.dtype, torch.float32)
    nodes, out = q.shape[1], q.new_empty(*q.shape[:3], layer.v_pool.shape[-1])
    depths = torch.arange(nodes, device=q.device) // nodes_per_depth
    for request, prefix in enumerate(prefix_lens.tolist()):
        live = reference.live_slots(slots, request, prefix, nodes, len(layer.k_pool))
        keys, values = (pool[live].to(precise) for pool in (layer.k_pool, layer.v_pool))
        sees = torch.nn.functional.pad(mask[request], (prefix, 0), value=True)
        if layer.window is not None:
            positions = torch.cat([torch.arange(-prefix, 0, device=q.device), depths])
            sees &= (depths[:, None] - positions).abs() <= layer.window
        groups = q[request].to(precise).unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("nhgd,khd->hgnk", groups, keys) * layer.sm_scale
        scores.masked_fill_(~sees, -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        if layer.sinks is not None:
            lse = lse.logaddexp(layer.sinks.to(precise).view(*lse.shape[:2], 1, 1))
        weights = (scores - lse).exp().masked_fill(lse == -torch.inf, 0)
        out[request] = torch.einsum("hgnk,khd->nhgd", weights, values).flatten(1, 2) * layer.v_scale
    return out


def attend_in_triton(
    q: torch.Tensor,
    layer: GqaLayer,
    slots: torch.Tensor,
    prefix_lens: torch.Tensor,
    mask: torch.Tensor,
    nodes_per_depth: int,
    sm_count: int,
) -> torch.Tensor:
    """Splits the keys over the GPU. The grid depends on no length, so a graph serves them all."""
    from sglang_ddtree.ops.gqa_kernels import ddtree_gqa_attend, ddtree_gqa_combine

    batch, nodes, heads, dim = q.shape
    kv_heads = layer.k_pool.shape[1]
    window = _NO_WINDOW if layer.window is None else layer.window
    tiles = tile_sizes(nodes * heads // kv_heads, dim)
    row_tiles = math.ceil(nodes * heads / kv_heads / tiles["TILE_ROWS"])
    splits = min(
        math.ceil(_WAVES * sm_count / (batch * kv_heads * row_tiles)),
        math.ceil(min(window + nodes, slots.shape[1]) / tiles["TILE_KEYS"]),
        _MAX_SPLITS,
    )
    by_token = q.flatten(2).flatten(0, 1)
    partial_out = q.new_empty(batch * nodes * heads, splits, dim, dtype=torch.float32)
    partial_lse = partial_out.new_empty(partial_out.shape[:2])
    out = q.new_empty(q.shape)
    ddtree_gqa_attend[batch * kv_heads, row_tiles, splits](
        by_token,
        layer.k_pool,
        layer.v_pool,
        slots,
        prefix_lens.contiguous(),
        mask.view(torch.uint8),
        partial_out,
        partial_lse,
        q_token_stride=by_token.stride(0),
        slots_stride=slots.stride(0),
        mask_stride=mask.stride(0),
        nodes=nodes,
        nodes_per_depth=nodes_per_depth,
        window=window,
        sm_scale=layer.sm_scale,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        **tiles,
    )
    ddtree_gqa_combine[(len(partial_out),)](
        partial_out,
        partial_lse,
        layer.sinks,
        out,
        splits,
        layer.v_scale,
        HEADS=heads,
        DIM=dim,
        TILE_DIM=tiles["TILE_DIM"],
        TILE_SPLITS=32,
    )
    return out


def tile_sizes(rows: int, dim: int) -> dict[str, int]:
    """Sizes the attention kernel's tiles to fit sm_120's shared memory."""
    tile_dim = max(1 << (dim - 1).bit_length(), 16)
    longest = 64 if tile_dim <= 128 else 32
    tile_rows = 16 if rows <= 16 else longest
    return {"DIM": dim, "TILE_DIM": tile_dim, "TILE_ROWS": tile_rows, "TILE_KEYS": longest}
