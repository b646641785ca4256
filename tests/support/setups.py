"""The server set-ups under test."""

import functools

from bench.lib import defrag_plugin, sm120_plugin, stand_in
from sglang_ddtree.names import ALWAYS_CONTEST
from sglang_ddtree.ops import tuning
from tests.support import drafters, faults, host_cache, kimi, models, rigging, torch_marlin
from tests.support.setup import ON_GPU, OWN_DRAFTER, Setup, Shipped, ShippedOnStandIn

_CHAIN = "--speculative-eagle-topk 1 --speculative-num-steps 3 --speculative-num-draft-tokens 4"
_SMALL_EAGLE = "--max-total-tokens 128 --speculative-num-steps 5"
_PREFILL_GRAPHS = "--cuda-graph-backend-prefill breakable"  # SGLang's default
_PARSERS = "--reasoning-parser kimi_k2 --tool-call-parser kimi_k2"
_SMALL_CHUNKS = {
    "SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "64",
    "SGLANG_MAX_KV_CHUNK_CAPACITY": "128",
}
_SESSIONS = "--enable-streaming-session"
_MIXED = "--enable-mixed-chunk"
_HOST_CACHE = "--enable-hierarchical-cache --hicache-ratio 8 " + host_cache.FLAGS * (not ON_GPU)
_FLASHINFER = "--prefill-attention-backend flashinfer"
_FP8 = "--kv-cache-dtype fp8_e4m3"
_UNCUT_VIDEOS = '{"video":{"size":{"shortest_edge":1,"longest_edge":99999999}}}'  # as Qwen2.5-VL's


def _prefilling(flags="", env=None, **fields):
    """The long target, with FlashInfer as sm_120 has it."""
    return Setup(
        **{"config": "demo-plain", "group": "prefill", **fields},
        flags=f"--context-length 4096 {flags}",
        env={**sm120_plugin.ON_SM120S_PATHS, **(env or {})},
        write_model=models.write_long_target,
        needs="gpu",
        general=False,
    )


def _turns(flags="", **fields):
    """For ragged prefills over prefixes of several chunks. A CPU takes an eighth of each size."""
    sizes = "--context-length 8192 --chunked-prefill-size 4096 --max-total-tokens 32768"
    chunks = {"SGLANG_MAX_KV_CHUNK_CAPACITY": "1024" if ON_GPU else "128"}
    early = {} if ON_GPU else faults.EARLY_CROSSOVERS
    return Setup(
        "demo-plain",
        f"{sizes} --cuda-graph-bs-decode 1 {_PREFILL_GRAPHS * ON_GPU} {flags}",
        env={**sm120_plugin.ON_SM120S_PATHS, **chunks, **early, **fields.pop("env", {})},
        write_model=models.write_long_target,
        general=False,
        group="prefill",
        peers=("triton-prefill", *["turns-flashinfer-fp8"] * (flags.endswith(_FP8))) * ON_GPU,
        **fields,
    )


def _long(flags="", **fields):
    """DDTREE and the sliding drafter, with SGLang's default thresholds."""
    limits = f"--context-length {models.LONG_CONTEXT} --max-total-tokens 210000"
    return _prefilling(
        f"{limits} --chunked-prefill-size 8192 --cuda-graph-bs-decode 1 {flags}",
        config="demo-ddtree",
        write_drafter=models.write_sliding_drafter,
        **fields,
    )


def _on_two_ranks(kind, peer="kimi-one-rank", **fields):
    env = {ALWAYS_CONTEST: "1", **faults.NOISY_RANK}
    return Shipped(f"kimi-k2.6-{kind}", ranks=2, env=env, peers=(peer,), **fields)


def _sharded(config, flags, ranks=2, **fields):
    """Graphs of one size, so that most batches are padded."""
    env = {**rigging.SIMULATED_GRAPHS, **fields.pop("env", {})}
    return Setup(
        config,
        f"--dcp-size {ranks} --cuda-graph-bs-decode 8 --random-seed 0 {flags}",
        **{"general": False, "governed": config != "demo-plain", "group": "sharded", **fields},
        ranks=ranks,
        env=env,
    )


def _hybrid(config, flags, **fields):
    """Graphs of one size, so that most batches are padded. A checkpoint every 64 tokens."""
    sizes = "--max-mamba-cache-size 24 --mamba-track-interval 64 --speculative-ddtree-budget 16"
    return Setup(
        config,
        f"{sizes} --cuda-graph-bs-decode 2 --max-total-tokens 400 {flags}",
        **{"env": rigging.SIMULATED_GRAPHS, "general": False, "governed": True, **fields},
        group="hybrid",
    )


