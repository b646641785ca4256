"""A stand-in for one of Kimi K2.5's eight tensor-parallel ranks, for step times.

It has that rank's shapes, but fewer layers, random bf16 weights, experts picked at random and no
all-reduce. It says nothing about acceptance or output. Label its figures as a stand-in's.
"""

import json
from pathlib import Path
from typing import Any

import yaml

LABEL = "Kimi TP8 rank stand-in (random weights)"
VOCAB = 163_840 // 8
# Placeholder weights send every token to the same experts, which would make wide steps too cheap.
ENVIRONMENT = {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "1"}

_SHARED = {
    "dtype": "bfloat16",
    "vocab_size": VOCAB,
    "hidden_size": 7168,
    "intermediate_size": 18_432 // 8,
    "hidden_act": "silu",
    "num_attention_heads": 64 // 8,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def _target(layers: int) -> dict[str, Any]:
    return {
        **_SHARED,
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_hidden_layers": layers,
        "num_key_value_heads": 64 // 8,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "moe_intermediate_size": 2048 // 8,
        "n_routed_experts": 384,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.827,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 50_000.0,
            "factor": 64.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    }


def _dflash_drafter(target_layers: int) -> dict[str, Any]:
    """All six layers of Kimi's, so it weighs more here than beside the real 61."""
    return {
        **_SHARED,
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 6,
        "layer_types": ["full_attention"] * 6,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50_000.0},
        "block_size": 8,
        "num_target_layers": target_layers,
        "dflash_config": {
            "mask_token_id": VOCAB - 2,
            "target_layer_ids": list(range(min(6, target_layers - 1))),
        },
    }


def write(folder: Path, layers: int) -> Path:
    """Returns a serve config. There are no weight files: SGLang draws the weights as it starts."""
    for name, config in (("target", _target(layers)), ("dflash", _dflash_drafter(layers))):
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config, indent=1))
    settings = {
        "model-path": str(folder / "target"),
        "served-model-name": LABEL,
        "load-format": "dummy",
        "skip-tokenizer-init": True,
        "speculative-algorithm": "DFLASH",
        "speculative-draft-model-path": str(folder / "dflash"),
        "max-total-tokens": 200_000,
        "max-running-requests": 4,
        "cuda-graph-max-bs-decode": 1,
        "disable-prefill-cuda-graph": True,
        "chunked-prefill-size": 8192,
    }
    path = folder / "stand-in.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path
