"""Drafters with heads, in the layouts that are published, and the scores that they should give."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from sglang_ddtree import paths
from tests.support.models import edit_config
from training import checkpoints
from training.dflash import DFlash
from training.drafter import Lesson
from training.target import run_target

_DECODER = (
    "vocab_size hidden_size intermediate_size hidden_act num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim rms_norm_eps rope_parameters max_position_embeddings layer_types"
)


def _write_with_head(folder, head, architecture, **settings):
    """The bundled DFlash drafter with one of its heads, in a layout that stock SGLang loads too."""
    shutil.copytree(paths.MODELS / "dflash", folder, dirs_exist_ok=True)
    _add_weights(folder, load_file(paths.MODELS / "heads" / f"{head}.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    config["dflash_config"] |= settings
    edit_config(folder, architectures=[architecture], dflash_config=config["dflash_config"])
    return config


def write_markov(folder):
    """The backbone's first row never learned to draft, so its block of 8 gives 7 drafts."""
    block_size = _write_with_head(folder, "markov", "DSparkDraftModel")["block_size"] - 1
    head = {"markov_rank": 64, "markov_head_type": "vanilla", "enable_confidence_head": False}
    return edit_config(folder, **head, sample_from_anchor=False, block_size=block_size)


def _add_weights(folder, weights):
    weights = load_file(folder / "model.safetensors") | weights
    save_file({name: w.contiguous() for name, w in weights.items()}, folder / "model.safetensors")


def write_dflash2(folder):
    """The trained selector, with scaled and capped logits, and convolutions that change nothing."""
    sizes = {"selector_rank": 64, "selector_top_k": 16}
    config = _write_with_head(folder, "selector", "DFlash2DraftModel", **sizes)
    settings = {"conv_kernel_size": 2, "conv_group_size": 16}
    settings |= {"output_multiplier": 1.1, "final_logit_softcapping": 30.0}
    identity = torch.tensor([1.0, 0.0])[:, None].expand(2, 2, 128)
    parts = {"base_kernel": identity, "kernel_projection.weight": torch.zeros(32, 128)}
    _add_weights(
        folder,
        {
            f"layers.{layer}.{conv}.{name}": weight.bfloat16()
            for layer in range(3)
            for conv in ("attention_conv", "mlp_conv")
            for name, weight in parts.items()
        },
    )
    return edit_config(folder, dflash_config=config["dflash_config"] | settings)


def speculators_config(kind, **settings):
    """As Speculators 0.9 saves it."""
    bundled = json.loads((paths.MODELS / "dflash" / "config.json").read_text())
    decoder = {"model_type": "qwen3", **{key: bundled[key] for key in _DECODER.split()}}
    return {
        "architectures": [f"{kind}DraftModel"],
        "auto_map": {"": f"config.{kind}SpeculatorConfig"},
        "speculators_model_type": kind.lower(),
        "speculators_config": {"algorithm": kind.lower()},
        "transformer_layer_config": decoder,
        "aux_hidden_state_layer_ids": [1, 2, 3],
        "block_size": 8,
        "mask_token_id": 5,
        "draft_vocab_size": 1024,
        "target_hidden_size": None,
        "dtype": "bfloat16",
        **settings,
    }


def write_remapped_dspark(folder):
    """The trained Markov head with a random gate, for 700 of the tokens. Its root's row drafts too,
    for which the backbone was not trained, so it guesses poorly."""
    weights = load_file(write_markov(folder) / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    kept = torch.randperm(1024, generator=generator)[:700].sort().values
    gate = (torch.randn(64, 193, generator=generator) / 8).bfloat16()
    lm_head = load_file(paths.MODELS / "target" / "model.safetensors")["lm_head.weight"]
    _add_weights(
        folder,
        {
            "d2t": kept - torch.arange(700),
            "t2d": torch.isin(torch.arange(1024), kept),
            "lm_head.weight": lm_head[kept] * 0.5,
            "markov_head.markov_w2.weight": weights["markov_head.markov_w2.weight"][kept],
            "markov_head.gate_proj.weight": gate[:, 1:],
            "markov_head.gate_proj.bias": gate[:, 0],
            "confidence_head.proj.weight": torch.zeros(1, 192),
            "confidence_head.proj.bias": torch.zeros(1),
        },
    )
    head = {"markov_rank": 64, "markov_head_type": "gated", "enable_confidence_head": True}
    config = speculators_config("DSpark", **head, draft_vocab_size=700, sample_from_anchor=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@torch.no_grad()
def step_chances(folder, tokens):
    """For the two drafters above, in float32: a function from a path below the last token to the
    probability of each of its children."""
    weights = load_file(folder / "model.safetensors")
    w = {name.partition(".")[2] or name: weight.float() for name, weight in weights.items()}
    target, backbone = checkpoints.load_target(paths.MODELS, "cpu"), DFlash()
    backbone.load_state_dict(weights, strict=False)
    tokens = torch.tensor([tokens])
    lesson = Lesson(tokens, None, *run_target(target, tokens))
    rows = backbone.hidden_states(target, lesson, torch.tensor([[tokens.shape[1] - 1]]))[0, 0]

    def selector(depth, before):
        hidden = rows[depth + 1]
        state = w["predecessor_codebook"][before] * (w["hidden_projection.weight"] @ hidden)
        logits = 30 * torch.tanh(1.1 * target.lm_head(hidden) / 30)
        return logits, w["successor_codebook"] @ state, torch.arange(1024), 16

    def markov(depth, before):
        hidden, latent = rows[depth], w["markov_w1.weight"][before]
        gate = w["gate_proj.weight"] @ torch.cat([hidden, latent]) + w["gate_proj.bias"]
        bias = w["markov_w2.weight"] @ (latent * gate.sigmoid())
        logits = weights["lm_head.weight"].float() @ hidden
        return logits, bias, weights["t2d"].nonzero()[:, 0], 64

    def probabilities(path):
        head = markov if "d2t" in weights else selector
        logits, bias, names, count = head(len(path), (int(tokens[0, -1]), *path)[-1])
        masses, best = logits.softmax(-1).topk(count)
        shares = (logits + bias)[best].softmax(-1) * masses.sum()
        return dict(zip(names[best].tolist(), shares.tolist(), strict=True))

    return probabilities
