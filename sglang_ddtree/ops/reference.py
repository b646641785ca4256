"""Tree attention in plain torch: the CPU path, and the oracle for the kernel."""

from typing import Any

import torch

from sglang_ddtree.ops.checks import LATENT_DIM


def chain_mask(nodes: int, device: torch.device | str) -> torch.Tensor:
    return torch.ones(nodes, nodes, dtype=torch.bool, device=device).tril()


def tree_attention(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, sm_scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """One request and one KV head: q [N, H, D] over keys [L + N, D], the nodes last.

    Returns the outputs and the [N, H] log-sum-exps.
    """
    scores = torch.einsum("nhd,kd->hnk", q, keys) * sm_scale
    scores[..., -len(mask) :].masked_fill_(~mask, -torch.inf)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill(lse[..., None] == -torch.inf, 0)
    return torch.einsum("hnk,kd->nhd", weights, values), lse.T


def live_slots(
    slots: torch.Tensor, request: int, prefix_len: int, nodes: int, pool_rows: int
) -> torch.Tensor:
    longest = slots.shape[1] - nodes
    if not 0 <= prefix_len <= longest:
        raise ValueError(
            f"prefix_lens[{request}] is {prefix_len}, but slots has room for 0 to {longest}"
        )
    live = slots[request, : prefix_len + nodes].long()
    outside = live[(live < 0) | (live >= pool_rows)]
    if len(outside):
        raise ValueError(
            f"slots[{request}] holds {int(outside[0])}, outside kv_pool's {pool_rows} rows"
        )
    return live


def attend(
    q: torch.Tensor,
    kv_pool: torch.Tensor,
    slots: torch.Tensor,
    prefix_lens: torch.Tensor,
    mask: torch.Tensor | None,
    sm_scale: float,
    kv_scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs and their log-sum-exps. Works on any device, in float32; in float64 if q is."""
    precise = torch.promote_types(q.dtype, torch.float32)
    nodes = q.shape[1]
    out = q.new_empty(*q.shape[:3], LATENT_DIM)
    lse = q.new_empty(q.shape[:3], dtype=precise)
    for request, prefix_len in enumerate(prefix_lens.tolist()):
        live = live_slots(slots, request, prefix_len, nodes, len(kv_pool))
        latents = kv_pool[live].flatten(1).to(precise) * kv_scale
        sees = chain_mask(nodes, q.device) if mask is None else mask[request]
        out[request], lse[request] = tree_attention(
            q[request].to(precise), latents, latents[:, :LATENT_DIM], sees, sm_scale
        )
    return out, lse


def verify_attention(*inputs: Any, **named: Any) -> torch.Tensor:
    """The outputs of `attend`."""
    return attend(*inputs, **named)[0]
