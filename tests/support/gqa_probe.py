"""Compiles the drafters' kernels for sm_120 without a GPU, and prints their shared memory.

Triton decides on import whether it interprets or compiles, so this needs a process of its own.
"""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sglang_ddtree.ops import gqa_kernels, gqa_triton

_TYPES = {
    **dict.fromkeys(("q", "out"), "*bf16"),
    **dict.fromkeys(("partial_out", "partial_lse", "sinks"), "*fp32"),
    **dict.fromkeys(("sm_scale", "v_scale"), "fp32"),
    "slots": "*i32",
    "prefix_lens": "*i64",
    "mask": "*u8",
}


def shared_bytes(kernel, constants, pool="*bf16"):
    types = {**_TYPES, "k_pool": pool, "v_pool": pool, **dict.fromkeys(constants, "constexpr")}
    signature = {name: types.get(name, "i32") for name in kernel.arg_names}
    aligned = {
        (place,): [["tt.divisibility", 16]]
        for place, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or name == "q_token_stride"
    }
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", 120, 32)).metadata.shared


if __name__ == "__main__":
    attend, heads = gqa_kernels.ddtree_gqa_attend, {"KV_HEADS": 1, "GROUP": 8}
    merging = {"HEADS": 8, "DIM": 128, "TILE_DIM": 128, "TILE_SPLITS": 32}
    sizes = [shared_bytes(gqa_kernels.ddtree_gqa_combine, merging)]
    for dim, pool in ((128, "*bf16"), (128, "*fp8e4nv"), (gqa_triton.MAX_HEAD_DIM, "*bf16")):
        sizes.append(shared_bytes(attend, {**heads, **gqa_triton.tile_sizes(64, dim)}, pool))
    print(json.dumps(sizes))
