"""The kernels of `expanded` in plain torch, with the same arguments: the CPU path."""

import torch

from sglang_ddtree.ops.checks import LATENT_DIM


def attend(
    work: torch.Tensor,
    q: torch.Tensor,
    k_nope: torch.Tensor,
    k_rope: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    partial_out: torch.Tensor,
    partial_lse: torch.Tensor,
    sm_scale: float,
) -> None:
    for first, tokens, begin, end, visible, part in work.tolist():
        own = slice(first, first + tokens)
        keys = torch.cat([k_nope[begin:end], k_rope[begin:end]], dim=-1)
        scores = torch.einsum("thd,khd->thk", q[own].float(), keys.float()) * sm_scale
        unseen = torch.arange(begin, end) >= visible + torch.arange(tokens)[:, None]
        sums = scores.masked_fill_(unseen[:, None], -torch.inf).logsumexp(-1)
        weights = scores.softmax(-1).masked_fill_(sums[..., None] == -torch.inf, 0)
        values = torch.einsum("thk,khd->thd", weights, v[begin:end].float())
        if part < 0:
            out[own], lse[own] = values, sums
        else:
            partial_out[part, :tokens], partial_lse[part, :tokens] = values, sums


def merge(
    runs: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    partial_out: torch.Tensor,
    partial_lse: torch.Tensor,
) -> None:
    for first, tokens, first_part, parts, first_row in runs.tolist():
        own = slice(first, first + tokens)
        theirs = slice(first_part, first_part + parts), slice(first_row, first_row + tokens)
        sums = torch.cat([lse[None, own], partial_lse[theirs]])
        values = torch.cat([out[None, own], partial_out[theirs]])
        out[own], lse[own] = (values * sums.softmax(0)[..., None]).sum(0), sums.logsumexp(0)


def read_pool(
    pool: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    rows = pool.view(torch.uint8)[slots].view(pool.dtype).to(dtype)
    return rows[:, :LATENT_DIM].contiguous(), rows[:, LATENT_DIM:].contiguous()
