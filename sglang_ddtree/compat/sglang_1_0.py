"""What differs in SGLang 1.0.1. `api.SglangApi` says what each name is for."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.configs.model_execution import draft_model_scope
from sglang.srt.layers.dp_attention import get_cuda_graph_max_batch_size, get_dp_tp_group
from sglang.srt.layers.logprob_processor import compute_spec_logprobs
from sglang.srt.mem_cache import allocation_sizing
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.sampling.grammar_mask import build_verify_grammar_mask
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.logit_bias import apply_logit_bias
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_sampling_mask import SpeculativeSamplingMaskCapture
from sglang.srt.utils import device

from sglang_ddtree.compat import hooks
from sglang_ddtree.compat.api import Barrier

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

async_d2h = device.async_d2h
max_graph_batch = get_cuda_graph_max_batch_size
eagle_draft_scope = draft_model_scope
SAMPLING_ROWS = ("temperatures", "top_ps", "top_ks", "min_ps", "sampling_seeds")
LEAKS_GRAMMAR_MASKS = False
PREFILL_FORGETS_PENALTIES = False
STEPS_RELAX_PENALTIES = False


def backend_for(batch: Any) -> Any:
    return get_attn_backend().resolve(batch.forward_mode)


# The scheduler.

_SIZING = "sglang.srt.mem_cache.allocation_sizing"
DECODE_ALLOCATION = f"{_SIZING}.decode_alloc_targets"


def reserve_slots(count: Callable[[], int]) -> None:
    hooks.wrap(f"{_SIZING}.get_decode_ahead", lambda original: count())


def reserved_slots() -> int:
    return allocation_sizing.get_decode_ahead()


def widen_slot_rows() -> None:
    """It does so by itself."""


def truncate_accepted_tokens(cut: Callable[[Any, list[int]], None]) -> None:
    def settle(
        original: Callable[..., None],
        processor: Any,
        result: Any,
        batch: Any,
        still_in_batch_rows: list[bool],
        output_ids: list[list[int]],
    ) -> None:
        for request, run, stays in zip(batch.reqs, output_ids, still_in_batch_rows, strict=True):
            if stays:
                cut(request, run)
        original(processor, result, batch, still_in_batch_rows, output_ids)

    results = "sglang.srt.managers.scheduler_components.batch_result_processor"
    processor = f"{results}.SchedulerBatchResultProcessor"
    hooks.wrap(f"{processor}._settle_spec_v2_verify", settle)
    # It would stream a constrained request's run before the cut.
    hooks.wrap(f"{processor}._can_emit_before_retire", lambda *args: False)


def select_on_cpu() -> None:
    """It does so by itself."""


def honour_seeds() -> None:
    """SGLang ignores them under speculation, because its own drafters draw too."""
    hooks.wrap(
        "sglang.srt.sampling.sampling_params_pool._any_row_with_seed",
        lambda original, has_seed, top_ks: bool((has_seed & (top_ks > 1)).any()),
    )


# A verify pass.


def slot_ids(runner: "ModelRunner") -> Any:
    return runner.runner_ids


def verify_input(plan: Any, **inputs: Any) -> DFlashVerifyInput:
    return DFlashVerifyInput(**inputs, iteration_ids=plan)


def is_all_greedy(sampling_info: "SamplingBatchInfo") -> bool:
    return sampling_info.facts.all_greedy


def sampling_kind(sampling_info: "SamplingBatchInfo") -> Hashable | None:
    facts = sampling_info.facts
    if facts.need_min_p or sampling_info.sampling_seeds is not None:
        return None
    return facts.all_greedy, facts.truncates, facts.max_top_k


def grammar_mask(worker: Any, batch: Any, host_tree: Any, barrier: Barrier) -> Any:
    if worker.target_worker.sampling_barrier is not None:
        worker.target_worker.sampling_barrier()
    info = batch.sampling_info
    if not info.facts.grammar:
        return None
    return build_verify_grammar_mask(
        grammars=info.grammars, tree=host_tree, vocab_size=info.vocab_size, device=worker.device
    )


def add_logit_bias(sampling_info: "SamplingBatchInfo", logits: torch.Tensor) -> None:
    if sampling_info.logit_bias is not None:
        by_node = logits.view(-1, logits.shape[-1])
        apply_logit_bias(by_node, sampling_info, rows_per_request=logits.shape[1])


def write_logprobs(batch: Any, output: Any, logits: torch.Tensor, tokens: torch.Tensor) -> None:
    compute_spec_logprobs(batch, output, logits, tokens.view(-1), tokens.shape[1])


# SGLang's own speculative workers.


def draft_head(worker: Any) -> Any:
    """A drafter may bring its own."""
    return worker._sampling_lm_head


def has_corrector(worker: Any) -> bool:
    return worker.has_corrector


def await_draft_cache(worker: Any) -> None:
    """DFLASH writes it on a side stream."""
    worker._join_aux()


class ChainRoot:
    def __init__(self, worker: Any, batch: Any, roots: torch.Tensor, barrier: Barrier) -> None:
        self._worker, self._batch, self._guesses = worker, batch, batch.spec_info
        rows = VerifyRows.block(roots)
        self._step = worker.model_runner.sampling_pipeline.bind_verify(batch, rows)
        self._tree = HostVerifyTree.from_block(roots) if self._step.needs_host_tree else None

    def adjust(self, output: Any) -> torch.Tensor:
        output.gather_vocab_shard()
        barrier = self._worker.target_worker.sampling_barrier
        logits, info = self._step.adjust(output, host_tree=self._tree, barrier=barrier)
        self._masks = SpeculativeSamplingMaskCapture.from_logits(
            info,
            next_token_logits=logits,
            draft_input=self._guesses,
            draft_token_num=1,
            bs=len(logits),
        )
        return logits

    def commit(self, output: Any, picks: torch.Tensor, ones: torch.Tensor) -> None:
        if self._masks is not None:
            output.sampling_mask_output = self._masks.build_output(
                accept_tokens=picks, accept_lens=ones
            )
        accept = BlockAccept(
            tokens=picks,
            accept_lens=ones,
            num_correct_drafts=ones - 1,
            bonus_tokens=picks.view(-1),
            new_seq_lens=self._batch.seq_lens + 1,
        )
        self._step.commit(accept, logits_output=output)


def broadcast_greedy_eagle_picks() -> None:
    """This release broadcasts only when it samples, which it cannot on a CPU."""

    def sample(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        accepted, (logits, sampling_info) = original(*arguments, **named), arguments[3:5]
        if is_all_greedy(sampling_info) or logits.is_cpu:
            return tuple(map(get_dp_tp_group().broadcast, accepted))
        return accepted

    hooks.wrap("sglang.srt.speculative.eagle_utils.eagle_sample", sample)


def eagle_verify_options(worker: Any, barrier: Barrier) -> dict[str, Any]:
    return {
        "speculative_runtime_hooks": worker._speculative_runtime_hooks,
        "sampling_barrier": worker.target_worker.sampling_barrier,
    }
