"""Tensors in, tensors out: kernels for CUDA tensors, torch references for CPU tensors."""

from sglang_ddtree.ops.attention import verify_attention
from sglang_ddtree.ops.plan import plan_verify

__all__ = ["plan_verify", "verify_attention"]
