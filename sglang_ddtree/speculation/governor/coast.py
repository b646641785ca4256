"""Further steps without speculation, for a batch that has just taken one.

The graph's buffers still hold that batch, and each length has grown by one. So a step renews four
inputs and replays, and takes its slots from those that were reserved for a tree.
"""

from typing import Any, NamedTuple

import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from sglang_ddtree.attention.support import kernel_obstacle
from sglang_ddtree.speculation import support
from sglang_ddtree.speculation.window import Window

# SGLang works for these on the host, around every pass.
_AROUND_EACH_PASS: support.Features = {
    "cuda_graph_backend_decode": ("graphs in pieces", (None, "full")),
    "elastic_ep_backend": ("elastic expert parallelism", support.UNUSED),
    "enable_lora": ("LoRA", support.UNUSED),
    "expert_distribution_recorder_mode": ("recording the experts' load", support.UNUSED),
    "kv_canary": ("the KV canary", ("none",)),
}


class Roots(NamedTuple):
    """Where a step's tokens stand. Each is [B]."""

    positions: torch.Tensor
    slots: torch.Tensor
    new_lens: torch.Tensor


def can_coast(runner: Any) -> bool:
    """Not if the host has a part in each pass, as it has in planning for Triton's kernel."""
    return not (
        kernel_obstacle(runner.model_config)
        or runner.model_config.model_is_mrope
        or runner.ngram_embedding_manager.enabled
        or support.first_in_use(resolving_view(runner.server_args), _AROUND_EACH_PASS)
    )


class Coast:
    """Holds only until another pass runs, or slots change their numbers."""

    def __init__(self, worker: Any, batch: Any, forward_batch: ForwardBatch) -> None:
        self._graphs = worker.model_runner.decode_cuda_graph_runner
        self._requests, self._forward_batch = list(batch.reqs), forward_batch
        self._steps_left = worker.speculative_num_draft_tokens - 1  # a tree's slots but the root's
        self._offsets = worker.offsets
        self._inputs: list[torch.Tensor] = []
        self._ahead: list[Roots] = []

    def takes(self, batch: Any) -> bool:
        return self._steps_left > 0 and batch.reqs == self._requests

    def step(self, batch: Any, tokens: torch.Tensor) -> tuple[Roots, LogitsProcessorOutput]:
        if not self._ahead:  # not sooner, since the next batch is often another
            self._point_at_buffers()
            self._ahead = _roots_ahead(batch, self._offsets, self._steps_left)
        roots = self._ahead[-self._steps_left]
        self._steps_left -= 1
        torch._foreach_copy_(self._inputs, [tokens, roots.positions, roots.positions, roots.slots])
        batch.spec_info = self._forward_batch.spec_info  # the sampler reads its positions
        return roots, self._graphs.execute(self._forward_batch)

    def _point_at_buffers(self) -> None:
        """So that SGLang's own copies, before each replay, have nothing to do."""
        buffers, forward_batch = self._graphs.buffers, self._forward_batch
        inputs = buffers.input_ids, buffers.positions, buffers.seq_lens, buffers.out_cache_loc
        self._inputs = [buffer[: len(self._requests)] for buffer in inputs]
        forward_batch.input_ids, forward_batch.positions = self._inputs[:2]
        forward_batch.spec_info.positions = forward_batch.positions


def _roots_ahead(batch: Any, offsets: torch.Tensor, steps: int) -> list[Roots]:
    """From this step on."""
    window = Window.of(batch, offsets, steps, steps)
    by_request = window.block_positions, window.block_slots, window.block_positions + 1
    # Contiguous rows are copied in one launch.
    return list(map(Roots, *(part.T.contiguous().unbind() for part in by_request)))
