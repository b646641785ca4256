"""Argument checks for the attention ops. None of them reads a CUDA tensor's values."""

import math
from numbers import Integral, Real

import torch

from sglang_ddtree.ops import device

LATENT_DIM = 512
ROPE_DIM = 64
KEY_DIM = LATENT_DIM + ROPE_DIM
_LOAD_BYTES = 16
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


def expect_activations(name: str, tensor: torch.Tensor) -> None:
    cpu_only = () if device.has_kernels(tensor) else (torch.float32, torch.float64)
    expect_dtype(name, tensor, torch.bfloat16, torch.float16, *cpu_only)


def check_queries(q: torch.Tensor, q_rope: torch.Tensor | None) -> None:
    expect_shape("q", q, "B", "N", "H", KEY_DIM if q_rope is None else LATENT_DIM)
    expect_activations("q", q)
    if q_rope is not None:
        expect_shape("q_rope", q_rope, *q.shape[:3], ROPE_DIM)
        expect_dtype("q_rope", q_rope, q.dtype)


def check_scales(sm_scale: float, **stored: float) -> None:
    """`stored` are the pools' scales, by name."""
    for name, scale in {"sm_scale": sm_scale, **stored}.items():
        if isinstance(scale, torch.Tensor):
            raise ValueError(f"{name} must be a number: reading a tensor would wait for the GPU")
        if not isinstance(scale, Real) or not math.isfinite(scale):
            raise ValueError(f"{name} must be finite, not {scale!r}")
        if name in stored and scale <= 0:
            raise ValueError(f"{name} must be positive, not {scale}")


def check_mask(mask: torch.Tensor | None, batch: int, nodes: int) -> None:
    if mask is not None:
        expect_shape("mask", mask, batch, nodes, nodes)
        expect_dtype("mask", mask, torch.bool)


def checked_out(out: torch.Tensor | None, q: torch.Tensor, dim: int) -> torch.Tensor:
    """The caller's tensor for the outputs, or a new one."""
    if out is None:
        return q.new_empty(*q.shape[:3], dim)
    expect_shape("out", out, *q.shape[:3], dim)
    expect_dtype("out", out, q.dtype)
    if device.has_kernels(q) and len(q) and not (out.is_contiguous() and _has_aligned_rows(out)):
        raise ValueError(f"out must be contiguous and aligned to {_LOAD_BYTES} bytes")
    return out


def expect_aligned_rows(name: str, pool: torch.Tensor) -> None:
    if not _has_aligned_rows(pool):
        raise ValueError(f"{name}'s rows must be contiguous and aligned to {_LOAD_BYTES} bytes")


def _has_aligned_rows(tensor: torch.Tensor) -> bool:
    *row_strides, last_stride = tensor.stride()
    offsets = [tensor.data_ptr(), *(stride * tensor.element_size() for stride in row_strides)]
    return last_stride == 1 and all(offset % _LOAD_BYTES == 0 for offset in offsets)


def with_aligned_rows(tensor: torch.Tensor) -> torch.Tensor:
    if _has_aligned_rows(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
