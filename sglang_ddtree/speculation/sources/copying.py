"""Trees with branches copied from each request's own prompt and output."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sglang_ddtree.ops import copying
from sglang_ddtree.ops.tree import Accepted, Tree
from sglang_ddtree.speculation.sources import Source
from sglang_ddtree.speculation.window import Window

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

_HOT_FROM = 0.8


class CopyingSource:
    """Grafts them on another source's trees. A request's text has the row that its slots have."""

    def __init__(self, drafter: Source, runner: "ModelRunner", nodes: int) -> None:
        self.block_size, self.max_depth = drafter.block_size, nodes - 1
        self._drafter, self._nodes, self._vocab = drafter, nodes, runner.model_config.vocab_size
        rows, columns = runner.req_to_token_pool.req_to_token.shape
        self._copier = copying.Copier(rows, columns + 1, runner.device)  # a pick has no slot yet
        self._grafted: copying.Grafted | None = None

    def note_prefill(self, batch: "ScheduleBatch", picks: torch.Tensor) -> None:
        """Takes the text of each request whose last chunk this was, and all rows' new tokens."""
        decoding = set(map(id, batch.decoding_reqs or ()))
        ends = map(sum, zip(batch.prefix_lens, batch.extend_lens, strict=True))
        for request, end in zip(batch.reqs, ends, strict=True):
            if id(request) not in decoding and end >= request.seqlen:
                self._upload(request)
        self.note_picks(batch.req_pool_indices, batch.seq_lens, picks)

    def _upload(self, request: "Req") -> None:
        row, texts = request.kv.req_pool_idx, self._copier.texts
        tokens = np.concatenate([request.origin_input_ids, request.output_ids])
        staged = torch.empty(len(tokens), dtype=texts.dtype, pin_memory=texts.is_cuda)
        # An image's places hold numbers outside the vocabulary.
        staged.numpy()[:] = np.where((tokens >= 0) & (tokens < self._vocab), tokens, -1)
        texts[row, : len(tokens)].copy_(staged, non_blocking=True)
        self._copier.temperature_buckets[row].fill_(_temperature_bucket(request.sampling_params))

    def note_picks(self, rows: torch.Tensor, places: torch.Tensor, picks: torch.Tensor) -> None:
        self._copier.texts[rows, places] = picks.int()

    def draft_trees(self, batch: "ScheduleBatch", window: Window) -> Tree:
        drafted = self._drafter.draft_trees(batch, window)
        self._grafted = self._copier.graft(
            window.requests, window.prefix_lens, drafted, self._nodes
        )
        return self._grafted.tree

    def extend(self, window: Window, accepted: Accepted, features: torch.Tensor) -> None:
        assert self._grafted is not None
        self._drafter.extend(window, accepted, features)
        self._copier.learn(self._grafted, accepted)
        self.note_picks(window.requests[:, None], window.run_positions + 1, accepted.tokens)


def _temperature_bucket(params: Any) -> int:
    if params.top_k == 1:
        return copying.GREEDY
    return copying.HOT if params.temperature >= _HOT_FROM else copying.MILD
