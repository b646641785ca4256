"""Argument checks for the attention ops. None of them reads a CUDA tensor's values."""

import math
from numbers import Integral, Real

import torch

from sglang_ddtree.ops import device

LATENT_DIM = 512
ROPE_DIM = 64
KEY_DIM = LATENT_DIM + ROPE_DIM
_MAX_ROWS = 2**22  # the kernels count a request's rows and columns in 32 bits


def expect_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a torch tensor, not {type(tensor).__name__}")


def expect_shape(name: str, tensor: torch.Tensor, *shape: int | str) -> None:
    """A string stands for a dimension of any size."""
    expect_tensor(name, tensor)
    if tensor.dim() != len(shape) or any(
        isinstance(wanted, int) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        wanted_shape = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted_shape}], not {list(tensor.shape)}")


def expect_dtype(name: str, tensor: torch.Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


def expect_one_device(**tensors: torch.Tensor | None) -> None:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} on {where}" for name, where in devices.items())
        raise ValueError(f"all tensors must be on one device, but got {places}")


def check_layout(slots: torch.Tensor, prefix_lens: torch.Tensor, nodes: int, heads: int) -> None:
    expect_shape("slots", slots, "B", "W")
    expect_shape("prefix_lens", prefix_lens, len(slots))
    expect_dtype("slots", slots, torch.int32, torch.int64)
    expect_dtype("prefix_lens", prefix_lens, torch.int32, torch.int64)
    expect_one_device(slots=slots, prefix_lens=prefix_lens)
    if not (isinstance(nodes, Integral) and isinstance(heads, Integral)):
        raise ValueError(f"nodes and heads must be whole numbers, not {nodes!r} and {heads!r}")
    if nodes < 1 or heads < 1 or nodes * heads > _MAX_ROWS:
        raise ValueError(
            f"need at least 1 node and 1 head, and at most {_MAX_ROWS} nodes x heads; "
            f"got {nodes} nodes and {heads} heads"
        )
    if slots.shape[1] < nodes:
        raise ValueError(f"slots has {slots.shape[1]} columns, too few for {nodes} nodes")


def check_queries(q: torch.Tensor, q_rope: torch.Tensor | None) -> None:
    expect_shape("q", q, "B", "N", "H", KEY_DIM if q_rope is None else LATENT_DIM)
    cpu_only = () if device.has_kernels(q) else (torch.float32, torch.float64)
    expect_dtype("q", q, torch.bfloat16, torch.float16, *cpu_only)
    if q_rope is not None:
        expect_shape("q_rope", q_rope, *q.shape[:3], ROPE_DIM)
        expect_dtype("q_rope", q_rope, q.dtype)


def check_scales(sm_scale: float, kv_scale: float) -> None:
    for name, scale in (("sm_scale", sm_scale), ("kv_scale", kv_scale)):
        if isinstance(scale, torch.Tensor):
            raise ValueError(f"{name} must be a number: reading a tensor would wait for the GPU")
        if not isinstance(scale, Real) or not math.isfinite(scale):
            raise ValueError(f"{name} must be finite, not {scale!r}")
    if kv_scale <= 0:
        raise ValueError(f"kv_scale must be positive, not {kv_scale}")
