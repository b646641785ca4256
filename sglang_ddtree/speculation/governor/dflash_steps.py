"""Steps of any width for the algorithms with a DFlash drafter."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.logprob_processor import compute_spec_logprobs
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.dflash_utils import apply_dflash_verify_logits_adjustments
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_sampling_mask import SpeculativeSamplingMaskCapture
from sglang.srt.speculative.spec_utils import GrammarTree

from sglang_ddtree import ops
from sglang_ddtree.speculation import sampling, verify
from sglang_ddtree.speculation.governor import arguments
from sglang_ddtree.speculation.governor.backlog import Backlog
from sglang_ddtree.speculation.governor.stopwatch import Evidence
from sglang_ddtree.speculation.host_tree import report_steps
from sglang_ddtree.speculation.window import Window

_Callback = Callable[..., None] | None
_Constrain = Callable[[torch.Tensor], None]
# Projecting features reads 0.6 GB of weights at Kimi's shape, however few tokens it is for.
_STEPS_AT_ONCE = 32


class DFlashSteps:
    """SGLang's chain, or nothing."""

    can_draft = True  # from the draft KV cache alone

    def __init__(self, worker: Any) -> None:
        if worker.lilicorr is not None:
            raise arguments.refuse("a drafter with a LiLiCorr head", "Use a plain DFlash drafter")
        self._worker, self._chain_step = worker, worker.forward_batch_generation
        self._backlog = Backlog(_STEPS_AT_ONCE)
        most = worker.model_runner.req_to_token_pool.size
        self._ones = torch.ones(most, dtype=torch.int32, device=worker.device)

    def speculate(self, batch: Any, width: int, **options: Any) -> tuple[Any, Evidence]:
        result = self._chain_step(batch, **options)
        return result, (result.accept_lens,)

    def catch_up(self) -> None:
        if self._backlog:
            features, slots, positions = (part.flatten(0, 1) for part in self._backlog.take())
            self._worker._append_target_hidden_to_draft_kv_by_loc(
                target_hidden=features, cache_loc=slots.view(-1), positions=positions.view(-1)
            )

    def verify_root(
        self,
        batch: Any,
        resumes: bool,
        on_publish: _Callback = None,
        grammar_barrier: _Callback = None,
        pp_proxy_tensors: None = None,
    ) -> GenerationBatchResult:
        if self._backlog.has_other_requests(batch) or self._backlog.is_full:
            self.catch_up()
        window, roots = Window.of_roots(batch), batch.spec_info.bonus_tokens.view(-1, 1)
        host_tree = GrammarTree.from_linear_chain(roots) if batch.has_grammar else None
        verified = verify.run(self._worker, batch, window, roots, window.block_positions)
        new_lens, lengths = window.prefix_lens + 1, self._ones[: len(roots)]
        if on_publish is not None:
            on_publish(new_lens)

        output = LogitsProcessorOutput(verified.logits_output.next_token_logits)
        constrain = functools.partial(verify.apply_grammars, batch, host_tree, grammar_barrier)
        tokens = self._pick(batch, window, roots, output, constrain)
        if batch.return_logprob:
            compute_spec_logprobs(batch, output, tokens, chain_stride=1)
        output.next_token_logits = None

        features = verified.logits_output.hidden_states[: len(roots)].clone()
        self._backlog.add(batch, features, window.block_slots, window.block_positions)
        return GenerationBatchResult(
            logits_output=output,
            next_token_ids=tokens,
            accept_lens=lengths,
            new_seq_lens=new_lens,
            next_draft_input=make_draft_input_v2(bonus_tokens=tokens, new_seq_lens=new_lens),
            can_run_cuda_graph=verified.can_run_cuda_graph,
            speculative_num_draft_tokens=1,
        )

    def _pick(
        self, batch: Any, window: Window, roots: torch.Tensor, output: Any, constrain: _Constrain
    ) -> torch.Tensor:
        """From logits that are adjusted as in a speculating step, and left so in `output`."""
        logits, info = output.next_token_logits, batch.sampling_info
        processor = self._worker._target_logits_processor
        if processor is not None and processor.is_deferred_shard(logits):
            logits = output.next_token_logits = processor.finish_deferred_gather(logits)
        apply_dflash_verify_logits_adjustments(
            next_token_logits=logits, sampling_info=info, draft_token_num=1
        )
        constrain(logits)
        masks = SpeculativeSamplingMaskCapture.from_logits(
            info,
            next_token_logits=logits,
            draft_input=batch.spec_info,
            draft_token_num=1,
            bs=len(roots),
        )
        picks = sampling.pick_on_all_ranks(self._worker, batch, logits[:, None])
        if masks is not None:
            output.sampling_mask_output = masks.build_output(
                out_tokens=picks, commit_lens=self._ones[: len(roots)]
            )
        return picks.view(-1)


class TreeSteps(DFlashSteps):
    """The first nodes of DDTree's tree, down to its root."""

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        zeros = self._ones.new_zeros(len(self._ones), 1, dtype=torch.int64)
        # All of a lone root's tree but its token. Only the batch's rows are read.
        self._shape = zeros - 1, zeros, zeros.float(), zeros[:, None] == 0

    def speculate(self, batch: Any, width: int, **options: Any) -> tuple[Any, Evidence]:
        callbacks = options.get("on_publish"), options.get("grammar_barrier")
        result, drafted, accepted = self._worker.step(batch, width, *callbacks)
        return result, (accepted.path, drafted.log_probs)

    def _pick(
        self, batch: Any, window: Window, roots: torch.Tensor, output: Any, constrain: _Constrain
    ) -> torch.Tensor:
        worker, logits = self._worker, output.next_token_logits[:, None]
        tree = ops.Tree(roots, *self._shape, max_depth=0)
        worker.penalties.apply(batch.reqs, logits, tree, window.block_positions)
        constrain(output.next_token_logits)
        picks = worker.pick(batch, logits)
        accepted = ops.Accepted(tree.depths, self._ones, picks.view(-1), picks)
        worker.penalties.commit(batch.reqs, tree, accepted)
        report_steps(batch.reqs, window.prefix_lens, tree, accepted)
        return accepted.bonus