def _fused(flags="", **fields):
    """With Kimi's kind of experts, unless `fields` name a model. On a CPU, the kernels' own source
    in the simulator."""
    simulated = {} if ON_GPU else rigging.SIMULATED_KERNELS | faults.UNTIMED_LAYERS
    users = 8 if ON_GPU else 1
    return Setup(
        "demo-plain",
        "--speculative-algorithm DDTREE --speculative-ddtree-budget 3 --dtype bfloat16 "
        f"--cuda-graph-max-bs-decode {users} --max-running-requests {users} "
        f"--skip-server-warmup --disable-shared-experts-fusion {flags}",
        **{"write_model": kimi.write_int4_target, "as_kimi": True, **fields},
        env={**simulated, **faults.OURS_WIN},
        plugins=(defrag_plugin,) if ON_GPU else (torch_marlin,),  # the first, for the soak
        governed=True,
        general=False,
    )


def _with_kimis_room(ranks):
    """No graphs, whose capture would take minutes over sockets."""
    return ShippedOnStandIn(
        "kimi-k2.6-ddtree",
        f"--dcp-size {ranks} --disable-decode-cuda-graph --disable-prefill-cuda-graph",
        shape=stand_in.Shape(ranks=ranks, vocab=kimi.VOCAB),
        ranks=ranks,
        env={faults.SHOWN_BYTES: str(kimi.SPARE_BYTES)},
        group="capacity",
        peers=("stand-in-whole",) * (ranks > 1),
    )


