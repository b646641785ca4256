"""Reads the sizes that decide a rank's memory from SGLang's settings and the model's config."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_spec

from sglang_ddtree.patches.memory_estimate import Sizes
from sglang_ddtree.plugin import ALGORITHM
from sglang_ddtree.speculation.governor import arguments as governor


def graph_sizes(runner: Any, requests: int) -> dict[int, list[int]]:
    """The batch sizes that will be captured at each width."""
    decode = get_exec().graph.cuda_graph_config.decode
    if decode.backend == Backend.DISABLED or not decode.bs:
        return {}
    sizes = sorted({min(size, requests) for size in decode.bs})
    if not governor.is_governed(runner.server_args):
        return {_widest(): sizes}
    ladder = governor.ladder_of(runner.server_args)
    return ladder.graphs(sizes, slot_row_bytes=4 * runner.model_config.context_len)


def _widest() -> int:
    return get_spec().speculative_num_draft_tokens if get_spec().speculative_algorithm else 1


def _batches(runner: Any, requests: int) -> dict[int, int]:
    if not governor.is_governed(runner.server_args):
        return {_widest(): requests}
    ladder = governor.ladder_of(runner.server_args)
    off, *drafting = ladder.widths
    return {off: requests} | {width: min(requests, ladder.batch_limit(width)) for width in drafting}


def read(scheduler: Any, requests: int, allreduce_bytes: int = 0) -> Sizes:
    """The sizes of a server that admits this many requests at once."""
    runner, spec = scheduler.tp_worker.model_runner, get_spec()
    config, is_dflash = runner.model_config, scheduler.spec_algorithm.is_dflash()
    features = _feature_layers(runner) if spec.speculative_algorithm else 0
    chunk = get_schedule().chunked_prefill_size or -1
    attention_values, prefix_values = _attention_values(runner)
    layer_values = attention_values + max(_mlp_values(config), features * config.hidden_size)
    return Sizes(
        vocab=config.vocab_size,
        ranks=get_parallel().tp_size,
        layers=config.num_hidden_layers,
        context=config.context_len,
        token_bytes=(4 + features) * config.hidden_size * runner.dtype.itemsize,
        layer_token_bytes=layer_values * runner.dtype.itemsize,
        prefix_bytes=prefix_values * runner.dtype.itemsize,
        prefill_tokens=chunk if chunk > 0 else config.context_len,
        prefill_graphs=get_exec().graph.cuda_graph_config.prefill.backend != Backend.DISABLED,
        requests=requests,
        slot_tables=2 if is_dflash and spec.speculative_draft_window_size else 1,
        drafter_passes=0 if not spec.speculative_algorithm else 1 if is_dflash else 2,
        batches=_batches(runner, requests),
        graphs=graph_sizes(runner, requests),
        scored_rows=spec.speculative_dflash_block_size or _widest(),
        samples_in_chunks=spec.speculative_algorithm == ALGORITHM,
        allreduce_bytes=allreduce_bytes,
    )


def _feature_layers(runner: Any) -> int:
    """How many of the target's layers the drafter reads."""
    wanted = runner.spec_aux_config
    if wanted.dflash_use_aux_hidden_state:
        return len(wanted.dflash_target_layer_ids)
    return 3 if wanted.eagle_use_aux_hidden_state else 1


def _attention_values(runner: Any) -> tuple[int, int]:
    """The values that attention holds for each new token, and for an expanded prefix."""
    config = runner.model_config
    heads = config.num_attention_heads // get_parallel().attn_tp_size
    if not runner.use_mla_backend:
        return 4 * heads * config.head_dim, 0
    latent = config.kv_lora_rank + config.qk_rope_head_dim
    # The product that holds keys and values, and the keys again with their rotary part.
    expanded = heads * (2 * config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    prefix = min(config.context_len, envs.SGLANG_MAX_KV_CHUNK_CAPACITY.get())
    return 2 * heads * latent + expanded, prefix * (latent + expanded)


def _mlp_values(config: Any) -> int:
    """The values that the widest MLP holds for each token."""
    text, ranks = config.hf_text_config, get_parallel().tp_size
    dense = getattr(text, "intermediate_size", None)
    dense = dense if isinstance(dense, int) else 4 * config.hidden_size
    expert = (getattr(text, "moe_intermediate_size", None) or dense) // ranks
    routed = getattr(text, "num_experts_per_tok", None) or 0
    return max(3 * dense // ranks, routed * (max(config.hidden_size, 2 * expert) + expert))
