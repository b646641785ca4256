"""Building blocks of the models. Attribute names are the checkpoints' weight names."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HIDDEN_SIZE = 128
NORM_EPS = 1e-6
ROPE_THETA = 10000.0
MAX_POSITIONS = 4096
DRAFT_HEADS, DRAFT_KV_HEADS, DRAFT_HEAD_DIM = 4, 2, 64


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.03)
    return layer


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    # The fused kernel needs the weight in the input's dtype.
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), NORM_EPS)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, tokens, heads * dim] -> [batch, heads, tokens, dim]"""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def rotate(first: Tensor, second: Tensor, angles: Tensor) -> Tensor:
    """Applies RoPE to the pairs (first[i], second[i])."""
    cos, sin = angles.cos().to(first.dtype), angles.sin().to(first.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Norm(nn.Module):
    def __init__(self, size: int = HIDDEN_SIZE) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight)


class GatedMlp(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.gate_proj = linear(HIDDEN_SIZE, size)
        self.up_proj = linear(HIDDEN_SIZE, size)
        self.down_proj = linear(size, HIDDEN_SIZE)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class DraftAttention(nn.Module):
    """Grouped-query attention whose caller assembles the keys, values and mask."""

    def __init__(self, input_size: int, qk_norm: bool) -> None:
        super().__init__()
        self.q_proj = linear(input_size, DRAFT_HEADS * DRAFT_HEAD_DIM)
        self.k_proj = linear(input_size, DRAFT_KV_HEADS * DRAFT_HEAD_DIM)
        self.v_proj = linear(input_size, DRAFT_KV_HEADS * DRAFT_HEAD_DIM)
        self.o_proj = linear(DRAFT_HEADS * DRAFT_HEAD_DIM, HIDDEN_SIZE)
        self.q_norm = Norm(DRAFT_HEAD_DIM) if qk_norm else nn.Identity()
        self.k_norm = Norm(DRAFT_HEAD_DIM) if qk_norm else nn.Identity()

    def keys_and_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.k_norm(split_heads(self.k_proj(x), DRAFT_KV_HEADS))
        return _draft_rope(keys, positions), split_heads(self.v_proj(x), DRAFT_KV_HEADS)

    def forward(
        self, x: Tensor, positions: Tensor, keys: Tensor, values: Tensor, visible: Tensor
    ) -> Tensor:
        queries = _draft_rope(self.q_norm(split_heads(self.q_proj(x), DRAFT_HEADS)), positions)
        mixed = F.scaled_dot_product_attention(
            queries, _repeat_heads(keys), _repeat_heads(values), attn_mask=visible
        )
        return self.o_proj(merge_heads(mixed))


def _draft_rope(x: Tensor, positions: Tensor) -> Tensor:
    exponents = torch.arange(0, DRAFT_HEAD_DIM, 2, device=x.device) / DRAFT_HEAD_DIM
    frequencies = torch.full_like(exponents, ROPE_THETA).pow(-exponents)
    first, second = x.chunk(2, dim=-1)
    return rotate(first, second, positions[:, None, :, None] * frequencies)


def _repeat_heads(x: Tensor) -> Tensor:
    return x.unsqueeze(2).expand(-1, -1, DRAFT_HEADS // DRAFT_KV_HEADS, -1, -1).flatten(1, 2)
