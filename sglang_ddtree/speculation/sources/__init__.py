"""What proposes the nodes of a tree."""

from typing import TYPE_CHECKING, Protocol

import torch

from sglang_ddtree.ops.tree import Accepted, Tree
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch


class Source(Protocol):
    """Any tree is exact, so a source need only rank nodes, and do so equally on all ranks."""

    block_size: int  # the slots that drafting writes, from the root on
    max_depth: int  # of its nodes

    def draft_trees(self, batch: "ScheduleBatch", window: Window) -> Tree:
        """Proposes each request's tree, with its likeliest nodes first."""

    def extend(self, window: Window, accepted: Accepted, features: torch.Tensor) -> None:
        """Takes in the accepted paths, and the target's hidden states along them."""
