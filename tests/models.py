"""Checkpoints made for the server tests, and transformers as the judge of their output."""

import functools
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from sglang_ddtree import paths

TARGET = paths.MODELS / "target"


def write_wide_target(folder):
    """The bundled target, padded with zeros to Kimi's head sizes. It computes the same logits."""
    shutil.copytree(TARGET, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    heads, nope, value = (
        config[key] for key in ("num_attention_heads", "qk_nope_head_dim", "v_head_dim")
    )

    def widen(weight, sizes, wide_sizes):
        parts = weight.unflatten(0, (heads, -1)).split(sizes, dim=1)
        pad = torch.nn.functional.pad
        wide = [pad(p, (0, 0, 0, n - p.shape[1])) for p, n in zip(parts, wide_sizes, strict=True)]
        return torch.cat(wide, dim=1).flatten(0, 1)

    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if "q_b_proj" in name:
            softmax_ratio = (192 / (nope + 64)) ** 0.5
            weights[name] = widen(weight * softmax_ratio, [nope, 64], [128, 64])
        elif "kv_b_proj" in name:
            weights[name] = widen(weight, [nope, value], [128, 128])
        elif "o_proj" in name:
            weights[name] = widen(weight.T, [value], [128]).T.contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config.update(qk_nope_head_dim=128, v_head_dim=128, qk_head_dim=192)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_target_as_drafter(folder):
    """Under its own name, SGLang would load only the target's multi-token head as a drafter."""
    shutil.copytree(TARGET, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["DeepseekV2ForCausalLM"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_qwen3(folder):
    """Random weights and no MLA."""
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.1,
    )
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def _load(path):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()
    return model, AutoTokenizer.from_pretrained(path)


@torch.no_grad()
def shortfalls(path, prompt, tokens):
    """How far each token's logit lies below the best one, given the answer's own earlier tokens.

    Unlike comparing two answers, this keeps judging after a near-tie.
    """
    model, tokenizer = _load(path)
    messages = [{"role": "user", "content": prompt}]
    context = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    logits = model(torch.tensor([context + tokens[:-1]])).logits[0, len(context) - 1 :]
    return logits.amax(-1) - logits[range(len(tokens)), tokens]
