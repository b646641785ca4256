"""An EAGLE drafter's chain or tree, or nothing."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.speculative.eagle_worker_common import run_eagle_verify
from sglang.srt.speculative.spec_utils import draft_tp_context

from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.speculation.steps import Evidence
from sglang_ddtree.speculation.steps.backlog import Backlog

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch

_Callback = Callable[..., None] | None
_GUESSES = ("topk_p", "topk_index", "hidden_states")


class EagleSteps:
    """The drafter takes in a backlog as it would one accepted run. That pass also makes its first
    guesses for the next step, so speculation resumes only after a step that ends with one."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._drafting_step = worker, worker.forward_batch_generation
        self._drafter = worker.draft_worker
        self._width = worker.speculative_num_draft_tokens
        self._backlog = Backlog(self._width, most_tokens=4096)
        self._batch_before_backlog: Any = None
        self.can_draft = True

    def speculate(self, batch: "ScheduleBatch", width: int, **options: Any) -> tuple[Any, Evidence]:
        result = self._drafting_step(batch, **options)
        return result, (result.accept_lens,)

    def needs_slots(self, batch: "ScheduleBatch") -> bool:
        return True

    def catch_up(self) -> None:
        if self._backlog:
            self._extend_drafter()
            # The scheduler must wait for the pass that follows, and not for this one.
            self._drafter.draft_runner.shared_read_done_event = None

    def verify_root(
        self,
        batch: "ScheduleBatch",
        resumes: bool,
        on_publish: _Callback = None,
        grammar_barrier: _Callback = None,
        pp_proxy_tensors: None = None,
    ) -> GenerationBatchResult:
        if self._backlog.has_other_requests(batch):
            self.catch_up()
        if not self._backlog:
            self._batch_before_backlog = _snapshot(batch)
        worker, guesses = self._worker, batch.spec_info
        batch.spec_info = worker._build_trivial_verify_input(batch)
        batch.spec_info.draft_token = batch.spec_info.draft_token.long()
        result = run_eagle_verify(
            batch,
            target_worker=worker.target_worker,
            req_to_token_pool=worker.req_to_token_pool,
            token_to_kv_pool_allocator=worker.token_to_kv_pool_allocator,
            plan_stream=worker.plan_stream,
            plan_stream_ctx=worker.plan_stream_ctx,
            topk=1,
            num_draft_tokens=1,
            device=worker.device,
            finalize_tree_path=False,
            **sglang_api.eagle_verify_options(worker, grammar_barrier),
        )
        if on_publish is not None:
            on_publish(result.new_seq_lens)

        features = result.logits_output.hidden_states[: len(batch.reqs)].clone()
        self._backlog.add(batch, features, result.next_token_ids, batch.out_cache_loc.clone())
        self.can_draft = resumes or self._backlog.is_full
        if self.can_draft:
            guesses = self._extend_drafter()
        for name in _GUESSES:  # stale ones only keep their shapes
            setattr(result.next_draft_input, name, getattr(guesses, name))
        return result

    def _extend_drafter(self) -> EagleDraftInput:
        batch, steps = self._batch_before_backlog, len(self._backlog)
        features, tokens, slots = (_padded(part, self._width) for part in self._backlog.take())
        batch.out_cache_loc = slots  # slot 0 is SGLang's place for padding
        run = GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None, hidden_states=features),
            next_token_ids=tokens,
            accept_lens=torch.full_like(batch.seq_lens, steps, dtype=torch.int32),
            next_draft_input=EagleDraftInput(),
        )
        with draft_tp_context(self._drafter.parallel_layout), sglang_api.eagle_draft_scope():
            self._drafter._draft_extend_for_decode(batch, run)
        self._batch_before_backlog = None
        return run.next_draft_input


def _snapshot(batch: "ScheduleBatch") -> Any:
    """The scheduler goes on changing the batch, and frees its tensors on another stream."""
    snapshot = copy.copy(batch)
    for name, value in vars(batch).items():
        if isinstance(value, list):
            setattr(snapshot, name, list(value))
    for name in ("req_pool_indices", "seq_lens", "seq_lens_cpu"):
        if (tensor := getattr(batch, name)) is not None:
            setattr(snapshot, name, tensor.clone())
    return snapshot


def _padded(by_step: torch.Tensor, width: int) -> torch.Tensor:
    """[B, steps, ...] to [B x width, ...]."""
    whole = by_step.new_zeros(len(by_step), width, *by_step.shape[2:])
    whole[:, : by_step.shape[1]] = by_step
    return whole.flatten(0, 1)
