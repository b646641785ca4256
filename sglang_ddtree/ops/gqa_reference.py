"""Tree attention with grouped queries in plain torch: the CPU path, and the kernels' oracle."""

from dataclasses import dataclass

import torch

from sglang_ddtree.ops import reference


@dataclass(frozen=True)
class GqaLayer:
    """What attention needs to know of one layer."""

    k_pool: torch.Tensor  # [S, KV heads, D], contiguous, in the queries' dtype or fp8 e4m3
    v_pool: torch.Tensor
    sm_scale: float  # times the keys' scale, if they are stored with one
    v_scale: float = 1.0
    window: int | None = None  # how many positions from its own a node sees
    sinks: torch.Tensor | None = None  # [H]: a score for each head that joins the softmax's sum


def depths_of(mask: torch.Tensor) -> torch.Tensor:
    """The earlier nodes that each sees: its depth in a tree, or its place in a non-causal block."""
    return mask.tril(-1).sum(-1)


def attend(
    q: torch.Tensor,
    layer: GqaLayer,
    slots: torch.Tensor,
    prefix_lens: torch.Tensor,
    mask: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs and their log-sum-exps. It works in float32, or in float64 if q is."""
    precise = torch.promote_types(q.dtype, torch.float32)
    nodes, out = q.shape[1], q.new_empty(*q.shape[:3], layer.v_pool.shape[-1])
    sums = q.new_empty(q.shape[:3], dtype=precise)
    for request, prefix in enumerate(prefix_lens.tolist()):
        live = reference.live_slots(slots, request, prefix, nodes, len(layer.k_pool))
        keys, values = (pool[live].to(precise) for pool in (layer.k_pool, layer.v_pool))
        own = reference.chain_mask(nodes, q.device) if mask is None else mask[request]
        sees = torch.nn.functional.pad(own, (prefix, 0), value=True)
        if layer.window is not None:
            depths = depths_of(own)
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
        sums[request] = lse.flatten(0, 1)[..., 0].T
    return out, sums
