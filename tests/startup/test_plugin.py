"""Start-up: what the plugin does to SGLang's arguments, and what it refuses."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

from sglang_ddtree import paths, plugin
from sglang_ddtree.compat import hooks, release
from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.ops.compiler import CompileError

EAGLE3 = f"--speculative-algorithm EAGLE3 --speculative-draft-model-path {paths.MODELS}/eagle3"
TREE = "--speculative-num-steps 3 --speculative-eagle-topk 4 --speculative-num-draft-tokens 8"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp-size 2 --attn-cp-size 2", r"context parallelism \(--attn-cp-size 2\)"),
        ("--enable-prefill-cp", "context parallelism"),
        ("--kv-cache-dtype nvfp4", "an FP4 KV cache.*Use auto or fp8_e4m3"),
        ("--kv-cache-dtype fp4_mx_block16", "an FP4 KV cache"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2"),
        ("--enable-unified-memory", "--enable-unified-memory"),
        ("--enable-page-major-kv-layout", "--enable-page-major-kv-layout"),
        ("--enable-kv-cache-sharding", "--enable-kv-cache-sharding"),
        ("--enable-two-batch-overlap", "--enable-two-batch-overlap"),
        ("--enable-deterministic-inference", "--enable-deterministic-inference"),
        ("--speculative-algorithm NGRAM", "--speculative-algorithm NGRAM.*Use one of EAGLE"),
        ("--device xpu", "--device xpu"),
    ],
)
def test_refusals_name_the_cause_and_the_remedy(resolve, flags, cause):
    with pytest.raises(UnsupportedError, match=f"(?s){cause}.*Or add: --attention-backend triton"):
        resolve(flags)


def test_a_missing_compiler_is_refused_before_weights_load(resolve, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(CompileError, match="no bin/nvcc.*point CUDA_HOME"):
        resolve("--device cuda")


def test_an_old_flashinfer_is_refused(resolve, monkeypatch):
    monkeypatch.delenv("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK", raising=False)
    demanding = dataclasses.replace(release.INSTALLED, oldest_flashinfer="99.0")
    monkeypatch.setattr(release, "INSTALLED", demanding)
    with pytest.raises(Exception, match="pip install flashinfer-python==99.0"):
        resolve("--device cuda")


def test_paged_trees_need_no_further_flag(resolve):
    args = resolve(f"{EAGLE3} {TREE} --page-size 64")
    assert (args.attention_backend, args.page_size, args.device) == ("ddtree", 64, "cpu")
    assert args.speculative_draft_attention_backend == "ddtree"


def test_the_users_draft_backend_is_kept(resolve):
    args = resolve(f"{EAGLE3} {TREE} --speculative-draft-attention-backend flashinfer")
    assert args.speculative_draft_attention_backend == "flashinfer"


def test_naming_us_for_decode_alone_still_verifies_on_our_kernel(resolve):
    backends = "--attention-backend torch_native --decode-attention-backend ddtree"
    assert resolve(f"{EAGLE3} {TREE}", backends).speculative_attention_mode == "decode"


def test_other_backends_are_left_alone(resolve):
    args = resolve("--speculative-algorithm NGRAM", "--attention-backend torch_native")
    assert args.speculative_draft_attention_backend is None
    assert "TRITON_INTERPRET" not in os.environ


def test_loading_the_plugin_imports_nothing_heavy():
    code = (
        "import json, sys\n"
        "from sglang.srt import plugins, server_args\n"
        "plugins.load_plugins()\n"
        "assert 'ddtree' in server_args.ATTENTION_BACKEND_CHOICES\n"
        "print(json.dumps(list(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    modules = set(json.loads(done.stdout.splitlines()[-1]))
    assert "sglang_ddtree.plugin" in modules
    assert not modules & {"sglang_ddtree.ops", "sglang_ddtree.speculation.scheduling"}
    assert "sglang.srt.managers.scheduler" not in modules


@pytest.fixture
def register_again(monkeypatch):
    monkeypatch.setattr(plugin, "_failure", None)

    def run(*argv):
        monkeypatch.setattr(sys, "argv", ["sglang", *argv])
        plugin.register()

    return run


def test_an_untested_release_stops_only_servers_that_use_us(register_again, monkeypatch):
    monkeypatch.setattr(release, "version", lambda name: "0.5.24")
    register_again("--attention-backend", "triton")
    with pytest.raises(UnsupportedError, match="SGLang 0.5.24.*sglang==0.5.23"):
        plugin._create_backend(runner=None)
    with pytest.raises(SystemExit, match="SGLang 0.5.24.*sglang==0.5.23"):
        register_again("--attention-backend=ddtree")


def test_an_argument_hook_that_does_not_apply_stops_start_up(register_again, monkeypatch):
    monkeypatch.setattr("sglang.srt.arg_groups.resolution_hooks._OVERRIDABLE_HOOKS", frozenset())
    with pytest.raises(SystemExit, match="could not hook into SGLang.*not an overridable"):
        register_again("--attention-backend", "ddtree")


def test_a_method_hook_that_does_not_apply_stops_start_up():
    target = "sglang.srt.server_args.ServerArgs.renamed_in_a_later_release"
    with pytest.raises(UnsupportedError, match=f"could not hook {target}"):
        hooks.wrap(target, lambda original: original())
