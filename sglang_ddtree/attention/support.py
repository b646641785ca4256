"""What the backend refuses at start-up, and which models its kernel fits."""

from typing import Any

from sglang_ddtree.compat.release import setting
from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.plugin import ALGORITHM

_OTHER_BACKEND = "or choose another --attention-backend"

_PARALLEL_SIZES = {
    "dcp_size": "decode context parallelism",
    "attn_cp_size": "context parallelism",
}
_SWITCHES = {
    "enable_prefill_cp": "context parallelism",
    "enable_kv_cache_sharding": "a sharded KV cache",
    "enable_unified_memory": "the unified memory pool",
    "enable_page_major_kv_layout": "the page-major KV layout",
    "enable_hisparse": "sparse attention",
    "enable_two_batch_overlap": "two-batch overlap",
    "enable_pdmux": "prefill-decode multiplexing",
    "enable_deterministic_inference": "deterministic inference",
    "enable_multi_layer_eagle": "multi-layer EAGLE",
    "cuda_graph_persistence": "saved CUDA graphs",
    "training_free_loop": "looped layers",
    "dllm_algorithm": "diffusion models",
}
_KV_DTYPES = (None, "auto", "bf16", "bfloat16", "fp8_e4m3")
# The others build masks as wide as the context, or verify ragged batches.
_ALGORITHMS = ("EAGLE", "EAGLE3", "DFLASH", "STANDALONE", ALGORITHM)


def refuse(what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"The ddtree backend does not support {what}. {remedy}, {_OTHER_BACKEND}."
    )


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def check_flags(args: Any) -> None:
    for field, feature in _PARALLEL_SIZES.items():
        if (size := getattr(args, field)) > 1:
            raise refuse(f"{feature} ({_flag(field)} {size})", "Leave that flag out")
    for field, feature in _SWITCHES.items():
        if setting(args, field):
            raise refuse(f"{feature} ({_flag(field)})", "Leave that flag out")
    for field in ("kv_cache_dtype", "speculative_draft_kv_cache_dtype"):
        if (dtype := getattr(args, field)) not in _KV_DTYPES:
            kind = "an FP4 KV cache" if "fp4" in dtype else "this KV cache format"
            raise refuse(f"{kind} ({_flag(field)} {dtype})", "Use auto or fp8_e4m3")


def check_algorithm(args: Any) -> None:
    """After SGLang has resolved aliases such as NEXTN."""
    if args.speculative_algorithm not in _ALGORITHMS:
        raise refuse(
            f"--speculative-algorithm {args.speculative_algorithm}",
            f"Use one of {', '.join(_ALGORITHMS)}",
        )
    check_flags(args)


def check_device(device: str) -> None:
    import torch

    if device not in ("cuda", "cpu") or (device == "cuda" and torch.version.hip):
        name = "AMD GPUs" if device == "cuda" else f"--device {device}"
        raise refuse(name, "Use an NVIDIA GPU")


def check_compiler() -> None:
    from sglang_ddtree.ops import compiler

    compiler.find_nvcc()


def kernel_obstacle(model_config: Any) -> str | None:
    """Why the kernel cannot serve this model, if it cannot."""
    from sglang.srt.configs.hybrid_arch import mambaish_config
    from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa

    from sglang_ddtree.ops.checks import LATENT_DIM, ROPE_DIM

    if model_config.attention_arch != AttentionArch.MLA:
        return "this is not an MLA model"
    if is_deepseek_dsa(model_config.hf_config):
        raise refuse("sparse-attention (DSA) models", "Leave out --attention-backend")
    latent, rope = model_config.kv_lora_rank, model_config.qk_rope_head_dim
    if (latent, rope) != (LATENT_DIM, ROPE_DIM):
        return f"this model's latent is {latent} + {rope} wide, not {LATENT_DIM} + {ROPE_DIM}"
    if model_config.is_hybrid_swa or mambaish_config(model_config) is not None:
        return "this model mixes MLA with other kinds of attention"
    return None
