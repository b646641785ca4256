"""The server set-ups under test. They run on the GPU if there is one, else on the CPU."""

import itertools
import shlex
import subprocess
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from bench import defrag_plugin, plugins
from sglang_ddtree import ranks
from sglang_ddtree.cli.server import Server
from sglang_ddtree.speculation.governor.ladder import OFF
from tests import kimi, models, rigging, warm

ON_GPU = torch.cuda.is_available()
CONTEXT = 640
ADMIN_KEY = "for-operators"
_COMMON = f"--context-length {CONTEXT} --chunked-prefill-size 128 --max-total-tokens 8192"
_CHAIN = "--speculative-eagle-topk 1 --speculative-num-steps 3 --speculative-num-draft-tokens 4"
_PREFILL_GRAPHS = "--cuda-graph-backend-prefill breakable"  # SGLang's default
_OWN_DRAFTER = "--speculative-algorithm STANDALONE"
_PARSERS = "--reasoning-parser kimi_k2 --tool-call-parser kimi_k2"
_TWO_CPU_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}


@dataclass(frozen=True)
class Setup:
    config: str
    flags: str = ""
    least_tokens_per_step: float = 1.0
    prefill: str = "triton"  # on a GPU
    write_model: object = None
    write_drafter: object = None
    env: dict = field(default_factory=dict)
    needs: str | None = None  # "gpu" or "cpu"
    general: bool = True  # else only the tests that name it use it
    as_kimi: bool = False  # the bundled target, inside Kimi K2.5's wrapper
    defrags: bool = False
    governed: bool = False  # and forced to its widest, unless a test says otherwise

    @property
    def rounding(self):
        """How far a logit may lie from transformers' in float32."""
        return 1e-3 if not ON_GPU else 1.0 if "fp8" in self.flags else 0.3

    @property
    def uses_graphs(self):
        return "--disable-decode-cuda-graph" not in self.flags

    @property
    def waits_each_step(self):
        """SGLang itself waits for the GPU without overlap, and to copy pages for an EAGLE tree."""
        is_tree = "eagle3" in self.config or _OWN_DRAFTER in self.flags
        return (is_tree and "--page-size" in self.flags) or "--disable-overlap" in self.flags

    def start(self, folder):
        model = self.write_model(folder / "target") if self.write_model else models.TARGET
        flags = kimi.write_target(folder / "kimi") if self.as_kimi else ["--model-path", str(model)]
        flags += shlex.split(f"{_COMMON} {self.flags}")
        if self.write_drafter:
            flags += ["--speculative-draft-model-path", str(self.write_drafter(folder / "drafter"))]
        flags += ["--ddtree-governor", "auto" if self.governed else "off"]
        is_rigged = self.governed or self.config == "demo-ddtree"
        env = plugins.environment(rigging.__name__, folder / "plugin") if is_rigged else {}
        env["HF_MODULES_CACHE"] = str(folder / "modules")
        if self.defrags:
            flags += ["--ddtree-defrag", "auto"]
            env.update(plugins.environment(defrag_plugin.__name__, folder / "plugin"))
        flags += ["--admin-api-key", ADMIN_KEY]
        starter = subprocess if ON_GPU else warm.SUBPROCESS
        with mock.patch("sglang_ddtree.cli.server.subprocess", starter):
            return Server(self.config, *flags, env={**env, **self.env}), model


