"""DDTREE's flags, and what it refuses before any weights load."""

import json
import shutil

import pytest
from transformers import FalconH1Config, Qwen3NextConfig

from sglang_ddtree import paths
from sglang_ddtree.compat import release
from sglang_ddtree.errors import UnsupportedError
from tests.support import drafters

DRAFTER = paths.MODELS / "dflash"
DDTREE = f"--speculative-algorithm DDTREE --speculative-draft-model-path {DRAFTER}"


def widths(args):
    return args.speculative_num_draft_tokens, args.speculative_dflash_block_size


def test_the_algorithm_alone_brings_our_backend_and_the_drafters_block(resolve):
    args = resolve(DDTREE.replace("DDTREE", "ddtree"), backend="")
    assert (args.speculative_algorithm, args.attention_backend) == ("DDTREE", "ddtree")
    assert widths(args) == (33, 8)
    assert not args.disable_overlap_schedule


@pytest.mark.parametrize(
    ("flags", "nodes", "block"),
    [
        ("--speculative-ddtree-budget 1", 2, 8),
        ("--speculative-ddtree-budget 256 --page-size 64", 257, 8),
        ("--speculative-ddtree-budget 16 --speculative-dflash-block-size 4", 17, 4),
        ("--speculative-num-draft-tokens 12", 12, 8),  # as `sglang.Engine` takes it
    ],
)
def test_the_tree_and_the_block_have_their_own_widths(resolve, flags, nodes, block):
    assert widths(resolve(f"{DDTREE} {flags}")) == (nodes, block)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--speculative-ddtree-budget 0", "a budget of 0.*from 1 to 256"),
        ("--speculative-ddtree-budget 257", "a budget of 257.*from 1 to 256"),
        ("--speculative-ddtree-budget 8 --speculative-num-draft-tokens 8", "means 9 nodes"),
        ("--speculative-dflash-block-size 1", "a block that drafts nothing"),
        ("--enable-watermark", "watermarking"),
        ("--cuda-graph-persistence save", "saved CUDA graphs")
        if release.IS_1_0
        else ("--tp-size 2 --dp-size 2 --enable-dp-attention", "DP attention"),
        ("--tp-size 2 --attn-dp-size 2", "DP attention"),
        ("--pp-size 2", r"pipeline parallelism \(--pp-size 2\)"),
        ("--enable-lora", r"LoRA \(--enable-lora\)"),
        ("--moe-a2a-backend deepep", "an all-to-all exchange"),
        ("--disaggregation-mode decode", "disaggregation"),
        ("--enable-custom-logit-processor", "custom logit processors"),
        ("--speculative-accept-threshold-single 0.5", "inexact acceptance"),
        ("--grammar-backend outlines", "outlines.*Use xgrammar"),
        (
            "--decode-attention-backend torch_native --speculative-attention-mode decode",
            "verifying on the torch_native backend",
        ),
        (
            f"--speculative-draft-model-path {paths.MODELS}/eagle3",
            "Use --speculative-algorithm EAGLE3",
        ),
    ],
)
def test_refusals_name_the_cause(resolve, flags, cause):
    with pytest.raises(UnsupportedError, match=cause):
        resolve(f"{DDTREE} {flags}")


def test_a_missing_drafter_is_named_unless_it_copies(resolve):
    with pytest.raises(UnsupportedError, match="without a drafter.*--speculative-draft-model-path"):
        resolve("--speculative-algorithm DDTREE --ddtree-copy off")
    assert resolve("--speculative-algorithm DDTREE").speculative_draft_model_path is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 256}, "its hidden_size is 256, not 128"),
        ({"vocab_size": 163_840}, "its vocab_size is 163840, not 1024"),
        ({"num_target_layers": 61}, "its num_target_layers is 61, not 4"),
        ({"dflash_config": {"target_layer_ids": [0, 1, 4]}}, "it reads layer 4 of 4"),
        ({"dflash_config": {"mask_token_id": 1024}}, "its mask token 1024 is not in the vocab"),
    ],
)
def test_a_drafter_for_another_target_is_refused(resolve, tmp_path, changes, cause):
    config = json.loads((DRAFTER / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, **changes}))
    with pytest.raises(UnsupportedError, match=f"{tmp_path}, which does not fit.*{cause}"):
        resolve(f"{DDTREE} --speculative-draft-model-path {tmp_path}")


