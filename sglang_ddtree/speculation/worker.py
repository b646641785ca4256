"""One DDTREE step: draft a tree, verify it, pick at every node, and keep the path that matches.

Only grammars and `ddtree_steps` read anything on the host.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import SamplingPrewarmResult
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2

from sglang_ddtree import ops
from sglang_ddtree.attention.pools import row_buffers
from sglang_ddtree.compat.installed import seams
from sglang_ddtree.ops.device import gpu
from sglang_ddtree.ops.kv_move import KvLayers
from sglang_ddtree.speculation import sampling, support, verify
from sglang_ddtree.speculation.drafter import TreeDrafter
from sglang_ddtree.speculation.host_tree import HostTree, report_steps
from sglang_ddtree.speculation.penalties import Penalties
from sglang_ddtree.speculation.window import Window


class DDTreeWorker(TreeDrafter):
    def __init__(self, target_worker: Any, **arguments: Any) -> None:
        support.check_runner(target_worker.model_runner)
        super().__init__(target_worker=target_worker, **arguments)
        widest = max(self.speculative_num_draft_tokens, self.block_size)
        self.offsets = torch.arange(widest, device=self.device)
        self.penalties = Penalties(self.model_runner.model_config.vocab_size, self.device)
        if self.offsets.is_cuda:
            gpu(self.offsets.device)  # compiles now, so that a failure stops start-up

    def init_attention_backends(self) -> None:
        super().init_attention_backends()
        _kv_buffers(self.model_runner.token_to_kv_pool)  # refuses other pools at start-up
        rows = torch.arange(self.model_runner.req_to_token_pool.size, device=self.device)
        self._first_rows = functools.cache(lambda batch: rows[:batch, None])

    @functools.cached_property
    def _kv_layers(self) -> KvLayers:
        """Late, because SGLang may still resize the pool after it has captured graphs."""
        return KvLayers(_kv_buffers(self.model_runner.token_to_kv_pool))

    def _defer_target_verify_gather(self) -> None:
        """DFLASH would leave the target's logits in shards."""

    def _validate_phase1_sampling_support(self, batch: Any) -> None:
        """DFLASH would warn, on a CPU, that it verifies greedily."""

    def prewarm_sampling(self) -> SamplingPrewarmResult:
        """Tells SGLang how much memory to keep free when it sizes the pool."""
        runner = self.model_runner
        result = SamplingPrewarmResult(sampling_headroom_bytes=sampling.SCRATCH_BYTES)
        runner.sampling_prewarm_result = result
        return result

    def forward_batch_generation(
        self,
        batch: Any,
        on_publish: Callable[[torch.Tensor], None] | None = None,
        grammar_barrier: Callable[[], None] | None = None,
        pp_proxy_tensors: None = None,
    ) -> GenerationBatchResult:
        if not batch.forward_mode.is_decode():
            self.penalties.start(batch.reqs, batch.sampling_info)
            return super().forward_batch_generation(batch, on_publish)
        return self.step(batch, self.speculative_num_draft_tokens, on_publish, grammar_barrier)[0]

    def step(
        self,
        batch: Any,
        width: int,
        on_publish: Callable[[torch.Tensor], None] | None,
        grammar_barrier: Callable[[], None] | None,
    ) -> tuple[GenerationBatchResult, ops.Tree, ops.Accepted]:
        """Verifies the first `width` nodes of the drafted trees, and returns those whole."""
        window = Window.of(batch, self.offsets, self.block_size, width)
        drafted = self.draft_trees(batch, window)
        tree = _first_nodes(drafted, width)
        # Ahead of the verify pass in the stream, so that the grammars work while it runs.
        host_tree = HostTree(tree.parents, tree.tokens) if batch.has_grammar else None
        positions = window.prefix_lens.unsqueeze(1) + tree.depths
        prepared = verify.prepare(self, batch, window, tree.tokens, positions, tree.mask)
        verified = verify.run(self, prepared)

        flat_logits = verified.logits_output.next_token_logits
        logits = flat_logits.unflatten(0, tree.tokens.shape)
        self.penalties.apply(batch.reqs, logits, tree, positions)
        verify.apply_grammars(self, batch, host_tree, grammar_barrier, flat_logits)
        accepted = ops.accept_tree(tree, self.pick(batch, logits))
        new_lens = window.prefix_lens + accepted.lengths
        if on_publish is not None:
            on_publish(new_lens)

        on_path = self._first_rows(len(batch.reqs)), accepted.path  # -1 fetches a row to ignore
        features = verified.logits_output.hidden_states.unflatten(0, tree.tokens.shape)[on_path]
        self._kv_layers.move_accepted(window.node_slots, accepted.path)
        self.extend_draft_cache(window, accepted, features.flatten(0, 1))
        self.penalties.commit(batch.reqs, tree, accepted)
        report_steps(batch.reqs, window.prefix_lens, tree, accepted)

        output = LogitsProcessorOutput(next_token_logits=None)
        if batch.return_logprob:
            seams.write_logprobs(batch, output, logits[on_path].flatten(0, 1), accepted.tokens)
        result = GenerationBatchResult(
            logits_output=output,
            next_token_ids=accepted.tokens.view(-1),
            accept_lens=accepted.lengths,
            new_seq_lens=new_lens,
            next_draft_input=make_draft_input_v2(
                bonus_tokens=accepted.bonus, new_seq_lens=new_lens
            ),
            can_run_cuda_graph=verified.can_run_cuda_graph,
            speculative_num_draft_tokens=width,
            speculative_output_stride=self.block_size,
        )
        return result, drafted, accepted

    def pick(self, batch: Any, logits: torch.Tensor) -> torch.Tensor:
        seams.add_logit_bias(batch.sampling_info, logits)
        return sampling.pick_on_all_ranks(self, batch, logits)


def _first_nodes(tree: ops.Tree, width: int) -> ops.Tree:
    if width == tree.tokens.shape[1]:
        return tree
    tokens, parents, depths, log_probs = (part[:, :width] for part in tree.tensors[:4])
    mask = tree.mask[:, :width, :width].contiguous()
    return ops.Tree(tokens.contiguous(), parents, depths, log_probs, mask, tree.max_depth)


def _kv_buffers(pool: Any) -> list[torch.Tensor]:
    if (buffers := row_buffers(pool)) is None:
        raise support.refuse(f"this model's KV pool ({type(pool).__name__})", "Serve another model")
    return buffers