SETUPS = {
    "reference": Setup("demo-plain", f"--disable-overlap-schedule {_PARSERS}"),
    "plain": Setup("demo-plain", needs="gpu", defrags=True),
    "eagle3-chain": Setup(
        "demo-eagle3", _CHAIN, 1.8, env=rigging.OLD_KIMI, as_kimi=True, governed=True
    ),
    "eagle3-mla": Setup(
        "demo-eagle3",
        _CHAIN,
        write_drafter=kimi.write_mla_drafter,
        as_kimi=True,
        governed=True,
        general=False,
    ),
    "eagle3-tree": Setup("demo-eagle3", "", 2.2, governed=True, defrags=True),
    "eagle3-paged-tree": Setup(
        "demo-eagle3", "--page-size 16", 2.2, needs="gpu", governed=True, defrags=True
    ),
    "dflash": Setup("demo-dflash", "--enable-metrics", 2.0, governed=True, defrags=True),
    # The target drafts for itself, 3 deep. SGLang hides the prompt's first token from a drafter,
    # which costs a chain 0.3 of its 4 tokens a step; losing more means a fault in its attention.
    "mla-drafter-paged-tree": Setup(
        "demo-plain",
        f"{_OWN_DRAFTER} --page-size 16 --speculative-eagle-topk 2 --speculative-num-steps 3 "
        "--speculative-num-draft-tokens 11",
        3.6,
        write_drafter=models.write_target_as_drafter,
    ),
    "not-mla": Setup("demo-plain", write_model=models.write_qwen3),
    "mla-drafter-chain": Setup(
        "demo-plain",
        f"{_OWN_DRAFTER} {_CHAIN} --dtype float16",
        3.5,
        write_drafter=models.write_target_as_drafter,
        needs="gpu",
    ),
    "eager": Setup("demo-dflash", "--disable-decode-cuda-graph --page-size 64", 2.0, needs="gpu"),
    "draft-window": Setup(
        "demo-dflash", "--speculative-draft-window-size 64", 2.0, needs="gpu", governed=True
    ),
    "adaptive": Setup("demo-eagle3", f"{_CHAIN} --speculative-adaptive", 1.5, needs="gpu"),
    "split-flags": Setup(
        "demo-eagle3",
        "--prefill-attention-backend triton",
        2.2,
        env={"SGLANG_ENABLE_OVERLAP_PLAN_STREAM": "1"},
        governed=True,
        needs="gpu",
    ),
    "prefill-graphs": Setup("demo-dflash", _PREFILL_GRAPHS, 2.0, needs="gpu"),
    "wide-prefill-graphs": Setup(
        "demo-eagle3",
        _PREFILL_GRAPHS,
        2.2,
        "flashinfer",
        models.write_wide_target,
        needs="gpu",
    ),
    "wide-fp8": Setup(
        "demo-dflash",
        "--kv-cache-dtype fp8_e4m3",
        2.0,
        "flashinfer",
        models.write_wide_target,
        # Small enough that these prompts meet each of FlashInfer's three prefill paths.
        env={"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "64", "SGLANG_MAX_KV_CHUNK_CAPACITY": "256"},
        needs="gpu",
    ),
    "ddtree": Setup(
        "demo-ddtree",
        f"--page-size 16 --random-seed 0 --cuda-graph-bs-decode 1 4 8 {_PARSERS}",
        3.0,
        env=rigging.SIMULATED_GRAPHS,
        governed=True,
    ),
    # The tree is narrower than the drafter's block.
    "ddtree-tensor-parallel": Setup(
        "demo-ddtree",
        "--tp-size 2 --page-size 64 --speculative-ddtree-budget 6 --cuda-graph-bs-decode 4 "
        f"--random-seed 0 {_PARSERS}",
        2.0,
        env={
            **rigging.SIMULATED_GRAPHS,
            **_TWO_CPU_RANKS,
            **rigging.OLD_KIMI,
            **rigging.SLOW_RANK,
            ranks.ALWAYS_CONTEST: "1",
        },
        as_kimi=True,
        needs="cpu",
        governed=True,
        defrags=True,
        general=False,
    ),
    "ddtree-small-pool": Setup(
        "demo-ddtree",
        "--max-total-tokens 128 --speculative-draft-window-size 32 --cuda-graph-bs-decode 2",
        env=rigging.SIMULATED_GRAPHS,
        general=False,
        governed=True,
        defrags=True,
    ),
    "ddtree-not-mla": Setup(
        "demo-ddtree",
        "--speculative-draft-window-size 64",
        write_model=models.write_qwen3,
        write_drafter=models.write_qwen3_drafter,
        needs="gpu",
        defrags=True,
        governed=True,
    ),
    # It has no MLA either, and on a CPU it verifies on Triton's kernel in the interpreter.
    "ddtree-images": Setup(
        "demo-ddtree",
        "--mm-attention-backend sdpa --speculative-ddtree-budget 256 --max-running-requests 2",
        write_model=models.write_qwen3_vl,
        write_drafter=models.write_qwen3_drafter,
        env={**rigging.SIMULATED_GRAPHS, **rigging.INTERPRETED_TRITON},
        general=False,
    ),
    "ddtree-eager": Setup(
        "demo-ddtree", "--disable-decode-cuda-graph --page-size 64", 3.0, needs="gpu", governed=True
    ),
    "ddtree-wide-fp8": Setup(
        "demo-ddtree",
        f"--kv-cache-dtype fp8_e4m3 {_PREFILL_GRAPHS}",
        3.0,
        "flashinfer",
        models.write_wide_target,
        needs="gpu",
        defrags=True,
    ),
}


def on(*names):
    """Runs a test with each of these servers as `served`."""
    marks = {
        None: [],
        "cpu": [pytest.mark.skipif(ON_GPU, reason="runs on a CPU server")],
        "gpu": [pytest.mark.gpu],
    }
    params = [pytest.param(name, marks=marks[SETUPS[name].needs]) for name in names]
    return pytest.mark.parametrize("served", params, indirect=True, scope="session")


def governor_of(running):
    return running.server.info()["governor"]


def force(running, width=None):
    """By default, the widest."""
    width = governor_of(running)["widths"][-1] if width is None else width
    body = {"server_args": {"ddtree_width": width}}
    assert running.server.call("/set_internal_state", body) == [True]


def switching(running):
    """`custom_params` for every width, between one, two and three steps without speculation."""
    drafting = governor_of(running)["widths"][1:]
    pauses = itertools.cycle([[OFF], [OFF] * 2, [OFF] * 3])
    return {"widths": [w for width in drafting * 2 for w in (width, width, *next(pauses))]}


def assert_greedy(served, prompt, tokens):
    """Each token is transformers' float32 choice, but for rounding in the server's dtypes."""
    shortfalls = models.shortfalls(served.model, prompt, tokens)
    assert shortfalls.max() < served.setup.rounding
    assert shortfalls.mean() < served.setup.rounding / 25


def generate(running, requests):
    """Sends pairs of prompt tokens and sampling parameters at once, so that they share batches."""
    prompts, params = zip(*requests, strict=True)
    body = {"input_ids": prompts, "sampling_params": params, "return_logprob": True}
    return [
        SimpleNamespace(
            tokens=reply["output_ids"],
            log_probs=[entry[0] for entry in reply["meta_info"]["output_token_logprobs"]],
            meta=reply["meta_info"],
        )
        for reply in running.server.call("/generate", body)
    ]
