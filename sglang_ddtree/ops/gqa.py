"""Attention of a draft tree over a paged prefix, with grouped queries."""

import math
from numbers import Integral
from typing import Any

import torch

from sglang_ddtree.ops import checks, device, gqa_reference
from sglang_ddtree.ops import plan as planning
from sglang_ddtree.ops.gqa_reference import GqaLayer
from sglang_ddtree.ops.plan import VerifyPlan

HEAD_DIMS = 64, 128, 256
_NO_WINDOW = 2**30


def plan_gqa(
    slots: torch.Tensor,
    prefix_lens: torch.Tensor,
    nodes: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None = None,
) -> VerifyPlan | None:
    """Plans `verify_gqa` for these lengths, on the device. CPU tensors need no plan."""
    checks.check_layout(slots, prefix_lens, nodes, heads)
    _check_heads(heads, kv_heads)
    (batch, width), where, reach = slots.shape, slots.device, _reach(window)
    if not device.has_kernels(slots) or batch == 0:
        return None
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"on a GPU a head's size must be one of {HEAD_DIMS}, not {head_dim}")

    card, kernels = device.gpu(where), device.require(where, device.GQA)
    blocks = kv_heads * math.ceil(nodes * heads / kv_heads / kernels.block_rows())
    partitions = planning.count_partitions(blocks, card.sm_count)
    shape = batch, nodes, heads, width, kv_heads, head_dim, reach
    plan = planning.allocate_plan(shape, partitions, where, False, head_dim)
    tensors = prefix_lens.contiguous(), plan.pieces, plan.pieces.new_empty(batch + 1)
    least = planning.least_keys(card, partitions * blocks)
    device.launch(where, device.GQA, "plan", *tensors, int(nodes), int(width - nodes), least, reach)
    return plan


def verify_gqa(
    q: torch.Tensor,
    k_pool: torch.Tensor,
    v_pool: torch.Tensor,
    slots: torch.Tensor,
    prefix_lens: torch.Tensor,
    mask: torch.Tensor | None = None,
    sm_scale: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    *,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    plan: VerifyPlan | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """As `verify_attention`, for H query heads that share G heads of keys and values.

    Args:
        q: [B, N, H, D]; bf16 or fp16, or fp32 on a CPU. On a GPU, D is 64, 128 or 256.
        k_pool: [S, G, D], in q's dtype or fp8 e4m3. Query head h reads head h // (H / G).
        v_pool: Of the same shape and dtype.
        slots: [B, W]; row b lists its prefix's slots and then its nodes'.
        prefix_lens: [B]; may hold 0.
        mask: [B, N, N] bool, true where node i sees node j. None is a chain.
        sm_scale: The softmax scale, by default D ** -0.5.
        k_scale: A key's true value is its stored value times this.
        v_scale: The same for a value.
        window: A node sees only keys within this many positions of its own. It stands as far past
            the prefix as it sees earlier nodes, which in a tree is its depth.
        sinks: [H]; a score for each head that joins the softmax's sum, and has no value.
        plan: From `plan_gqa` on the same lengths and window, to plan once for all layers.
        out: A contiguous tensor of q's shape to write to.
        return_lse: Also return the [B, N, H] float32 log-sum-exps.
    """
    checks.expect_shape("q", q, "B", "N", "H", "D")
    checks.expect_activations("q", q)
    batch, nodes, heads, dim = q.shape
    checks.check_layout(slots, prefix_lens, nodes, heads)
    checks.expect_shape("slots", slots, batch, "W")
    checks.expect_shape("k_pool", k_pool, "S", "G", dim)
    checks.expect_dtype("k_pool", k_pool, q.dtype, torch.float8_e4m3fn)
    checks.expect_shape("v_pool", v_pool, *k_pool.shape)
    checks.expect_dtype("v_pool", v_pool, k_pool.dtype)
    _check_heads(heads, kv_heads := k_pool.shape[1])
    sm_scale, reach = dim**-0.5 if sm_scale is None else sm_scale, _reach(window)
    checks.check_scales(sm_scale, k_scale=k_scale, v_scale=v_scale)
    checks.check_mask(mask, batch, nodes)
    if sinks is not None:
        checks.expect_shape("sinks", sinks, heads)
    out = checks.checked_out(out, q, dim)
    others = {"slots": slots, "mask": mask, "sinks": sinks, "out": out}
    checks.expect_one_device(q=q, k_pool=k_pool, v_pool=v_pool, **others)

    if not device.has_kernels(q) or batch == 0:
        layer = GqaLayer(k_pool, v_pool, sm_scale * k_scale, v_scale, window, sinks)
        found, sums = gqa_reference.attend(q, layer, slots, prefix_lens, mask)
        return (out.copy_(found), sums.float()) if return_lse else out.copy_(found)

    checks.expect_aligned_rows("k_pool", k_pool)
    checks.expect_aligned_rows("v_pool", v_pool)
    plan = plan or plan_gqa(slots, prefix_lens, nodes, heads, kv_heads, dim, window)
    assert plan is not None
    checks.expect_one_device(q=q, plan=plan.pieces)
    if plan.shape != (shape := (batch, nodes, heads, slots.shape[1], kv_heads, dim, reach)):
        raise ValueError(
            f"plan was made for (B, N, H, W, G, D, window) = {plan.shape}, not {shape}"
        )

    lse = q.new_empty(batch, nodes, heads, dtype=torch.float32) if return_lse else None
    inputs = (
        *(checks.with_aligned_rows(q.detach().flatten(0, 1)), k_pool, v_pool),
        slots if slots.stride(1) == 1 else slots.contiguous(),
        None if mask is None else mask.contiguous(),
        None if sinks is None else sinks.detach().float().contiguous(),
    )
    written = plan.partial_out, plan.partial_lse, out, lse
    scales = float(sm_scale * k_scale), float(v_scale)
    device.launch(q.device, device.GQA, "attend", *inputs, plan.pieces, *written, *scales, reach)
    return (out, lse) if return_lse else out


def _check_heads(heads: int, kv_heads: int) -> None:
    if not isinstance(kv_heads, Integral) or kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot share {kv_heads!r} KV heads evenly")


def _reach(window: int | None) -> int:
    if window is None:
        return _NO_WINDOW
    if not isinstance(window, Integral) or window < 0:
        raise ValueError(f"window must be None or a whole number from 0 on, not {window!r}")
    return min(int(window), _NO_WINDOW)
