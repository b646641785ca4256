"""Steps of any width for the algorithms with a DFlash drafter."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2

from sglang_ddtree import ops
from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.ops.tree import lone_root_shape
from sglang_ddtree.settings.refusals import Part, refuse
from sglang_ddtree.speculation import sampling, verify
from sglang_ddtree.speculation.host_tree import HostTree
from sglang_ddtree.speculation.recurrent import states_of
from sglang_ddtree.speculation.sources.dflash import DFlashSource, write_draft_kv
from sglang_ddtree.speculation.step_reports import report_steps
from sglang_ddtree.speculation.steps import Evidence
from sglang_ddtree.speculation.steps.backlog import Backlog
from sglang_ddtree.speculation.steps.replay import DecodeReplay, Roots, can_replay
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch

_Callback = Callable[..., None] | None
_Pick = Callable[[Any, Roots], torch.Tensor]  # [B, 1] tokens; adds logprobs to the output
# Projecting features reads 0.6 GB of weights at Kimi's shape, however few tokens it is for.
_STEPS_AT_ONCE = 32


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
        last_tokens = batch.spec_info.bonus_tokens
        pick = self._prepare_pick(batch, last_tokens.view(-1, 1), grammar_barrier)
        roots, output, ran_graph = self._run_target(batch, last_tokens)
        if on_publish is not None:
            on_publish(roots.new_lens)

        tokens, size = pick(output, roots).view(-1), len(batch.reqs)
        if not self._backlog:
            self._backlog_rows = batch.req_pool_indices.clone()
        features = output.hidden_states[:size].clone()
        self._backlog.add(batch, features, roots.slots, roots.positions, tokens)
        output.next_token_logits = output.hidden_states = None
        return GenerationBatchResult(
            logits_output=output,
            next_token_ids=tokens,
            accept_lens=self._ones[:size],
            new_seq_lens=roots.new_lens,
            next_draft_input=make_draft_input_v2(bonus_tokens=tokens, new_seq_lens=roots.new_lens),
            can_run_cuda_graph=ran_graph,
            speculative_num_draft_tokens=1,
        )

    def _run_target(self, batch: "ScheduleBatch", tokens: torch.Tensor) -> tuple[Roots, Any, bool]:
        """Also returns its output, and whether a graph ran."""
        roots, prepared = self._prepare_roots(batch, tokens)
        verified = verify.run(self._worker, prepared)
        return roots, verified.logits_output, verified.can_run_cuda_graph

    def _prepare_roots(
        self, batch: "ScheduleBatch", tokens: torch.Tensor
    ) -> tuple[Roots, ForwardBatch]:
        window = Window.of_roots(batch)
        positions = window.block_positions
        roots = Roots(positions.view(-1), window.block_slots.view(-1), window.prefix_lens + 1)
        return roots, verify.prepare(self._worker, batch, window, tokens[:, None], positions)

    def _prepare_pick(
        self, batch: "ScheduleBatch", tokens: torch.Tensor, barrier: _Callback
    ) -> _Pick:
        """Ahead of the verify pass in the stream, so that the grammars work while it runs."""
        root = sglang_api.ChainRoot(self._worker, batch, tokens, barrier)

        def pick(output: Any, roots: Roots) -> torch.Tensor:
            picks = sampling.pick_on_all_ranks(self._worker, batch, root.adjust(output)[:, None])
            root.commit(output, picks, self._ones[: len(tokens)])
            return picks

        return pick


class TreeSteps(DFlashSteps):
    """The first nodes of DDTree's tree, down to its root."""

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._shape = lone_root_shape(len(self._ones), worker.device)  # the batch's rows are read
        self._states = states_of(worker.model_runner)
        self._can_replay = self._states is None and can_replay(worker.model_runner)
        self._replay: DecodeReplay | None = None

    def speculate(self, batch: "ScheduleBatch", width: int, **options: Any) -> tuple[Any, Evidence]:
        callbacks = options.get("on_publish"), options.get("grammar_barrier")
        step = self._worker.step(batch, width, *callbacks, options.get("node_cost"))
        result, sized, accepted = step
        return result, (accepted.path, sized.log_probs)

    def _check(self, worker: Any) -> None:
        if isinstance(worker.drafter, DFlashSource):
            super()._check(worker)

    def _write(self, *by_step: torch.Tensor) -> None:
        self._worker.drafter.catch_up(*(part.flatten(0, 1) for part in by_step[:3]))
        if (copier := self._worker.copier) is not None:
            copier.note_picks(self._backlog_rows[:, None], by_step[2] + 1, by_step[3])

    def needs_slots(self, batch: "ScheduleBatch") -> bool:
        return self._replay_for(batch) is None

    def catch_up(self) -> None:
        self._replay = None
        super().catch_up()

    def _replay_for(self, batch: "ScheduleBatch") -> DecodeReplay | None:
        return self._replay if self._replay is not None and self._replay.takes(batch) else None

    def _run_target(self, batch: "ScheduleBatch", tokens: torch.Tensor) -> tuple[Roots, Any, bool]:
        if (replay := self._replay_for(batch)) is not None:
            return *replay.step(batch, tokens), True
        roots, prepared = self._prepare_roots(batch, tokens)
        verified = verify.run(self._worker, prepared)
        if self._states is not None:
            root = self._shape[1]  # its depth is also its path
            self._states.commit(batch, roots.positions, 1, root, self._ones)
        replays = self._can_replay and verified.can_run_cuda_graph and not batch.has_grammar
        self._replay = DecodeReplay(self._worker, batch, prepared) if replays else None
        return roots, verified.logits_output, verified.can_run_cuda_graph

    def _prepare_pick(
        self, batch: "ScheduleBatch", tokens: torch.Tensor, barrier: _Callback
    ) -> _Pick:
        worker, tree = self._worker, ops.Tree(tokens, *self._shape, max_depth=0)
        host_tree = HostTree(tree.parents[: len(tokens)], tokens) if batch.has_grammar else None

        def pick(output: Any, roots: Roots) -> torch.Tensor:
            logits = output.next_token_logits
            by_node = logits[:, None]
            worker.penalties.apply(batch.reqs, by_node, tree, roots.positions[:, None])
            verify.apply_grammars(worker, batch, host_tree, barrier, logits)
            picks = worker.pick(batch, by_node)
            accepted = ops.Accepted(tree.depths, self._ones, picks.view(-1), picks)
            worker.penalties.commit(batch.reqs, tree, accepted)
            report_steps(batch.reqs, roots.positions, tree, accepted)
            if batch.return_logprob:
                sglang_api.write_logprobs(batch, output, logits, picks)
            return picks

        return pick
