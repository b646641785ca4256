"""The stages of a DDTREE step that run on the device: draft, verify and accept.

They read no tensor's values, and of the batch only what `step_graphs` renews. So a graph that
captured them serves any batch of the same size and kind of sampling.
"""

from typing import TYPE_CHECKING, Any

import torch

from sglang_ddtree import ops
from sglang_ddtree.ops.tree import truncate
from sglang_ddtree.speculation import verify
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch


class RootStages:
    """Of a step that decodes one token. Each stage leaves its results as attributes."""

    width = 1

    def __init__(self, worker: Any) -> None:
        self._worker = worker

    def draft(self, batch: "ScheduleBatch") -> None:
        self.window = Window.of_roots(batch)
        roots = batch.spec_info.bonus_tokens.view(-1, 1)
        parents, depths, log_probs, mask = (part[: len(roots)] for part in self._worker.lone_roots)
        self.tree = ops.Tree(roots, parents, depths, log_probs, mask, max_depth=0)
        self.positions = self.window.block_positions

    def verify(self, batch: "ScheduleBatch") -> None:
        tokens, mask = self.tree.tokens, self.tree.mask if self.width > 1 else None
        prepared = verify.prepare(self._worker, batch, self.window, tokens, self.positions, mask)
        verified = verify.run(self._worker, prepared)
        self.ran_graph = verified.can_run_cuda_graph
        self.logits = verified.logits_output.next_token_logits.unflatten(0, tokens.shape)
        self.features = verified.logits_output.hidden_states[: tokens.numel()]

    def accept(self, batch: "ScheduleBatch") -> None:
        picks, lens = self._worker.pick(batch, self.logits), self.window.prefix_lens
        path = self.tree.depths  # a root's depth is also its index
        self.accepted = ops.Accepted(path, self._worker.ones[: len(picks)], picks.view(-1), picks)
        self.new_lens = lens + 1
        self._worker.committer.commit_states(batch, lens, 1, path, self.accepted.lengths)


class TreeStages(RootStages):
    """Of a step that verifies the first `width` nodes of the drafted trees."""

    def __init__(self, worker: Any, width: int) -> None:
        super().__init__(worker)
        self.width = width

    def draft(self, batch: "ScheduleBatch") -> None:
        worker, block = self._worker, self._worker.source.block_size
        run = block if worker.source.max_depth < block else self.width
        self.window = Window.of(batch, worker.offsets, block, self.width, run)
        self._rows = worker.committer.node_rows(batch, self.window)
        self.drafted = worker.source.draft_trees(batch, self.window)
        self.tree = truncate(self.drafted, self.width, run - 1)
        self.positions = self.window.prefix_lens.unsqueeze(1) + self.tree.depths

    def accept(self, batch: "ScheduleBatch") -> None:
        self.accepted = ops.accept_tree(self.tree, self._worker.pick(batch, self.logits))
        self.new_lens = self.window.prefix_lens + self.accepted.lengths
        features = self.on_path(self.features.unflatten(0, self.tree.tokens.shape))
        self._worker.committer.commit(batch, self.window, self._rows, self.accepted, features)

    def on_path(self, by_node: torch.Tensor) -> torch.Tensor:
        """[B, N, ...] to [B x run, ...]. Past a path's end, -1 fetches a row to ignore."""
        return by_node[self._worker.rows[: len(by_node)], self.accepted.path].flatten(0, 1)
