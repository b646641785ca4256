"""A stand-in for Qwen3.6-35B-A3B without its vision tower, for step times.

As in Kimi's, the weights are random and all layers share one set of experts. The drafter's layout
is an assumption.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

LAYERS = 40
BLOCK = 16
_INTERVAL = 4  # the last of so many layers has attention


@dataclass(frozen=True)
class Shape:
    layers: int = LAYERS
    vocab: int = 248_320
    label: ClassVar[str] = "Qwen3.6-35B-A3B stand-in (random weights)"

    def configs(self) -> dict[str, dict[str, Any]]:
        shared = {
            "dtype": "bfloat16",
            "vocab_size": self.vocab,
            "hidden_size": 2048,
            "hidden_act": "silu",
            "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            "bos_token_id": 0,
            "eos_token_id": 1,
        }
        return {"target": shared | self._target(), "dflash": shared | self._drafter()}

    def _target(self) -> dict[str, Any]:
        kinds = ["linear_attention"] * (_INTERVAL - 1) + ["full_attention"]
        return {
            "architectures": ["Qwen3_5MoeForCausalLM"],
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": self.layers,
            "full_attention_interval": _INTERVAL,
            "layer_types": [kinds[layer % _INTERVAL] for layer in range(self.layers)],
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e7,
                "partial_rotary_factor": 0.25,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
        }

    def _drafter(self) -> dict[str, Any]:
        return {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
            "use_sliding_window": True,
            "sliding_window": 4096,
            "intermediate_size": 6144,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
            "block_size": BLOCK,
            "num_target_layers": self.layers,
            "dflash_config": {
                "mask_token_id": self.vocab - 2,
                "target_layer_ids": list(range(min(6, self.layers - 1))),
            },
        }