SETUPS = {
    "reference": Setup("demo-plain", f"--disable-overlap-schedule {_PARSERS}"),
    "two-front-ends": Setup(
        "demo-dflash",
        f"--tokenizer-worker-num 2 --enable-strict-thinking {_PARSERS}",
        general=False,
        env={"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"},  # their imports are slow
        admin_key=None,
        is_forked=False,
    ),
    "plain": Setup("demo-plain", needs="gpu", defrags=True),
    "eagle3-chain": Setup(
        "demo-eagle3",
        f"{_CHAIN} --speculative-ddtree-budget 8 --cuda-graph-bs-decode 1 4",
        1.8,
        env=rigging.OLD_KIMI | rigging.SIMULATED_GRAPHS,
        as_kimi=True,
        governed=True,
    ),
    "eagle3-mla": Setup(
        "demo-eagle3",
        _CHAIN,
        write_drafter=kimi.write_mla_drafter,
        as_kimi=True,
        governed=True,
        general=False,
    ),
    "eagle3-tree": Setup("demo-eagle3", _SESSIONS, 2.2, governed=True, defrags=True),
    "eagle3-paged-tree": Setup(
        "demo-eagle3", "--page-size 16", 2.2, needs="gpu", governed=True, defrags=True
    ),
    "dflash": Setup(
        "demo-dflash", f"--enable-metrics {_SESSIONS} {_MIXED}", 2.0, governed=True, defrags=True
    ),
    # The target drafts for itself, 3 deep. SGLang hides the prompt's first token from a drafter,
    # which costs a chain 0.3 of its 4 tokens a step; losing more means a fault in its attention.
    "mla-drafter-paged-tree": Setup(
        "demo-plain",
        f"{OWN_DRAFTER} --page-size 16 --speculative-eagle-topk 2 --speculative-num-steps 3 "
        "--speculative-num-draft-tokens 11",
        3.6,
        write_drafter=models.write_target_as_drafter,
    ),
    "not-mla": Setup("demo-plain", write_model=models.write_qwen3),
    "mla-drafter-chain": Setup(
        "demo-plain",
        f"{OWN_DRAFTER} {_CHAIN} --dtype float16",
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
        "ddtree",
        models.write_wide_target,
        needs="gpu",
    ),
    "wide-fp8": Setup(
        "demo-dflash",
        _FP8,
        2.0,
        "ddtree",
        models.write_wide_target,
        env={"SGLANG_MAX_KV_CHUNK_CAPACITY": "256"},  # so that these prompts meet chunked prefixes
        needs="gpu",
    ),
    "ddtree": Setup(
        "demo-ddtree",
        f"--page-size 16 --random-seed 0 --cuda-graph-bs-decode 1 4 8 {_PARSERS} {_SESSIONS}",
        3.0,
        env=rigging.SIMULATED_GRAPHS | ({} if ON_GPU else faults.PLANTED),
        governed=True,
    ),
    # The tree is narrower than the drafter's block.
    "ddtree-tensor-parallel": Setup(
        "demo-ddtree",
        "--page-size 64 --speculative-ddtree-budget 6 --cuda-graph-bs-decode 4 "
        f"--random-seed 0 {_PARSERS}",
        2.0,
        env={
            **rigging.SIMULATED_GRAPHS,
            **faults.NOISY_RANK,
            **rigging.OLD_KIMI,
            **rigging.SLOW_RANK,
            ALWAYS_CONTEST: "1",
        },
        as_kimi=True,
        ranks=2,
        governed=True,
        defrags=True,
        general=False,
    ),
    "ddtree-expert-parallel": Setup(
        "demo-ddtree",
        "--ep-size 2 --speculative-ddtree-budget 6 --cuda-graph-bs-decode 4 --ddtree-moe auto "
        "--ddtree-fused-layers auto",
        1.8,
        write_model=models.write_sparse_target,
        env={} if ON_GPU else faults.TORCH_EXPERTS,
        ranks=2,
        governed=True,
        general=False,
    ),
    "nextn": Setup(
        "demo-plain",
        f"--speculative-algorithm NEXTN {_CHAIN} {_MIXED}",
        write_model=models.write_target_with_head,
        env=faults.TORCH_HEAD_NORMS if ON_GPU else {},
        governed=True,
        general=False,
    ),
    "ddtree-agents": Setup(
        "demo-ddtree",
        f"{_MIXED} {_HOST_CACHE} --max-total-tokens 1024 --cuda-graph-bs-decode 1 4",
        env={**rigging.SIMULATED_GRAPHS, **({} if ON_GPU else faults.NO_PINNING)},
        plugins=() if ON_GPU else (host_cache,),
        governed=True,
        general=False,
    ),
    "one-rank": Setup("demo-ddtree", governed=True, general=False, group="sharded"),
    "one-rank-dflash": Setup("demo-dflash", governed=True, general=False, group="sharded"),
    "ddtree-sharded": _sharded(
        "demo-ddtree",
        f"--page-size 64 --speculative-draft-window-size 512 {_PARSERS}",
        env=faults.NOISY_RANK,
        peers=("one-rank",),
    ),
    # A rank holds 512 rows.
    "agents-sharded": _sharded(
        "demo-ddtree",
        f"{_MIXED} {_HOST_CACHE} {_SESSIONS} --max-total-tokens 512 --dcp-replicate-q-proj",
        write_model=models.write_wide_target,
        env=faults.EARLY_CROSSOVERS | ({} if ON_GPU else faults.NO_PINNING),
        plugins=() if ON_GPU else (host_cache,),
    ),
    "dflash-sharded": _sharded("demo-dflash", "", peers=("one-rank-dflash",)),
    "plain-sharded": _sharded("demo-plain", ""),
    # Our kernels prefill it, over a prefix of one chunk and of two.
    "ddtree-four-shards": _sharded(
        "demo-ddtree",
        _MIXED,
        ranks=4,
        write_model=models.write_wide_target,
        env={**faults.EARLY_CROSSOVERS, "SGLANG_MAX_KV_CHUNK_CAPACITY": "448"},
        peers=("one-rank",),
        needs="gpu",
    ),
    "copying": Setup(
        "demo-plain",
        f"--speculative-algorithm DDTREE --speculative-ddtree-budget 16 {_MIXED} {_PARSERS} "
        "--cuda-graph-bs-decode 1 8 --max-total-tokens 1024 --enable-metrics",
        1.1,
        env=rigging.SIMULATED_GRAPHS,
        governed=True,
    ),
    # The GPU's backend class, and our kernels' own source.
    "mla-kernel-source": Setup(
        "demo-plain",
        "--speculative-algorithm DDTREE --speculative-ddtree-budget 3 --dtype float16 "
        "--cuda-graph-bs-decode 1 --max-running-requests 1 --skip-server-warmup",
        env=rigging.SIMULATED_KERNELS,
        needs="cpu",
        governed=True,
        general=False,
    ),
    "fused": _fused(),
    "fused-two-ranks": _fused(_FP8, ranks=2, needs="gpu"),
    "fused-sharded": _fused(
        "--dcp-size 2", write_model=models.write_wide_sparse_target, as_kimi=False, ranks=2
    ),
    "dflash2": Setup(
        "demo-ddtree",
        "--speculative-ddtree-budget 16 --cuda-graph-bs-decode 4",
        3.0,
        write_drafter=drafters.write_dflash2,
        env=rigging.SIMULATED_GRAPHS,
        governed=True,
        general=False,
    ),
    "dspark": Setup(
        "demo-ddtree",
        "--speculative-ddtree-budget 16 --cuda-graph-bs-decode 4 --ddtree-copy off",
        write_drafter=drafters.write_remapped_dspark,
        env=rigging.SIMULATED_GRAPHS,
        ranks=2,
        governed=True,
        general=False,
    ),
    "smollm2": Setup(
        "demo-plain",
        "--speculative-algorithm DDTREE --speculative-ddtree-budget 15",
        write_model=models.fetch_smollm2,
        needs="cpu",
        general=False,
    ),
    "dflash-lora": Setup(
        "demo-dflash",
        "--enable-lora --max-lora-rank 16 --lora-target-modules down_proj"
        + " --lora-backend torch_native" * (not ON_GPU),
        env={} if ON_GPU else faults.NO_PINNING,
        general=False,
    ),
    "ddtree-small-pool": Setup(
        "demo-ddtree",
        "--max-total-tokens 128 --speculative-draft-window-size 32 --cuda-graph-bs-decode 2 "
        "--ddtree-copy off",
        env=rigging.SIMULATED_GRAPHS,
        general=False,
        governed=True,
        defrags=True,
    ),
    "eagle3-small-pool": Setup(
        "demo-eagle3", _SMALL_EAGLE, general=False, plugins=(rigging,), peers=("eagle3-sglang",)
    ),
    # Beside this feature SGLang's own step runs.
    "eagle3-sglang": Setup(
        "demo-eagle3", f"{_SMALL_EAGLE} --enable-custom-logit-processor", general=False
    ),
    "ddtree-not-mla": Setup(
        "demo-ddtree",
        f"--speculative-draft-window-size 64 {_PREFILL_GRAPHS}",
        write_model=models.write_qwen3,
        write_drafter=models.write_qwen3_drafter,
        needs="gpu",
        defrags=True,
        governed=True,
    ),
    "hybrid": _hybrid(
        "demo-ddtree",
        f"--mm-attention-backend sdpa {_PREFILL_GRAPHS * ON_GPU}",
        env=rigging.SIMULATED_GRAPHS | rigging.JOINED_AS_ON_SM120,
        write_model=models.write_qwen3_5,
        write_drafter=functools.partial(models.write_qwen3_drafter, target_layers=4),
    ),
    # Its logits are so flat that in bf16 even transformers draws 3% of its tokens outside a top 3.
    "hybrid-nextn": _hybrid(
        "demo-plain",
        "--mm-attention-backend sdpa --speculative-algorithm NEXTN --speculative-eagle-topk 2 "
        "--speculative-num-steps 3 --speculative-num-draft-tokens 6" + " --dtype float16" * ON_GPU,
        write_model=models.write_qwen3_5_with_head,
        env={"SGLANG_MAMBA_CONV_DTYPE": "float16"} if ON_GPU else rigging.SIMULATED_GRAPHS,
    ),
    "hybrid-two-ranks": _hybrid(
        "demo-plain",
        "--speculative-algorithm DDTREE --disable-overlap-schedule",
        write_model=models.write_qwen3_next,
        ranks=2,
    ),
    # The GPU's backend classes, and our kernels' own source. Triton's interpreter has no bf16.
    "hybrid-simulated": _hybrid(
        "demo-plain",
        "--speculative-algorithm DDTREE --dtype float16",
        write_model=models.write_qwen3_next,
        env=rigging.SIMULATED_KERNELS,
        needs="cpu",
    ),
    "kda": _hybrid(
        "demo-ddtree",
        "--dtype bfloat16" * ON_GPU,  # its config names none
        write_model=models.write_kimi_linear,
        write_drafter=functools.partial(models.write_qwen3_drafter, target_layers=4),
    ),
    # It has no MLA either, and on a CPU it verifies on Triton's kernel in the interpreter.
    "ddtree-images": Setup(
        "demo-ddtree",
        "--mm-attention-backend sdpa --speculative-ddtree-budget 256 --max-running-requests 2 "
        f"--mm-process-config '{_UNCUT_VIDEOS}'",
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
        f"{_FP8} {_PREFILL_GRAPHS}",
        3.0,
        "ddtree",
        models.write_wide_target,
        needs="gpu",
        defrags=True,
    ),
    # Both models' prefills would be Triton's over an fp8 pool, and the drafter has a window.
    "eagle3-fp8": Setup(
        "demo-eagle3", f"{_FP8} --speculative-draft-window-size 64", 2.2, "ddtree", needs="gpu"
    ),
    "chunked-prefix": _prefilling(env=_SMALL_CHUNKS, peers=("triton-prefill",)),
    "chunked-prefix-fp8": _prefilling(_FP8, _SMALL_CHUNKS, peers=("triton-prefill",)),
    "flashinfer-prefill": _prefilling(_FLASHINFER, _SMALL_CHUNKS, peers=("triton-prefill",)),
    "flashinfer-prefill-unpatched": _prefilling(
        _FLASHINFER, {**_SMALL_CHUNKS, **faults.UNPATCHED_MERGE}, peers=("triton-prefill",)
    ),
    "turns": _turns(),
    "turns-fp8": _turns(_FP8, needs="gpu"),
    "turns-sharded": _turns("--dcp-size 2", ranks=2),
    "turns-sharded-fp8": _turns(f"--dcp-size 2 {_FP8}", ranks=2, needs="gpu"),
    # SGLang's expanded path, which like ours reads only the prefix from the fp8 pool.
    "turns-flashinfer-fp8": _turns(
        f"{_FP8} {_FLASHINFER} --cuda-graph-backend-prefill disabled",
        env={"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "0"},
        needs="gpu",
    ),
    # On sm_90 and sm_100, FlashInfer takes the largest batches.
    "turns-own-card": _turns(_FP8, env={tuning.PATH_VARIABLE: tuning.AUTO}, needs="gpu"),
    "long": _long(peers=("triton-prefill", "unsplit-drafter")),
    "triton-prefill": _long("--prefill-attention-backend triton"),
    "unsplit-drafter": _long("--speculative-draft-attention-backend triton"),
    "kimi-one-rank": Shipped("kimi-k2.6-plain", needs=None),
    "kimi-one-rank-fp8": Shipped("kimi-k2.6-plain", f"{Shipped.flags} {_FP8}"),
    "kimi-ddtree": _on_two_ranks(
        "ddtree", write_drafter=models.write_sliding_drafter, least_tokens_per_step=1.5, needs=None
    ),
    "kimi-long": _on_two_ranks(
        "long",
        "kimi-one-rank-fp8",
        takes_images=True,
        write_drafter=models.write_sliding_drafter,
        least_tokens_per_step=1.5,
    ),
    "kimi-agents": _on_two_ranks(
        "agents",
        "kimi-one-rank-fp8",
        flags=f"{Shipped.flags} --dcp-size 2",
        write_drafter=models.write_bundled_drafter,  # the host cache needs fewer layers in it
        least_tokens_per_step=1.5,
    ),
    "kimi-eagle3": _on_two_ranks("eagle3", write_drafter=kimi.write_mla_drafter, needs=None),
    "kimi-experts": Shipped(
        "kimi-k2.6-ddtree", write_drafter=models.write_sliding_drafter, env=faults.PLANTED
    ),
    "kimi-plain": _on_two_ranks("plain"),
    # Eight ranks take a sixth of a second for each collective, so it has one graph a width.
    "kimi-eight-ranks": ShippedOnStandIn(
        "kimi-k2.6-ddtree",
        "--max-total-tokens 8192 --cuda-graph-bs-decode 1 --cuda-graph-bs-prefill 16",
        shape=stand_in.Shape(layers=2, ranks=8, vocab=kimi.VOCAB),
        ranks=8,
        group="eight ranks",
    ),
    "stand-in-whole": _with_kimis_room(1),
    "stand-in-sharded": _with_kimis_room(2),
    "stand-in-small-shards": ShippedOnStandIn(
        "kimi-k2.6-agents",
        "--dcp-size 2 --max-total-tokens 2048 --cuda-graph-bs-decode 1 --cuda-graph-bs-prefill 16",
        shape=stand_in.Shape(layers=7, ranks=2, vocab=kimi.VOCAB),
        ranks=2,
        group="capacity",
    ),
    "kimi-memory": ShippedOnStandIn(
        "kimi-k2.6-ddtree",
        "",
        shape=stand_in.Shape(vocab=kimi.VOCAB),
        env={faults.SPARE_BYTES: str(kimi.SPARE_BYTES)},
        group="a whole card",
        takes_images=True,
    ),
}

# On a CPU their recurrent layers run in an interpreter, and one wide step can take a minute.
INTERPRETED = {"kda", "hybrid-simulated", "mla-kernel-source", "fused", "fused-sharded"}
