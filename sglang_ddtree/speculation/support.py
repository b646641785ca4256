"""What DDTREE refuses at start-up."""

import json
from typing import Any

from sglang_ddtree.compat import release
from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.plugin import ALGORITHM, BACKEND

# Each field's feature, and the values that leave it off.
Features = dict[str, tuple[str, tuple[object, ...]]]
UNUSED = (None, False)
MORE_THAN_ONE_POOL: Features = {
    "enable_dp_attention": ("DP attention", UNUSED),
    "attn_dp_size": ("DP attention", (1,)),
    "pp_size": ("pipeline parallelism", (1,)),
    "disaggregation_mode": ("disaggregation", ("null",)),
    "enable_hierarchical_cache": ("the hierarchical cache", UNUSED),
    "enable_lmcache": ("an external KV cache", UNUSED),
    "enable_flexkv": ("an external KV cache", UNUSED),
    "enable_unified_cache_external_linker": ("an external KV cache", UNUSED),
}
# What a step of ours, DDTree's or the governor's, takes no part in.
OUTSIDE_OUR_STEPS: Features = {
    **MORE_THAN_ONE_POOL,
    "enable_mixed_chunk": ("decoding inside prefill batches", UNUSED),
    "enable_return_hidden_states": ("returning hidden states", UNUSED),
    "return_hidden_states_mode": ("returning hidden states", UNUSED),
    "enable_return_routed_experts": ("returning routed experts", UNUSED),
    "enable_watermark": ("watermarking", UNUSED),
    "speculative_adaptive": ("SGLang's adaptive speculation", UNUSED),
}
_FEATURES: Features = {
    **OUTSIDE_OUR_STEPS,
    "enable_custom_logit_processor": ("custom logit processors", UNUSED),
    "speculative_use_block_verification": ("block verification", UNUSED),
    "speculative_accept_threshold_single": ("inexact acceptance", (1.0,)),
    "speculative_accept_threshold_acc": ("inexact acceptance", (1.0,)),
}


def refuse(what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"{ALGORITHM} does not support {what}. {remedy}, or choose another --speculative-algorithm."
    )


def first_in_use(args: Any, features: Features) -> str | None:
    for field, (feature, off) in features.items():
        if release.setting(args, field) not in off:
            return f"{feature} (--{field.replace('_', '-')})"
    return None


def check_flags(args: Any) -> None:
    from sglang_ddtree.ops.tree import MAX_BUDGET

    if feature := first_in_use(args, _FEATURES):
        raise refuse(feature, "Leave that flag out")
    if args.grammar_backend == "outlines":
        raise refuse("--grammar-backend outlines, which cannot roll back", "Use xgrammar")
    if not 1 <= (budget := args.speculative_num_draft_tokens - 1) <= MAX_BUDGET:
        raise refuse(
            f"a budget of {budget}", f"Set --speculative-ddtree-budget from 1 to {MAX_BUDGET}"
        )
    if args.speculative_draft_model_path is None:
        raise refuse(
            "running without a drafter", "Name a DFlash one with --speculative-draft-model-path"
        )


def draft_ring_obstacle(args: Any) -> tuple[str, str] | None:
    """SGLang turns the ring on by itself, for windowed drafters on some backends."""
    if release.setting(args, "speculative_dflash_draft_kv_ring"):
        return "a ring of draft KV", "Set SGLANG_ENABLE_DFLASH_DRAFT_KV_RING=0"
    return None


def check_resolved(args: Any, verify_backend: str) -> None:
    if obstacle := draft_ring_obstacle(args):
        raise refuse(*obstacle)
    if verify_backend != BACKEND:
        raise refuse(
            f"verifying on the {verify_backend} backend, which would not read its tree mask",
            f"Use --attention-backend {BACKEND}",
        )
    if args.speculative_dflash_block_size < 2:
        raise refuse("a block that drafts nothing", "Set --speculative-dflash-block-size above 1")


def is_hybrid(target: Any) -> bool:
    from sglang.srt.configs.hybrid_arch import mambaish_config

    return mambaish_config(target) is not None


def check_target(target: Any) -> None:
    if is_hybrid(target):
        raise refuse(
            "hybrid linear-attention models, whose state cannot branch", "Serve another model"
        )


def check_drafter(args: Any, target: Any) -> None:
    from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config

    path = args.speculative_draft_model_path
    config = release.read_model_config(
        path,
        trust_remote_code=args.trust_remote_code,
        revision=args.speculative_draft_model_revision,
        model_override_args=json.loads(args.json_model_override_args),
    )
    names = config.architectures or []
    if not hasattr(config, "dflash_config") and not any("DFlash" in name for name in names):
        raise refuse(f"the drafter {path}, a {' '.join(names)}", "Use a DFlash drafter")
    drafter = parse_dflash_draft_config(draft_hf_config=config)
    if drafter.selector_rank or drafter.projector_type:
        raise refuse(
            f"the drafter {path}, whose head makes each position depend on the one before",
            "Use a plain DFlash drafter",
        )
    if misfit := _misfit(config.get_text_config(), drafter, target):
        raise refuse(
            f"the drafter {path}, which does not fit the target: {misfit}",
            "Use one that was trained for this model",
        )


def _misfit(config: Any, drafter: Any, target: Any) -> str | None:
    layers = target.hf_text_config.num_hidden_layers
    for name, own, targets in (
        ("hidden_size", config.hidden_size, target.hidden_size),
        ("vocab_size", getattr(config, "vocab_size", None), target.vocab_size),
        ("num_target_layers", drafter.num_target_layers, layers),
    ):
        if own not in (None, targets):
            return f"its {name} is {own}, not {targets}"
    if (deepest := max(drafter.target_layer_ids or [0])) >= layers:
        return f"it reads layer {deepest} of {layers}"
    if (drafter.mask_token_id or 0) >= target.vocab_size:
        return f"its mask token {drafter.mask_token_id} is not in the vocabulary"
    return None


def check_runner(runner: Any) -> None:
    """What only the loaded target can tell."""
    from sglang_ddtree.attention.backend import attention_layers

    layers = attention_layers(runner)
    if any((layer.sliding_window_size or -1) > 0 or layer.use_irope for layer in layers):
        # Triton places a node's window by its index, not by its depth.
        raise refuse("targets with sliding-window or chunked attention", "Serve another model")
