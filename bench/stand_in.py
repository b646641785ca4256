"""A stand-in for one of Kimi K2.5's eight tensor-parallel ranks, for step times.

It has that rank's shapes, but random bf16 weights, one set of experts for all layers, picked at
random, and no all-reduce. It says nothing about acceptance or output. Label its figures so.
"""

import json
from pathlib import Path
from typing import Any

import yaml

from bench import plugins, stand_in_plugin
from sglang_ddtree.cli.server import Server

LABEL = "Kimi TP8 rank stand-in (random weights)"
VOCAB = 163_840 // 8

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
    """All six layers of Kimi's, so it weighs more beside fewer than the real 61."""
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


def _write_tokenizer(folder: Path) -> None:
    """A token for each character. Every token has some text, so that every step is streamed."""
    from tokenizers import Tokenizer, decoders, models

    characters = ["\n", *map(chr, range(32, 127))]
    characters += map(chr, range(0x4E00, 0x4E00 + VOCAB - len(characters)))
    vocab = {character: token for token, character in enumerate(characters)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[], unk_token="?"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "TokenizersBackend",
        "chat_template": "{% for message in messages %}{{ message['content'] }}{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def start(
    folder: Path,
    layers: int,
    flags: list[str],
    simulate_acceptance: bool = False,
    plugin: str | None = None,
) -> Server:
    """There are no weight files: SGLang draws the weights as it starts. Without a flag that names
    ddtree, the server is stock SGLang."""
    for name, config in (("target", _target(layers)), ("dflash", _dflash_drafter(layers))):
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config, indent=1))
    _write_tokenizer(folder / "target")
    words = " ".join(flags).lower()
    settings = {
        "model-path": str(folder / "target"),
        "served-model-name": f"{LABEL}{' with simulated acceptance' * simulate_acceptance}",
        "load-format": "dummy",
        "max-total-tokens": 200_000,
        "disable-prefill-cuda-graph": True,
        "chunked-prefill-size": 8192,
    }
    if "--speculative-algorithm" in words:
        settings["speculative-draft-model-path"] = str(folder / "dflash")
    (folder / "stand-in.yaml").write_text(yaml.safe_dump(settings))

    environment = {
        **plugins.environment(stand_in_plugin.__name__, folder),
        "SGLANG_PLUGINS": "stand_in_plugin" + ",ddtree" * ("ddtree" in words),
        # Placeholder weights send every token to the same experts: wide steps would be too cheap.
        "SGLANG_SIMULATE_UNIFORM_EXPERTS": "1",
    }
    if plugin is not None:
        environment.update(plugins.environment(plugin, folder))
        environment["SGLANG_PLUGINS"] += f",{plugin.rpartition('.')[2]}"
    if simulate_acceptance:
        environment[stand_in_plugin.SIMULATE] = "1"
        environment["SGLANG_SIMULATE_ACC_LEN"] = str(stand_in_plugin.DFLASH_TOKENS)
    return Server(str(folder / "stand-in.yaml"), *flags, env=environment)
