"""The patches, against the real SGLang and FlashInfer."""

import functools
import json
import math
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.runtime_context import override_platform

from sglang_ddtree.doctor import allreduce
from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.launch import gpus
from sglang_ddtree.measure import chat
from sglang_ddtree.ops import compiler
from sglang_ddtree.patches import (
    allreduce_fusion,
    kimi_drafting,
    prefix_merge,
    selection,
    symmetric_memory,
)
from sglang_ddtree.patches.status import NOT_SM120, State
from tests.ops.test_build import needs_nvcc
from tests.support.ranks import run_two
from tests.support.servers import assert_greedy, on
from tests.support.setup import ON_GPU

FUSION = "--tp-size 2 --flashinfer-allreduce-fusion-backend trtllm"


@on("eagle3-chain", "eagle3-mla", "ddtree-tensor-parallel")
def test_kimis_wrapper_is_served_with_only_what_it_lacks_added(served):
    patches = served.server.info()["patches"]
    if served.name == "eagle3-mla":
        assert patches["kimi-drafting"]["state"] == "already upstream"
        assert ("ddtree" if ON_GPU else "torch") in served.server.info()["attention"]["drafter"][
            "decode"
        ]
    else:
        assert patches["kimi-drafting"]["state"] == "applied"
        assert ", ".join(kimi_drafting.METHODS) in patches["kimi-drafting"]["reason"]
    assert (
        patches["allreduce-fusion"]["state"] == patches["symmetric-memory"]["state"] == "not needed"
    )
    prompt = chat.held_out_prompts()[3]
    assert_greedy(served, prompt, chat.ask(served.client, prompt, 12).tokens)


@on("ddtree-tensor-parallel")
def test_a_server_holds_the_contest_and_the_doctor_reads_it(served):
    assert served.server.log().count("all-reduce contest, plain") == 1
    results = served.server.info()["allreduce"]
    assert [finding.status for finding in allreduce.judge(results)] == ["ok", "ok"]
    assert {1, 16, 17, 512} < {row["tokens"] for row in results["with_norm"] if row["unfused"] > 0}


