"""One DDTREE step: draft a tree, verify it, pick at every node, and keep the path that matches.

Only grammars wait for anything on the host.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import SamplingPrewarmResult
from sglang.srt.runtime_context import get_server_args, get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2

from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.compat.kv_pools import attention_layers
from sglang_ddtree.ops import device
from sglang_ddtree.ops.tree import lone_root_shape
from sglang_ddtree.settings.options import options_of
from sglang_ddtree.settings.refusals import Part, refuse
from sglang_ddtree.speculation import capture, recurrent, sampling, verify
from sglang_ddtree.speculation.commit import Committer, kv_buffers
from sglang_ddtree.speculation.host_tree import HostTree
from sglang_ddtree.speculation.penalties import Penalties, is_adjusted
from sglang_ddtree.speculation.sources import Source
from sglang_ddtree.speculation.sources.copying import CopyingSource
from sglang_ddtree.speculation.sources.dflash import DFlashSource
from sglang_ddtree.speculation.sources.undrafted import Undrafted
from sglang_ddtree.speculation.stages import TreeStages
from sglang_ddtree.speculation.step_graphs import AnyStages, Breaks, StepGraphs
from sglang_ddtree.speculation.step_reports import report_steps

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor.model_runner import ModelRunner


@BaseSpecWorker.register
class DDTreeWorker:
    """Takes DDTREE's decoding steps, with trees from the source that it holds.

    Whatever else SGLang asks of a speculative worker, such as the drafter's pool, graphs, weights
    and prefill, is the drafter's to answer.
    """

    def __init__(self, target_worker: "TpModelWorker", **arguments: Any) -> None:
        _check_layers(target_worker.model_runner)
        recurrent.install_hooks(target_worker.model_runner)
        kind = DFlashSource if get_spec().speculative_draft_model_path else Undrafted
        self.drafter = kind(target_worker=target_worker, **arguments)
        self.copier: CopyingSource | None = None
        self.source: Source = self.drafter
        widest = max(self.speculative_num_draft_tokens, self.source.block_size)
        self.offsets = torch.arange(widest, device=self.device)
        self.penalties = Penalties(self.model_runner.model_config.vocab_size, self.device)
        if self.offsets.is_cuda:
            capture.install_hooks()
            device.require(self.offsets.device, device.TREE)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["drafter"], name)

    def init_attention_backends(self) -> None:
        self.drafter.init_attention_backends()
        if options_of(get_server_args()).copy:
            nodes = self.speculative_num_draft_tokens
            self.source = self.copier = CopyingSource(self.drafter, self.model_runner, nodes)
        kv_buffers(self.model_runner.token_to_kv_pool)  # refuses other pools at start-up
        most = self.model_runner.req_to_token_pool.size
        self.rows = torch.arange(most, device=self.device)[:, None]
        self.ones = torch.ones(most, dtype=torch.int32, device=self.device)
        self.lone_roots = lone_root_shape(most, self.device)

    @functools.cached_property
    def committer(self) -> Committer:
        """Made late, because SGLang may still resize the pool after it has captured graphs."""
        return Committer(self.model_runner, self.source)

    def init_cuda_graphs(self) -> None:
        """SGLang calls this once it has captured the target's."""
        self.drafter.init_cuda_graphs()
        self.graphs = StepGraphs(self)

    def prewarm_sampling(self) -> SamplingPrewarmResult:
        """Tells SGLang how much memory to keep free when it sizes the pool."""
        runner = self.model_runner
        result = SamplingPrewarmResult(sampling_headroom_bytes=sampling.SCRATCH_BYTES)
        runner.sampling_prewarm_result = result
        return result

    def forward_batch_generation(
        self,
        batch: "ScheduleBatch",
        on_publish: Callable[[torch.Tensor], None] | None = None,
        grammar_barrier: Callable[[], None] | None = None,
        pp_proxy_tensors: None = None,
    ) -> GenerationBatchResult:
        if not batch.forward_mode.is_decode():
            self.penalties.start(batch.reqs, batch.sampling_info)
            result = self.drafter.forward_batch_generation(batch, on_publish)
            if self.copier is not None:
                self.copier.note_prefill(batch, result.next_token_ids)
            return result
        return self.step(batch, self.speculative_num_draft_tokens, on_publish, grammar_barrier)[0]

    def step(
        self,
        batch: "ScheduleBatch",
        width: int,
        on_publish: Callable[[torch.Tensor], None] | None,
        grammar_barrier: Callable[[], None] | None,
    ) -> tuple[GenerationBatchResult, TreeStages]:
        """Verifies the first `width` nodes of the drafted trees."""
        done, keep = self.take(TreeStages(self, width), batch, grammar_barrier)
        new_lens, accepted = keep(done.new_lens), done.accepted
        if on_publish is not None:
            on_publish(new_lens)
        output, tokens = LogitsProcessorOutput(next_token_logits=None), keep(accepted.tokens)
        if batch.return_logprob:
            sglang_api.write_logprobs(batch, output, done.on_path(done.logits), tokens)
        result = GenerationBatchResult(
            logits_output=output,
            next_token_ids=tokens.view(-1),
            accept_lens=keep(accepted.lengths),
            new_seq_lens=new_lens,
            next_draft_input=make_draft_input_v2(
                bonus_tokens=keep(accepted.bonus), new_seq_lens=new_lens
            ),
            can_run_cuda_graph=done.ran_graph,
            speculative_num_draft_tokens=width,
            speculative_output_stride=tokens.shape[1],
        )
        return result, done

    def take(
        self, stages: AnyStages, batch: "ScheduleBatch", barrier: Callable[[], None] | None
    ) -> tuple[AnyStages, Callable[[torch.Tensor], torch.Tensor]]:
        """Queues a step's stages, and between them whatever differs from request to request.

        Returns them with their results, and a call that makes a result outlast the next step.
        """
        info, has_grammar = batch.sampling_info, batch.has_grammar
        adjusts = has_grammar or info.logit_bias is not None or any(map(is_adjusted, batch.reqs))
        launches = self.graphs.launches(stages, batch, Breaks(has_grammar, adjusts))
        stages, (draft, verify_trees, accept) = launches.stages, launches.calls
        draft()
        tree = stages.tree
        # Ahead of the verify pass in the stream, so that the grammars work while it runs.
        host_tree = HostTree(tree.parents, tree.tokens) if has_grammar else None
        verify_trees()
        if adjusts:
            self.penalties.apply(
                batch.reqs, stages.logits, tree.tokens, tree.mask, stages.positions
            )
            verify.apply_grammars(self, batch, host_tree, barrier, stages.logits.flatten(0, 1))
            sglang_api.add_logit_bias(info, stages.logits)
        accept()
        self.penalties.commit(batch.reqs, tree.tokens, stages.accepted.path)
        report_steps(batch.reqs, stages.window.prefix_lens, tree, stages.accepted)
        return stages, torch.clone if launches.is_replay else lambda result: result

    def pick(self, batch: "ScheduleBatch", logits: torch.Tensor) -> torch.Tensor:
        return sampling.pick_on_all_ranks(self, batch, logits)


def _check_layers(runner: "ModelRunner") -> None:
    """Refuses a target with windows, which Triton places by a node's index and not its depth."""
    layers = attention_layers(runner)
    if any((layer.sliding_window_size or -1) > 0 or layer.use_irope for layer in layers):
        what = "targets with sliding-window or chunked attention"
        raise refuse(Part.TREES, what, "Serve another model")
