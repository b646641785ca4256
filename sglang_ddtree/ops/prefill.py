"""One MLA layer's attention for a ragged batch of new tokens over their cached prefixes.

The new tokens attend each other expanded, so they never meet an fp8 pool's rounding. Each prefix is
then added by its log-sum-exp, absorbed or expanded as the plan has it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sglang_ddtree.ops import expanded
from sglang_ddtree.ops.attention import verify_attention
from sglang_ddtree.ops.checks import LATENT_DIM, ROPE_DIM
from sglang_ddtree.ops.expanded import Result
from sglang_ddtree.ops.prefill_plan import Chunk, Group, PrefillPlan
from sglang_ddtree.ops.shards import Peers

_ALIGNMENT = 16  # bytes


class Layer(NamedTuple):
    """On shards, the absorbed weights are those of all ranks' heads."""

    pool: torch.Tensor  # [S, 576]
    expand: Callable[[torch.Tensor], torch.Tensor]  # [keys, 512] to [keys, heads x (nope + value)]
    w_kc: torch.Tensor  # [heads, nope, 512]
    w_vc: torch.Tensor  # [heads, 512, value]
    sm_scale: float


def attend(
    plan: PrefillPlan,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer: Layer,
    peers: Peers | None = None,
) -> torch.Tensor:
    """q, k and v are the new tokens', [tokens, heads, dim]. Tokens past the plan's get zeros."""
    result = Result.empty(q, *v.shape)
    if len(q) > plan.tokens:
        result.out[plan.tokens :] = 0
    k_nope, k_rope = k[..., :-ROPE_DIM], k[..., -ROPE_DIM:]
    expanded.attend(plan.new_tokens, q, k_nope, k_rope, v, layer.sm_scale, result)
    for chunk in plan.chunks:
        _add_expanded(chunk, q, layer, peers, result)
    for group in plan.groups:
        expanded.merge(group.runs, _attend_absorbed(group, q, layer, peers), result)
    return result.out


def _add_expanded(
    chunk: Chunk, q: torch.Tensor, layer: Layer, peers: Peers | None, result: Result
) -> None:
    pool, rows = layer.pool, chunk.rows
    if peers is not None and chunk.order is not None:
        gathered = peers.all_gather(pool.view(torch.uint8).index_select(0, rows))
        pool, rows = gathered.flatten(0, 1).view(pool.dtype), chunk.order
    latents, rope = expanded.read_pool(pool, rows, q.dtype)
    _, heads, key_dim = q.shape
    both = layer.expand(latents).view(len(rows), heads, -1)
    k_nope, v = both[..., : key_dim - ROPE_DIM], both[..., key_dim - ROPE_DIM :]
    k_rope = rope[:, None].expand(-1, heads, -1)
    expanded.attend(chunk.launch, q, k_nope, k_rope, v, layer.sm_scale, result)


def _attend_absorbed(group: Group, q: torch.Tensor, layer: Layer, peers: Peers | None) -> Result:
    """Returns a result for each shard of the keys, [shards, the group's tokens, heads, ...]."""
    q = q[group.tokens]
    if peers is not None:
        q = peers.all_gather(q.contiguous()).transpose(0, 1).flatten(1, 2)
    (tokens, heads, _), requests = q.shape, len(group.rows)
    absorbed = q.new_empty(tokens, heads, LATENT_DIM)
    torch.bmm(q[..., :-ROPE_DIM].transpose(0, 1), layer.w_kc, out=absorbed.transpose(0, 1))
    latents, lse = verify_attention(
        absorbed.view(requests, 1, -1, LATENT_DIM),
        layer.pool,
        group.rows,
        group.lasts,
        sm_scale=layer.sm_scale,
        q_rope=q[..., -ROPE_DIM:].reshape(requests, 1, -1, ROPE_DIM),
        plan=group.plan,
        return_lse=True,
    )
    values = torch.bmm(latents.view(tokens, heads, -1).transpose(0, 1), layer.w_vc)
    lse = lse.view(tokens, heads)
    if peers is None:
        return Result(values.transpose(0, 1)[None], lse[None])
    return _exchange(values, lse.T, peers)


def _exchange(values: torch.Tensor, lse: torch.Tensor, peers: Peers) -> Result:
    """Sends each rank its heads of [all heads, tokens, ...], with the log-sum-exps in each row."""
    heads, tokens, dim = values.shape
    lse_column = dim * values.itemsize // lse.itemsize
    sent = values.new_empty(heads, tokens, dim + _ALIGNMENT // values.itemsize)
    sent[..., :dim] = values
    sent.view(lse.dtype)[..., lse_column] = lse
    received = peers.all_to_all(sent.unflatten(0, (peers.size, -1))).transpose(1, 2)
    return Result(received[..., :dim], received.view(lse.dtype)[..., lse_column])
