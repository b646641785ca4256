"""Attention for the decoding steps of an EAGLE drafter."""

from typing import TYPE_CHECKING

import torch

from sglang_ddtree.attention.backend import DDTreeAttnBackend
from sglang_ddtree.attention.step import snapshot_slots

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner


class DraftStepsBackend:
    """Treats a request's `topk` branches as one tree, so that they share one read of the prefix.

    Node `s * topk + k` is branch k at step s, and sees that branch's earlier steps.
    """

    needs_cpu_seq_lens = False

    def __init__(
        self, backend_class: type[DDTreeAttnBackend], runner: "ModelRunner", topk: int, steps: int
    ) -> None:
        self._topk, self._steps = topk, steps
        self._table = runner.req_to_token_pool.req_to_token
        # The first draft tokens come from the previous pass, so the last step runs no model.
        self.attn_backends = [backend_class(runner, skip_prefill=True) for _ in range(steps - 1)]
        self._nodes = torch.arange(topk * (steps - 1), device=self._table.device)
        branches = self._nodes % topk
        self._mask = (branches[:, None] == branches).tril()

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Nothing to allocate."""

    def init_forward_metadata_out_graph(
        self, forward_batch: "ForwardBatch", in_capture: bool = False
    ) -> None:
        """Nothing to do on the host."""

    def init_forward_metadata_in_graph(self, forward_batch: "ForwardBatch") -> None:
        batch = forward_batch.batch_size
        if forward_batch.forward_mode.is_idle():
            return
        lens = forward_batch.seq_lens[:batch]
        slots = snapshot_slots(self._table, forward_batch)
        by_branch = forward_batch.out_cache_loc.view(batch, self._topk, self._steps)
        by_node = by_branch[..., :-1].transpose(1, 2).flatten(1)
        slots.scatter_(1, lens[:, None] + self._nodes, by_node.to(slots.dtype))

        for step, backend in enumerate(self.attn_backends):
            nodes = self._topk * (step + 1)
            mask = self._mask[:nodes, :nodes].expand(batch, -1, -1).contiguous()
            backend.step = backend.plan_step(slots, lens, nodes, mask, self._topk)

    init_forward_metadata = init_forward_metadata_in_graph
