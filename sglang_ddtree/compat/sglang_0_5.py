"""What differs in SGLang 0.5.23. `api.SglangApi` says what each name is for."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.layers.logprob_processor import compute_spec_logprobs
from sglang.srt.layers.moe import utils as moe
from sglang.srt.mem_cache import allocation_sizing
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha
from sglang.srt.speculative import dflash_utils, spec_utils
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_sampling_mask import SpeculativeSamplingMaskCapture
from sglang.srt.utils import common

from sglang_ddtree.compat import hooks
from sglang_ddtree.compat.api import Barrier

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

async_d2h = common.async_d2h
max_graph_batch = common.get_cuda_graph_max_batch_size
backend_for = forward_mha.resolve_attn_backend
SAMPLING_ROWS = ("temperatures", "top_ps", "top_ks", "min_ps")
LEAKS_GRAMMAR_MASKS = True
PREFILL_FORGETS_PENALTIES = True
STEPS_RELAX_PENALTIES = True

# The scheduler.

_SIZING = "sglang.srt.mem_cache.allocation_sizing"
DECODE_ALLOCATION = f"{_SIZING}.page_aligned_decode_alloc_lens"


def reserve_slots(count: Callable[[], int]) -> None:
    hooks.wrap(f"{_SIZING}.get_alloc_reserve_per_decode", lambda original: count())
    hooks.wrap(
        DECODE_ALLOCATION,
        lambda original, requests, reserve, page_size: original(
            requests, reserve=count(), page_size=page_size
        ),
    )


def reserved_slots() -> int:
    return allocation_sizing.get_alloc_reserve_per_decode()


def widen_slot_rows() -> None:
    hooks.wrap(
        f"{_SIZING}.get_req_to_token_extra_context_len",
        lambda original: max(
            original(), reserved_slots() + allocation_sizing.get_alloc_page_size()
        ),
    )


def truncate_accepted_tokens(cut: Callable[[Any, list[int]], None]) -> None:
    def resolve(original: Callable[..., Any], processor: Any, result: Any, batch: Any) -> Any:
        runs = original(processor, result, batch)
        for request, run in zip(batch.reqs, runs, strict=True):
            accepted = len(run)
            cut(request, run)
            if len(run) < accepted:
                request.kv.kv_committed_len -= accepted - len(run)
        return runs

    results = "sglang.srt.managers.scheduler_components.batch_result_processor"
    hooks.wrap(f"{results}.SchedulerBatchResultProcessor._resolve_spec_v2_tokens", resolve)


def select_on_cpu() -> None:
    hooks.wrap("sglang.srt.models.dflash._radix_topk", lambda original, scores, k: scores.topk(k))


def honour_seeds() -> None:
    """Here only deterministic servers have seeds."""


# A verify pass.


def slot_ids(runner: "ModelRunner") -> Any:
    return runner.kv_index_translator


def verify_input(plan: Any, **inputs: Any) -> DFlashVerifyInput:
    return DFlashVerifyInput(**inputs, kv_loc_plan=plan)


def is_all_greedy(sampling_info: "SamplingBatchInfo") -> bool:
    return sampling_info.is_all_greedy


def sampling_kind(sampling_info: "SamplingBatchInfo") -> Hashable | None:
    if sampling_info.need_min_p_sampling:
        return None
    truncates = sampling_info.need_top_k_sampling or sampling_info.need_top_p_sampling
    return sampling_info.is_all_greedy, truncates


def grammar_mask(worker: Any, batch: Any, host_tree: Any, barrier: Barrier) -> Any:
    return spec_utils.build_grammar_vocab_mask(
        reqs=batch.reqs,
        tree=host_tree,
        sampling_info=batch.sampling_info,
        device=worker.device,
        barrier=barrier,
    )


def add_logit_bias(sampling_info: "SamplingBatchInfo", logits: torch.Tensor) -> None:
    if sampling_info.logit_bias is not None:
        logits += sampling_info.logit_bias[:, None]


def write_logprobs(batch: Any, output: Any, logits: torch.Tensor, tokens: torch.Tensor) -> None:
    output.next_token_logits = logits
    compute_spec_logprobs(batch, output, tokens.view(-1), chain_stride=tokens.shape[1])
    output.next_token_logits = None


# SGLang's own speculative workers.


def draft_head(worker: Any) -> Any:
    return worker.model_runner.model.lm_head


def has_corrector(worker: Any) -> bool:
    return False


def await_draft_cache(worker: Any) -> None:
    """This release has no side stream for it."""


class ChainRoot:
    def __init__(self, worker: Any, batch: Any, roots: torch.Tensor, barrier: Barrier) -> None:
        self._worker, self._batch, self._barrier = worker, batch, barrier
        self._guesses = batch.spec_info
        self._tree = spec_utils.GrammarTree.from_linear_chain(roots) if batch.has_grammar else None

    def adjust(self, output: Any) -> torch.Tensor:
        logits, info = output.next_token_logits, self._batch.sampling_info
        processor = self._worker._target_logits_processor
        if processor is not None and processor.is_deferred_shard(logits):
            logits = output.next_token_logits = processor.finish_deferred_gather(logits)
        dflash_utils.apply_dflash_verify_logits_adjustments(
            next_token_logits=logits, sampling_info=info, draft_token_num=1
        )
        if self._tree is not None:
            allowed = grammar_mask(self._worker, self._batch, self._tree, self._barrier)
            if allowed is not None:
                allowed.apply(logits)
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
                out_tokens=picks, commit_lens=ones
            )
        if self._batch.return_logprob:
            write_logprobs(self._batch, output, output.next_token_logits, picks)


def broadcast_greedy_eagle_picks() -> None:
    """This release broadcasts only when it samples."""

    def verify(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return [get_dp_tp_group().broadcast(part) for part in original(*arguments, **named)]

    hooks.wrap("sglang.srt.speculative.eagle_utils.verify_tree_greedy_func", verify)


def eagle_verify_options(worker: Any, barrier: Barrier) -> dict[str, Any]:
    return {"metadata_ready_pre_pad": False, "grammar_barrier": barrier}


@contextmanager
def eagle_draft_scope() -> Iterator[None]:
    with moe.speculative_moe_backend_context(), moe.speculative_moe_a2a_backend_context():
        yield
