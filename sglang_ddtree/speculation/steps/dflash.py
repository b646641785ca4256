"""Steps of any width for the algorithms with a DFlash drafter."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2

from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.settings.refusals import Part, refuse
from sglang_ddtree.speculation import sampling, verify
from sglang_ddtree.speculation.sources.dflash import DFlashSource, write_draft_kv
from sglang_ddtree.speculation.stages import RootStages
from sglang_ddtree.speculation.steps import Evidence
from sglang_ddtree.speculation.steps.backlog import Backlog
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req, ScheduleBatch

_Callback = Callable[..., None] | None
# Projecting features reads 0.6 GB of weights at Kimi's shape, however few tokens it is for.
_STEPS_AT_ONCE = 32


class _Decoded(NamedTuple):
    """A step of one token. Each tensor is its own, with a row for each request."""

    output: LogitsProcessorOutput
    ran_graph: bool
    features: torch.Tensor
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    new_lens: torch.Tensor


class DFlashSteps:
    """Steps that verify SGLang's chain, or the root alone."""

    can_draft = True  # from the draft KV cache alone

    def __init__(self, worker: Any) -> None:
        self._check(worker)
        self._worker, self._chain_step = worker, worker.forward_batch_generation
        self._backlog = Backlog(_STEPS_AT_ONCE)
        most = worker.model_runner.req_to_token_pool.size
        self._ones = torch.ones(most, dtype=torch.int32, device=worker.device)

    def _check(self, worker: Any) -> None:
        if worker.lilicorr is not None or sglang_api.has_corrector(worker):
            raise refuse(
                Part.GOVERNOR, "a LiLiCorr head or a corrector", "Use a plain DFlash drafter"
            )

    def speculate(self, batch: "ScheduleBatch", width: int, **options: Any) -> tuple[Any, Evidence]:
        result = self._chain_step(batch, **options)
        return result, (result.accept_lens,)

    def needs_slots(self, batch: "ScheduleBatch") -> bool:
        return True  # SGLang's sampling reads what their allocation leaves

    def catch_up(self) -> None:
        self._write_backlog()

    def _write_backlog(self) -> None:
        if self._backlog:
            self._write(*self._backlog.take())

    def _write(self, *by_step: torch.Tensor) -> None:
        """The backlog's features, slots, positions and picks, each [B, steps, ...]."""
        write_draft_kv(self._worker, *(part.flatten(0, 1) for part in by_step[:3]))

    def verify_root(
        self,
        batch: "ScheduleBatch",
        resumes: bool,
        on_publish: _Callback = None,
        grammar_barrier: _Callback = None,
        pp_proxy_tensors: None = None,
    ) -> GenerationBatchResult:
        if self._backlog.has_other_requests(batch) or self._backlog.is_full:
            self._write_backlog()
        root = self._decode(batch, grammar_barrier)
        if on_publish is not None:
            on_publish(root.new_lens)
        if not self._backlog:
            self._backlog_rows = batch.req_pool_indices.clone()
        self._backlog.add(batch, root.features, root.slots, root.positions, root.tokens)
        return GenerationBatchResult(
            logits_output=root.output,
            next_token_ids=root.tokens,
            accept_lens=self._ones[: len(batch.reqs)],
            new_seq_lens=root.new_lens,
            next_draft_input=make_draft_input_v2(
                bonus_tokens=root.tokens, new_seq_lens=root.new_lens
            ),
            can_run_cuda_graph=root.ran_graph,
            speculative_num_draft_tokens=1,
        )

    def _decode(self, batch: "ScheduleBatch", barrier: _Callback) -> _Decoded:
        worker, size = self._worker, len(batch.reqs)
        tokens, window = batch.spec_info.bonus_tokens.view(-1, 1), Window.of_roots(batch)
        # Ahead of the verify pass in the stream, so that the grammars work while it runs.
        root = sglang_api.ChainRoot(worker, batch, tokens, barrier)
        prepared = verify.prepare(worker, batch, window, tokens, window.block_positions)
        verified = verify.run(worker, prepared)
        output = verified.logits_output
        picks = sampling.pick_on_all_ranks(worker, batch, root.adjust(output)[:, None])
        root.commit(output, picks, self._ones[:size])
        features = output.hidden_states[:size].clone()
        output.next_token_logits = output.hidden_states = None
        by_request = picks, window.block_positions, window.block_slots, window.prefix_lens + 1
        flat = (part.view(-1) for part in by_request)
        return _Decoded(output, verified.can_run_cuda_graph, features, *flat)


class TreeSteps(DFlashSteps):
    """The first nodes of DDTree's tree, down to its root."""

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._coasting: list[Req] = []
        self._spare_slots = 0  # that each of those requests still has

    def speculate(self, batch: "ScheduleBatch", width: int, **options: Any) -> tuple[Any, Evidence]:
        callbacks = options.get("on_publish"), options.get("grammar_barrier")
        result, done = self._worker.step(batch, width, *callbacks)
        return result, (done.accepted.path, done.drafted.log_probs)

    def _check(self, worker: Any) -> None:
        if isinstance(worker.drafter, DFlashSource):
            super()._check(worker)

    def _write(self, *by_step: torch.Tensor) -> None:
        self._worker.drafter.catch_up(*(part.flatten(0, 1) for part in by_step[:3]))
        if (copier := self._worker.copier) is not None:
            copier.note_picks(self._backlog_rows[:, None], by_step[2] + 1, by_step[3])

    def needs_slots(self, batch: "ScheduleBatch") -> bool:
        """A batch that stays the same takes them from those that were reserved for a tree."""
        if self._spare_slots and batch.reqs == self._coasting:
            self._spare_slots -= 1
            return False
        if self._worker.graphs.obstacle is None:  # else the host may plan by what allocation leaves
            self._coasting = list(batch.reqs)
            self._spare_slots = self._worker.speculative_num_draft_tokens - 1
        return True

    def catch_up(self) -> None:
        self._coasting, self._spare_slots = [], 0
        super().catch_up()

    def _decode(self, batch: "ScheduleBatch", barrier: _Callback) -> _Decoded:
        worker = self._worker
        done, keep = worker.take(RootStages(worker), batch, barrier)
        picks, output = keep(done.accepted.tokens), LogitsProcessorOutput(next_token_logits=None)
        if batch.return_logprob:
            sglang_api.write_logprobs(batch, output, done.logits[:, 0], picks)
        by_request = picks, *map(keep, (done.positions, done.window.block_slots, done.new_lens))
        flat = (part.view(-1) for part in by_request)
        return _Decoded(output, done.ran_graph, done.features.clone(), *flat)