@pytest.fixture(scope="module")
def on_sm120(tmp_path_factory):
    if ON_GPU:
        pytest.skip("presents a CPU as SM120")
    env = {"FLASHINFER_CUDA_ARCH_LIST": "12.0f", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    ranks = run_two("tests.support.sm120_probe", tmp_path_factory.mktemp("sm120"), **env)
    assert [rank.returncode for rank in ranks] == [0, 0], [r.stderr[-2000:] for r in ranks]
    first, second = (json.loads(rank.stdout.splitlines()[-1]) for rank in ranks)
    assert first == second
    return first


def test_the_gates_open_once_and_only_for_what_the_contest_has_checked(on_sm120):
    assert on_sm120["stock"] == {"backend": None, "preflight": False, "fuses": []}
    opened = {"backend": "trtllm", "preflight": 3}
    assert on_sm120["before the contest"] == {**opened, "fuses": [], "reduces with": "nccl"}
    assert on_sm120["repeating added hooks"] == 0
    states = {name: status.partition(":")[0] for name, status in on_sm120["patches"].items()}
    assert states["symmetric-memory"] == states["allreduce-fusion"] == "applied"
    assert states["first-rank-picks"] == states["memory-reserve"] == "applied"
    assert states["kimi-drafting"] == states["prefix-merge"] == "not needed"


def test_fusion_runs_where_it_is_right_and_nothing_is_quicker(on_sm120):
    """It is made wrong up to 16 tokens. It is the fastest up to about 100, and is
    slower than two-shot from there."""
    fused = {row["tokens"]: row["fused"] for row in on_sm120["report"]["with_norm"]}
    assert (fused[16], fused[2049]) == ("wrong", "declined")
    assert on_sm120["after"]["fuses"] == [17, 64]


def test_each_size_takes_its_winner(on_sm120):
    winners = ["plain", "plain", "two_shot", "two_shot", "two_shot", "nccl"]
    assert list(on_sm120["kernels"].values()) == winners
    assert on_sm120["another width"] == "nccl"
    assert on_sm120["multimem callers see"] == {"disabled": True, "buffer": None}


def test_the_buffers_of_a_path_that_wins_nowhere_are_freed(on_sm120):
    assert on_sm120["buffers of winners"] == {"fusion": 2, "symmetric": True}
    assert on_sm120["buffers of losers"] == {"fusion": 0, "symmetric": False}
    assert on_sm120["after losing"] == {"fuses": [], "reduces with": "nccl"}


def test_symmetric_memory_is_left_out_unless_every_pair_has_atomics(monkeypatch):
    from sglang.srt.distributed.device_communicators import torch_symm_mem

    monkeypatch.setattr(gpus, "gpu_count", lambda: 8)
    monkeypatch.setattr(gpus, "has_native_atomics", lambda *pair: pair != (5, 2))
    with override_platform(is_sm120=True):
        status = symmetric_memory.apply.__wrapped__()
        assert str(status) == "left out: 1 of 56 pairs of GPUs lack peer atomics, such as (5, 2)"
        monkeypatch.setattr(gpus, "gpu_count", lambda: 1)
        assert "no second GPU" in symmetric_memory.apply.__wrapped__().reason
    assert 12 not in torch_symm_mem.TORCH_SYMM_MEM_ALL_REDUCE_MAX_SIZES  # so SGLang leaves it off


@pytest.mark.parametrize("returned_base", [2, math.e])
@pytest.mark.parametrize("merged_base", [2, math.e])
def test_prefix_chunks_weigh_rightly_whichever_side_is_mended(
    returned_base, merged_base, monkeypatch
):
    layer = SimpleNamespace(scaling=0.1, head_dim=192)

    def attend(runner, q, k, v, layer, batch):
        scores = torch.einsum("qhd,khd->qhk", q, k) * layer.scaling
        out = torch.einsum("qhk,khd->qhd", scores.softmax(-1), v)
        return out, scores.logsumexp(-1) / math.log(returned_base)

    def merge(out, lse, other_out, other_lse):
        share = torch.sigmoid((lse - other_lse) * math.log(merged_base))[..., None]
        return share * out + (1 - share) * other_out, None

    monkeypatch.setattr(prefix_merge, "_merge_state", lambda: merge)
    torch.manual_seed(0)
    q, k, v = torch.randn(1, 2, 192), torch.randn(40, 2, 192), torch.randn(40, 2, 128)
    patched = functools.partial(prefix_merge.Rescaler().forward, attend, None, q)
    own, prefix = (patched(k[keys], v[keys], layer, None) for keys in (slice(1), slice(1, 40)))
    torch.testing.assert_close(merge(*own, *prefix)[0], attend(None, q, k, v, layer, None)[0])


def test_nothing_is_patched_on_another_gpu():
    with override_platform(is_sm120=False):
        assert allreduce_fusion.apply.__wrapped__() is NOT_SM120
        assert symmetric_memory.apply.__wrapped__() is NOT_SM120


def test_sglang_does_not_fuse_on_sm120_unless_it_is_asked(resolve):
    with override_platform(is_sm90=False, is_sm100=False, is_sm120=True):  # whatever GPU is here
        assert resolve("--tp-size 2").flashinfer_allreduce_fusion_backend is None
        assert resolve(FUSION).flashinfer_allreduce_fusion_backend == "trtllm"


def test_the_flags_that_a_hang_names_undo_a_configs(resolve):
    off = f"{symmetric_memory.OFF_FLAG} {allreduce_fusion.OFF_FLAG}"
    assert resolve(f"{FUSION} --enable-torch-symm-mem").enable_torch_symm_mem
    assert not resolve(FUSION).enable_torch_symm_mem
    args = resolve(f"{FUSION} --enable-torch-symm-mem {off}")
    assert not args.enable_torch_symm_mem and args.flashinfer_allreduce_fusion_backend is None


@pytest.mark.parametrize(("backend", "is_multi_node"), [("mnnvl", False), ("trtllm", True)])
def test_fusion_that_needs_multicast_is_refused(backend, is_multi_node):
    with pytest.raises(UnsupportedError, match=allreduce_fusion.OFF_FLAG):
        allreduce_fusion._resolve_backend(None, backend, is_multi_node)


@pytest.fixture
def old_headers(tmp_path):
    """FlashInfer's, with the guard that they had before it supported SM120."""
    from flashinfer.jit import env

    shutil.copytree(env.FLASHINFER_INCLUDE_DIR, tmp_path / "include")
    header = tmp_path / "include" / "flashinfer" / "comm" / "trtllm_allreduce.cuh"
    guard = "(__CUDA_ARCH__ >= 900)"
    header.write_text(header.read_text().replace(guard, f"{guard} && (__CUDA_ARCH__ < 1200)"))
    return tmp_path / "include"


def test_a_flashinfer_without_sm120_is_refused(old_headers, resolve, monkeypatch):
    resolve(FUSION)
    monkeypatch.setattr("flashinfer.jit.env.FLASHINFER_INCLUDE_DIR", old_headers)
    monkeypatch.setattr(allreduce_fusion, "apply", allreduce_fusion.apply.__wrapped__)
    with override_platform(is_sm120=True):
        assert allreduce_fusion.apply().state is State.REFUSED
        with pytest.raises(
            UnsupportedError, match="garbage at 16 tokens.*0.7.2.*--enforce-disable"
        ):
            selection.apply_wanted(resolve.server_args)


_SMALL_BATCH_KERNELS = {
    "trtllm_allreduce": "reduce_fusion::lamport_style_one_shot_all_reduce_norm_kernel"
    "<1, nv_bfloat16, 8, false, true>",
    "trtllm_allreduce_fusion": "allreduce_fusion_kernel_oneshot_lamport"
    "<AllReduceFusionPattern::kARResidualRMSNorm, nv_bfloat16, 8, true>",
}


def stores_on_sm120(include, header, folder):
    """The whole module takes minutes to compile, so this takes one kernel of it."""
    from flashinfer.jit import env

    source = folder / "kernel.cu"
    source.write_text(
        f'#include "flashinfer/comm/{header}.cuh"\n'
        f"using namespace flashinfer::{header};\n"
        f"void* kernel = (void*){_SMALL_BATCH_KERNELS[header]};\n"
    )
    includes = [include, env.SPDLOG_INCLUDE_DIR, *env.CUTLASS_INCLUDE_DIRS, *env.CCCL_INCLUDE_DIRS]
    command = [
        compiler.find_nvcc(),
        "-std=c++17",
        "-arch=sm_120",
        "-ptx",
        "-o",
        folder / "kernel.ptx",
    ]
    command += ["--expt-relaxed-constexpr", *(f"-I{path}" for path in includes), source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return len(re.findall(r"\bst\.", (folder / "kernel.ptx").read_text()))


@needs_nvcc
def test_flashinfers_small_batch_kernels_are_not_empty_on_sm120(old_headers, tmp_path):
    from flashinfer.jit import env

    if ON_GPU and allreduce_fusion._flashinfer_obstacle():
        pytest.skip("this FlashInfer is older than SGLang needs")
    for header in _SMALL_BATCH_KERNELS:
        assert (
            stores_on_sm120(env.FLASHINFER_INCLUDE_DIR, header, tmp_path) >= 8
        )  # one to each rank
    assert stores_on_sm120(old_headers, "trtllm_allreduce", tmp_path) == 0
