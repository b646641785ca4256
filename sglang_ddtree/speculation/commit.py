"""The one place where an accepted path becomes state."""

from typing import TYPE_CHECKING, Any

import torch

from sglang_ddtree.compat.kv_pools import row_buffers
from sglang_ddtree.ops.kv_move import KvLayers
from sglang_ddtree.ops.tree import Accepted, Tree
from sglang_ddtree.settings.refusals import Part, refuse
from sglang_ddtree.speculation.penalties import Penalties
from sglang_ddtree.speculation.sources import Source
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req


def kv_buffers(pool: Any) -> list[torch.Tensor]:
    if (buffers := row_buffers(pool)) is None:
        what = f"this model's KV pool ({type(pool).__name__})"
        raise refuse(Part.TREES, what, "Serve another model")
    return buffers


class Committer:
    def __init__(self, pool: Any, source: Source, penalties: Penalties) -> None:
        self._kv_layers = KvLayers(kv_buffers(pool))
        self._source, self._penalties = source, penalties

    def commit(
        self,
        requests: list["Req"],
        window: Window,
        tree: Tree,
        accepted: Accepted,
        features: torch.Tensor,
    ) -> None:
        """Moves the path's KV to the end of the prefix, and tells the source and the penalties."""
        self._kv_layers.move_accepted(window.node_slots, accepted.path)
        self._source.extend(window, accepted, features)
        self._penalties.commit(requests, tree, accepted)
