"""The one place where an accepted path becomes state."""

from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.runtime_context import get_parallel

from sglang_ddtree.compat.kv_pools import row_buffers
from sglang_ddtree.ops.kv_move import KvLayers
from sglang_ddtree.ops.shards import Shard
from sglang_ddtree.ops.tree import Accepted
from sglang_ddtree.settings.refusals import Part, refuse
from sglang_ddtree.speculation.recurrent import states_of
from sglang_ddtree.speculation.sources import Source
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner


def kv_buffers(pool: Any) -> list[torch.Tensor]:
    if (buffers := row_buffers(pool)) is None:
        what = f"this model's KV pool ({type(pool).__name__})"
        raise refuse(Part.TREES, what, "Serve another model")
    return buffers


class Committer:
    def __init__(self, runner: "ModelRunner", source: Source) -> None:
        self._kv_layers = KvLayers(kv_buffers(runner.token_to_kv_pool))
        self._states = states_of(runner)
        self._source = source
        self._shard = Shard(get_parallel().attn_dcp_size, get_parallel().attn_dcp_rank)

    def node_rows(self, batch: "ScheduleBatch", window: Window) -> torch.Tensor:
        """The [B, N] rows of this rank's pool that will hold the nodes. Ask before verifying."""
        if (shard := self._shard).size == 1:
            return window.node_slots
        nodes = torch.arange(window.node_slots.shape[1], device=window.requests.device)
        table = shard.columns(batch.req_to_token_pool.req_to_token)
        columns = shard.count(window.prefix_lens)[:, None] + nodes
        return table[window.requests[:, None], columns].long() // shard.size

    def commit(
        self,
        batch: "ScheduleBatch",
        window: Window,
        rows: torch.Tensor,
        accepted: Accepted,
        features: torch.Tensor,
    ) -> None:
        """Moves the path's KV to the prefix's end, and tells the states and the source."""
        path = accepted.path
        if self._shard.size > 1:
            path = self._shard.own_nodes(window.prefix_lens, path)
        self._kv_layers.move_accepted(rows, path)
        self.commit_states(batch, window.prefix_lens, rows.shape[1], path, accepted.lengths)
        self._source.extend(window, accepted, features)

    def commit_states(self, *path_of_batch: Any) -> None:
        """As `States.commit`, if the target has recurrent layers."""
        if self._states is not None:
            self._states.commit(*path_of_batch)
