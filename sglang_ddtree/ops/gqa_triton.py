"""Split-KV attention with grouped queries in Triton, for head sizes that `verify_gqa` lacks."""

import math

import torch

from sglang_ddtree.ops.gqa_reference import GqaLayer

MAX_HEAD_DIM = 256
_NO_WINDOW = 2**30
_MAX_SPLITS = 128
_WAVES = 4  # of blocks over the SMs: enough to even out a batch with one long request


def attend(
    q: torch.Tensor,
    layer: GqaLayer,
    slots: torch.Tensor,
    prefix_lens: torch.Tensor,
    mask: torch.Tensor,
    nodes_per_depth: int,
    sm_count: int,
) -> torch.Tensor:
    """Attends [B, N, H, D] queries over contiguous pools, and returns the same shape.

    Node i stands `i // nodes_per_depth` positions past the prefix, which places its window. The
    grid depends on no length, so a graph serves them all.
    """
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
