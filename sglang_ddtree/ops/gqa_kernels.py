"""Triton kernels for split-KV grouped-query attention. `gqa.py` launches them."""

import triton
import triton.language as tl

# Finite, so that differences of maxima never give NaN when a row has seen no key yet.
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["slots_stride", "mask_stride", "nodes", "nodes_per_depth", "window"])
def ddtree_gqa_attend(  # type: ignore[no-untyped-def]
    q,
    k_pool,
    v_pool,
    slots,
    prefix_lens,
    mask,
    partial_out,
    partial_lse,
    q_token_stride,
    slots_stride,
    mask_stride,
    nodes,
    nodes_per_depth,
    window,
    sm_scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """Takes a tile of one KV head's rows through one split of the keys that they may see.

    A row is one query head of one node. Each split's output is normalised by its own sum, and its
    log-sum-exp is in base 2.
    """
    request = tl.program_id(0).to(tl.int64) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    split, splits = tl.program_id(2), tl.num_programs(2)
    is_row, node, head = row < nodes * GROUP, row // GROUP, kv_head * GROUP + row % GROUP
    dim = tl.arange(0, TILE_DIM)
    is_value = is_row[:, None] & (dim < DIM)[None, :]

    prefix = tl.load(prefix_lens + request).to(tl.int32)
    first, last = tl.maximum(prefix - window, 0), prefix + nodes
    length = tl.cdiv(tl.cdiv(last - first, splits), TILE_KEYS) * TILE_KEYS
    begin = first + split * length
    end = tl.minimum(begin + length, last)

    token = request * nodes + node
    at = (token * q_token_stride + head * DIM)[:, None] + dim[None, :]
    queries = tl.load(q + at, mask=is_value, other=0.0)
    position = prefix + node // nodes_per_depth
    peak = tl.full([TILE_ROWS], _NO_SCORE, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    out = tl.zeros([TILE_ROWS, TILE_DIM], tl.float32)
    for start in range(begin, end, TILE_KEYS):
        key = start + tl.arange(0, TILE_KEYS)
        is_key = key < end
        slot = tl.load(slots + request * slots_stride + key, mask=is_key, other=0).to(tl.int64)
        cell = ((slot * KV_HEADS + kv_head) * DIM)[:, None] + dim[None, :]
        is_cell = is_key[:, None] & (dim < DIM)[None, :]
        # An fp8 pool is widened. Narrowing the queries to it would leave them 3 bits.
        keys = tl.load(k_pool + cell, mask=is_cell, other=0.0).to(queries.dtype)
        values = tl.load(v_pool + cell, mask=is_cell, other=0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys)) * (sm_scale * _LOG2_E)

        key_node = key - prefix
        key_position = tl.where(key_node < 0, key, prefix + key_node // nodes_per_depth)
        sees = is_key[None, :] & (tl.abs(position[:, None] - key_position[None, :]) <= window)
        if start + TILE_KEYS > prefix:
            is_pair = is_row[:, None] & (is_key & (key_node >= 0))[None, :]
            pair = request * mask_stride + (node * nodes)[:, None] + key_node[None, :]
            sees = sees & (tl.load(mask + pair, mask=is_pair, other=1) != 0)
        scores = tl.where(sees, scores, float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = total * rescale + tl.sum(weights, 1)
        out = tl.dot(weights.to(values.dtype), values, out * rescale[:, None])
        peak = higher

    has_keys = total > 0
    total = tl.where(has_keys, total, 1.0)
    partial = (token * (KV_HEADS * GROUP) + head) * splits + split
    lse = tl.where(has_keys, peak + tl.log2(total), float("-inf"))
    tl.store(partial_lse + partial, lse, mask=is_row)
    at = (partial * DIM)[:, None] + dim[None, :]
    tl.store(partial_out + at, out / total[:, None], mask=is_value & has_keys[:, None])


@triton.jit(do_not_specialize=["splits"])
def ddtree_gqa_combine(  # type: ignore[no-untyped-def]
    partial_out,
    partial_lse,
    sinks,
    out,
    splits,
    v_scale,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
):
    """Merges the splits of one head of one token."""
    row = tl.program_id(0).to(tl.int64)
    dim = tl.arange(0, TILE_DIM)
    peak = tl.full([], _NO_SCORE, tl.float32)
    total = tl.zeros([], tl.float32)
    if sinks is not None:  # a key with this score and no value
        peak = tl.maximum(peak, tl.load(sinks + row % HEADS).to(tl.float32) * _LOG2_E)
        total += 1.0
    merged = tl.zeros([TILE_DIM], tl.float32)
    for start in range(0, splits, TILE_SPLITS):
        split = start + tl.arange(0, TILE_SPLITS)
        partial = row * splits + split
        lse = tl.load(partial_lse + partial, mask=split < splits, other=float("-inf"))
        is_written = (lse != float("-inf"))[:, None] & (dim < DIM)[None, :]
        at = (partial * DIM)[:, None] + dim[None, :]
        parts = tl.load(partial_out + at, mask=is_written, other=0.0)
        higher = tl.maximum(peak, tl.max(lse, 0))
        weights, rescale = tl.exp2(lse - higher), tl.exp2(peak - higher)
        total = total * rescale + tl.sum(weights, 0)
        merged = merged * rescale + tl.sum(weights[:, None] * parts, 0)
        peak = higher
    merged *= v_scale / tl.where(total > 0, total, 1.0)
    tl.store(out + row * DIM + dim, merged.to(out.dtype.element_ty), mask=dim < DIM)
