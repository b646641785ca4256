"""What stands in a drafter's place on a server that only copies."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2

from sglang_ddtree.ops.tree import Accepted, Tree, lone_root_shape
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.tp_worker import TpModelWorker


class Undrafted(BaseSpecWorker):
    """Its trees are their roots, and it has no weights, pool or graphs."""

    block_size, max_depth = 1, 0

    def __init__(self, target_worker: "TpModelWorker", **unused: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner, self.device = target_worker.model_runner, target_worker.device
        self.speculative_num_draft_tokens = get_spec().speculative_num_draft_tokens

    def init_attention_backends(self) -> None:
        self._shape = lone_root_shape(self.model_runner.req_to_token_pool.size, self.device)

    def forward_batch_generation(
        self, batch: "ScheduleBatch", on_publish: Callable[[torch.Tensor], None] | None = None
    ) -> Any:
        """Prefills."""
        result = self.target_worker.forward_batch_generation(batch)
        result.new_seq_lens = batch.seq_lens
        if on_publish is not None:
            on_publish(batch.seq_lens)
        result.next_draft_input = make_draft_input_v2(
            bonus_tokens=result.next_token_ids, new_seq_lens=batch.seq_lens
        )
        return result

    def dump_info_records(self) -> None:
        """SGLang 1.0 asks this of any DFLASH-like worker, for /server_info."""

    def draft_trees(self, batch: "ScheduleBatch", window: Window) -> Tree:
        roots = batch.spec_info.bonus_tokens.long().contiguous()[:, None]
        parents, depths, log_probs, mask = (part[: len(roots)] for part in self._shape)
        return Tree(roots, parents, depths, log_probs, mask, self.max_depth)

    def init_cuda_graphs(self) -> None:
        pass

    def scratch(self) -> list[Any]:
        return []

    def extend(self, window: Window, accepted: Accepted, features: torch.Tensor) -> None:
        pass

    def catch_up(self, features: torch.Tensor, slots: torch.Tensor, places: torch.Tensor) -> None:
        pass
