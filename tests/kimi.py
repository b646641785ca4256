"""Small checkpoints in the layouts of Kimi K2.5 and of its MLA drafters."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from sglang_ddtree import paths
from tests.models import TARGET

# Kimi's own is remote code. SGLang reads these settings from it even if no image ever comes.
_PROCESSOR = """
import types
import transformers


class TextOnly:
    chat_template = None
    image_processor = media_processor = types.SimpleNamespace(
        media_proc_cfg={
            "image_mean": [0.5, 0.5, 0.5],
            "image_std": [0.5, 0.5, 0.5],
            "in_patch_limit": 16,
            "merge_kernel_size": 2,
            "patch_limit_on_one_side": 4,
            "patch_size": 14,
        }
    )
    register_for_auto_class = staticmethod(lambda *names: None)

    @classmethod
    def from_pretrained(cls, folder, **options):
        processor = cls()
        processor.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        return processor
"""


def _config_of(folder):
    return json.loads((folder / "config.json").read_text())


def write_target(folder):
    """The bundled target as the language model, beside a vision tower with no weights. Returns the
    flags that serve it."""
    shutil.copytree(TARGET, folder)
    text = _config_of(TARGET)
    tower = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}
    tower["intermediate_size"] = 64
    config = {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "media_placeholder_token_id": 1023,
        **{name: text[name] for name in ("dtype", "eos_token_id")},
        "text_config": text,
        "vision_config": {
            **tower,
            **{f"vt_{name}": size for name, size in tower.items()},
            "mm_hidden_size": 64,
            "text_hidden_size": text["hidden_size"],
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(TARGET / "model.safetensors")
    wrapped = {f"language_model.{name}": weight for name, weight in weights.items()}
    save_file(wrapped, folder / "model.safetensors", {"format": "pt"})
    (folder / "text_only.py").write_text(_PROCESSOR)
    processor = {"auto_map": {"AutoProcessor": "text_only.TextOnly"}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    # SGLang's warm-up request would hold an image.
    return ["--model-path", str(folder), "--trust-remote-code", "--skip-server-warmup"]


def write_mla_drafter(folder):
    """The target's first layer as an EAGLE3 drafter. It reads only the token, and guesses badly."""
    folder.mkdir()
    config = {
        **_config_of(TARGET),
        "architectures": ["Eagle3DeepseekV2ForCausalLM"],
        "num_hidden_layers": 1,
        "num_nextn_predict_layers": 0,
        **{
            key: _config_of(paths.MODELS / "eagle3")[key]
            for key in ("eagle_config", "draft_vocab_size")
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    weights = {
        name.removeprefix("model."): weight
        for name, weight in load_file(TARGET / "model.safetensors").items()
        if ".layers." not in name or ".layers.0." in name
    }
    for name in ("q_a_proj", "kv_a_proj_with_mqa"):
        name = f"layers.0.self_attn.{name}.weight"
        weights[name] = torch.cat([weights[name], torch.zeros_like(weights[name])], dim=1)
    width = config["hidden_size"]
    weights["layers.0.hidden_norm.weight"] = torch.ones(width)
    weights["fc.weight"] = torch.eye(width).repeat(1, 3)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