@pytest.mark.parametrize("dtype", ["float16", "float32", None])
def test_a_drafter_in_another_dtype_is_refused_until_one_is_set(resolve, tmp_path, dtype):
    config = json.loads((DRAFTER / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "dtype": dtype}))
    flags = f"{DDTREE} --speculative-draft-model-path {tmp_path}"
    with pytest.raises(
        UnsupportedError, match="float16 beside a target in torch.bfloat16.*--dtype"
    ):
        resolve(flags)
    assert resolve(f"{flags} --dtype bfloat16").dtype == "bfloat16"


def _resolve_target(resolve, folder, config, architecture, flags=""):
    shutil.copytree(paths.MODELS / "target", folder, dirs_exist_ok=True)
    config(architectures=[architecture]).save_pretrained(folder)
    return resolve(f"--speculative-algorithm DDTREE --model-path {folder} {flags}")


def test_a_hybrid_of_another_kind_is_refused(resolve, tmp_path):
    with pytest.raises(UnsupportedError, match="hybrid linear-attention models other than"):
        _resolve_target(resolve, tmp_path, FalconH1Config, "FalconH1ForCausalLM")


def test_a_hybrid_keeps_checkpoints_for_the_prefix_cache(resolve, tmp_path):
    args = _resolve_target(resolve, tmp_path, Qwen3NextConfig, "Qwen3NextForCausalLM")
    assert args.mamba_radix_cache_strategy == "extra_buffer" and not args.disable_radix_cache


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--enable-linear-replayssm-spec", "ReplaySSM with a hybrid model"),
        ("--mamba-radix-cache-strategy no_buffer", "another way to checkpoint"),
        ("--enable-hierarchical-cache", r"\(--enable-hierarchical-cache\)"),
        ("--enable-mixed-chunk", r"\(--enable-mixed-chunk\)"),
        ("--speculative-ddtree-budget 65", "a budget of 65 with a hybrid model.*at most 64"),
        ("--mamba-track-interval 64", "--mamba-track-interval 64.*at least 66"),
    ],
)
def test_what_a_hybrid_cannot_have_is_named(resolve, tmp_path, flags, cause):
    with pytest.raises(UnsupportedError, match=cause):
        _resolve_target(resolve, tmp_path, Qwen3NextConfig, "Qwen3NextForCausalLM", flags)


_MARKOV = {"markov_rank": 64, "markov_head_type": "vanilla"}


def _resolve_drafter(resolve, folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return resolve(f"{DDTREE} --speculative-draft-model-path {folder}")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DFlash", {"draft_vocab_size": 700}),
        ("DFlash2", {"selector_rank": 64, "selector_top_k": 16}),
        ("DSpark", {**_MARKOV, "sample_from_anchor": True}),
        ("DSpark", {**_MARKOV, "sample_from_anchor": False}),
    ],
)
def test_a_drafter_saved_by_speculators_keeps_its_block(resolve, tmp_path, kind, settings):
    config = drafters.speculators_config(kind, **settings)
    assert widths(_resolve_drafter(resolve, tmp_path, config)) == (33, 8)


def test_sglangs_own_dspark_layout_counts_the_rows_that_draft(resolve, tmp_path):
    drafter = drafters.write_markov(tmp_path)
    assert widths(resolve(f"{DDTREE} --speculative-draft-model-path {drafter}")) == (33, 8)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"markov_head_type": "rnn"}, "reads more of a path than its last token"),
        ({"aux_hidden_state_layer_ids": None}, "lacks aux_hidden_state_layer_ids"),
        ({"aux_hidden_state_layer_ids": [1, 2, 5]}, "it reads layer 4 of 4"),
    ],
)
def test_a_dspark_drafter_that_cannot_serve_is_refused(resolve, tmp_path, changes, cause):
    with pytest.raises(UnsupportedError, match=cause):
        _resolve_drafter(
            resolve, tmp_path, drafters.speculators_config("DSpark", **_MARKOV | changes)
        )
