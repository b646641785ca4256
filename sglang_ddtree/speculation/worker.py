"""One DDTREE step: draft a tree, verify it, pick at every node, and keep the path that matches.

Only grammars and `ddtree_steps` read anything on the host.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.logprob_processor import compute_spec_logprobs
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.model_executor.model_runner import SamplingPrewarmResult
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from sglang.srt.speculative.spec_utils import build_grammar_vocab_mask

from sglang_ddtree import ops
from sglang_ddtree.ops.device import gpu
from sglang_ddtree.ops.kv_move import KvLayers
from sglang_ddtree.speculation import sampling, support
from sglang_ddtree.speculation.drafter import TreeDrafter
from sglang_ddtree.speculation.host_tree import HostTree, report_steps
from sglang_ddtree.speculation.penalties import Penalties
from sglang_ddtree.speculation.window import Window


class DDTreeWorker(TreeDrafter):
    def __init__(self, target_worker: Any, **arguments: Any) -> None:
        support.check_runner(target_worker.model_runner)
        super().__init__(target_worker=target_worker, **arguments)
        self._nodes = self.speculative_num_draft_tokens
        self._offsets = torch.arange(max(self._nodes, self.block_size), device=self.device)
        self._penalties = Penalties(self.model_runner.model_config.vocab_size, self.device)
        if self._offsets.is_cuda:
            gpu(self._offsets.device)  # compiles now, so that a failure stops start-up

    def init_attention_backends(self) -> None:
        super().init_attention_backends()
        _kv_buffers(self.model_runner.token_to_kv_pool)  # refuses other pools at start-up
        self._rows = torch.arange(self.model_runner.req_to_token_pool.size, device=self.device)

    @functools.cached_property
    def _kv_layers(self) -> KvLayers:
        """Late, because SGLang may still resize the pool after it has captured graphs."""
        return KvLayers(_kv_buffers(self.model_runner.token_to_kv_pool))

    def _defer_target_verify_gather(self) -> None:
        """DFLASH would leave a soft-capped target's logits in shards."""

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
            self._penalties.start(batch.reqs, batch.sampling_info)
            return super().forward_batch_generation(batch, on_publish, grammar_barrier)

        window = Window.of(batch, self._offsets, self.block_size, self._nodes)
        tree = self.draft_trees(batch, window)
        # Ahead of the verify pass in the stream, so that the grammars work while it runs.
        host_tree = HostTree(tree) if batch.has_grammar else None
        positions = window.prefix_lens[:, None] + tree.depths
        verified = self._verify(batch, window, tree, positions)

        logits = verified.logits_output.next_token_logits.unflatten(0, tree.tokens.shape)
        self._penalties.apply(batch.reqs, logits, tree, positions)
        if host_tree is not None:
            _apply_grammars(batch, logits, host_tree, grammar_barrier)
        accepted = ops.accept_tree(tree, self._pick(batch, logits))
        new_lens = window.prefix_lens + accepted.lengths
        if on_publish is not None:
            on_publish(new_lens)

        on_path = self._rows[: len(new_lens), None], accepted.path  # -1 fetches a row to ignore
        features = verified.logits_output.hidden_states.unflatten(0, tree.tokens.shape)[on_path]
        self._kv_layers.move_accepted(window.node_slots, accepted.path)
        self.extend_draft_cache(window, accepted, features.flatten(0, 1))
        self._penalties.commit(batch.reqs, tree, accepted)
        report_steps(batch.reqs, window.prefix_lens, tree, accepted)

        tokens, output = accepted.tokens.view(-1), LogitsProcessorOutput(next_token_logits=None)
        if batch.return_logprob:
            output.next_token_logits = logits[on_path].flatten(0, 1)
            compute_spec_logprobs(batch, output, tokens, chain_stride=self.block_size)
            output.next_token_logits = None
        return GenerationBatchResult(
            logits_output=output,
            next_token_ids=tokens,
            accept_lens=accepted.lengths,
            new_seq_lens=new_lens,
            next_draft_input=make_draft_input_v2(
                bonus_tokens=accepted.bonus, new_seq_lens=new_lens
            ),
            can_run_cuda_graph=verified.can_run_cuda_graph,
            speculative_num_draft_tokens=self._nodes,
            speculative_output_stride=self.block_size,
        )

    def _verify(
        self, batch: Any, window: Window, tree: ops.Tree, positions: torch.Tensor
    ) -> GenerationBatchResult:
        """The scheduler undoes these changes to `batch`."""
        verify_input = DFlashVerifyInput(
            draft_token=tree.tokens.view(-1),
            positions=positions.view(-1),
            draft_token_num=self._nodes,
            custom_mask=tree.mask.view(-1),
            kv_loc_plan=window.plan(self.model_runner, window.node_slots),
        )
        batch.out_cache_loc = window.node_slots.view(-1)
        batch.seq_lens_cpu, batch.seq_lens_sum = window.host_lens, int(window.host_lens.sum())
        forward_batch, _ = verify_input.prepare_for_verify(batch, self.target_worker)
        return self.target_worker.forward_batch_generation(
            batch=None, forward_batch=forward_batch, is_verify=True, skip_attn_backend_init=True
        )

    def _pick(self, batch: Any, logits: torch.Tensor) -> torch.Tensor:
        info = batch.sampling_info
        if info.logit_bias is not None:
            logits += info.logit_bias[:, None]
        picks = sampling.pick_tokens(self.model_runner.sampler, logits, info, batch.return_logprob)
        sites = SpecTpSyncSite
        site = sites.DFLASH_ACCEPT_GREEDY if info.is_all_greedy else sites.DFLASH_ACCEPT_SAMPLE
        return self._tp_sync.sync(site, picks)  # every rank takes the first one's


def _apply_grammars(
    batch: Any, logits: torch.Tensor, tree: HostTree, barrier: Callable[[], None] | None
) -> None:
    allowed = build_grammar_vocab_mask(
        reqs=batch.reqs,
        tree=tree,
        sampling_info=batch.sampling_info,
        device=logits.device,
        barrier=barrier,
    )
    if allowed is not None:
        allowed.apply(logits.flatten(0, 1))


def _kv_buffers(pool: Any) -> list[torch.Tensor]:
    if type(pool) is MLATokenToKVPool:
        return list(pool.kv_buffer)
    if type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd":
        return [*pool.k_buffer, *pool.v_buffer]
    raise support.refuse(f"this model's KV pool ({type(pool).__name__})", "Serve another model")
