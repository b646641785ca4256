"""Which machines, targets and drafters each part serves."""

import json
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from sglang_ddtree.compat import release
from sglang_ddtree.settings.refusals import Conflict, Part, refuse

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

_ANOTHER_MODEL = "Serve another model"
_SPARSE = "sparse-attention (DSA) models", "Leave out --attention-backend"


def conflicts(args: Any, target: "ModelConfig", in_use: Collection[Part]) -> Iterator[Conflict]:
    import torch

    if Part.ATTENTION in in_use:
        if args.device not in ("cuda", "cpu") or (args.device == "cuda" and torch.version.hip):
            name = "AMD GPUs" if args.device == "cuda" else f"--device {args.device}"
            yield Conflict((Part.ATTENTION,), name, "Use an NVIDIA GPU")
        if _is_sparse(target):
            yield Conflict((Part.ATTENTION,), *_SPARSE)
    branching = tuple(part for part in (Part.TREES, Part.GOVERNOR) if part in in_use)
    if branching and _is_hybrid(target):
        what = "hybrid linear-attention models, whose state cannot branch"
        yield Conflict(branching, what, _ANOTHER_MODEL)
    if Part.DEFRAG in in_use and (target.is_hybrid_swa or _is_hybrid(target)):
        yield Conflict((Part.DEFRAG,), "hybrid models, which have several pools", _ANOTHER_MODEL)
    if Part.SHARDS in in_use:
        if obstacle := not _is_sparse(target) and kernel_obstacle(target):
            yield Conflict((Part.SHARDS,), f"this target: {obstacle}", _ANOTHER_MODEL)
        if getattr(target.hf_text_config, "llama_4_scaling", None):
            yield Conflict((Part.SHARDS,), "Llama 4's scaling of queries", _ANOTHER_MODEL)
    drafts_trees = Part.TREES in in_use and args.speculative_draft_model_path
    if drafts_trees and (found := _drafter_obstacle(args, target)):
        yield Conflict((Part.TREES,), *found)


def _is_hybrid(model: "ModelConfig") -> bool:
    from sglang.srt.configs.hybrid_arch import mambaish_config

    return mambaish_config(model) is not None


def _is_mla(model: "ModelConfig") -> bool:
    from sglang.srt.configs.model_config import AttentionArch

    return model.attention_arch == AttentionArch.MLA


def _is_sparse(model: "ModelConfig") -> bool:
    from sglang.srt.configs.model_config import is_deepseek_dsa

    return _is_mla(model) and is_deepseek_dsa(model.hf_config)


def kernel_obstacle(model: "ModelConfig") -> str | None:
    """Why the MLA kernel cannot serve this model, if it cannot. A sparse drafter is refused."""
    from sglang_ddtree.ops.checks import LATENT_DIM, ROPE_DIM

    if not _is_mla(model):
        return "this is not an MLA model"
    if _is_sparse(model):
        raise refuse(Part.ATTENTION, *_SPARSE)
    latent, rope = model.kv_lora_rank, model.qk_rope_head_dim
    if (latent, rope) != (LATENT_DIM, ROPE_DIM):
        return f"this model's latent is {latent} + {rope} wide, not {LATENT_DIM} + {ROPE_DIM}"
    if model.is_hybrid_swa or _is_hybrid(model):
        return "this model mixes MLA with other kinds of attention"
    return None


def _drafter_obstacle(args: Any, target: "ModelConfig") -> tuple[str, str] | None:
    """What is wrong with the drafter for DDTREE, and the remedy."""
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
        return (f"the drafter {path}, a {' '.join(names)}", "Use a DFlash drafter")
    drafter = parse_dflash_draft_config(draft_hf_config=config)
    if drafter.selector_rank or drafter.projector_type:
        return (
            f"the drafter {path}, whose head makes each position depend on the one before",
            "Use a plain DFlash drafter",
        )
    if misfit := _misfit(config.get_text_config(), drafter, target):
        return (
            f"the drafter {path}, which does not fit the target: {misfit}",
            "Use one that was trained for this model",
        )
    return None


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
