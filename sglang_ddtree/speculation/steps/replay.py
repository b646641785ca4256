"""Further steps without speculation, for a batch that has just taken one.

The graph's buffers still hold that batch, and each length has grown by one. So a step renews four
inputs and replays, and takes its slots from those that were reserved for a tree.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from sglang_ddtree.settings.features import has_host_work_each_pass
from sglang_ddtree.settings.models import kernel_obstacle
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner


class Roots(NamedTuple):
    """Where a step's tokens stand. Each is [B]."""

    positions: torch.Tensor
    slots: torch.Tensor
    new_lens: torch.Tensor


def can_replay(runner: "ModelRunner") -> bool:
    """Whether a pass needs nothing of the host. Planning for Triton's kernel does, for one."""
    return not (
        kernel_obstacle(runner.model_config)
        or runner.model_config.model_is_mrope
        or runner.ngram_embedding_manager.enabled
        or has_host_work_each_pass(resolving_view(runner.server_args))
    )


class DecodeReplay:
    """Replays the last step's graph, until another pass runs or slots change their numbers."""

    def __init__(self, worker: Any, batch: "ScheduleBatch", forward_batch: ForwardBatch) -> None:
        self._graphs = worker.model_runner.decode_cuda_graph_runner
        self._requests, self._forward_batch = list(batch.reqs), forward_batch
        self._steps_left = worker.speculative_num_draft_tokens - 1  # a tree's slots but the root's
        self._offsets = worker.offsets
        self._inputs: list[torch.Tensor] = []
        self._ahead: list[Roots] = []

    def takes(self, batch: "ScheduleBatch") -> bool:
        return self._steps_left > 0 and batch.reqs == self._requests

    def step(
        self, batch: "ScheduleBatch", tokens: torch.Tensor
    ) -> tuple[Roots, LogitsProcessorOutput]:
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


def _roots_ahead(batch: "ScheduleBatch", offsets: torch.Tensor, steps: int) -> list[Roots]:
    """From this step on."""
    window = Window.of(batch, offsets, steps, steps, steps)
    by_request = window.block_positions, window.block_slots, window.block_positions + 1
    # Contiguous rows are copied in one launch.
    return list(map(Roots, *(part.T.contiguous().unbind() for part in by_request)))
