"""Tensors in, tensors out: kernels for CUDA tensors, torch references for CPU tensors."""

from sglang_ddtree.ops.attention import verify_attention
from sglang_ddtree.ops.gqa import plan_gqa, verify_gqa
from sglang_ddtree.ops.plan import plan_verify
from sglang_ddtree.ops.tree import Accepted, Tree, accept_tree, build_tree

__all__ = [
    "Accepted",
    "Tree",
    "accept_tree",
    "build_tree",
    "plan_gqa",
    "plan_verify",
    "verify_attention",
    "verify_gqa",
]
