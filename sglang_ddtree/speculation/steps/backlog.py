"""The steps that ran without speculation, and that the drafter's KV cache has yet to take in."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req, ScheduleBatch


class Backlog:
    """A slot can change owners only once its request has left the batch. So a backlog holds one
    batch, and is written before any pass that has other requests: then no late write can land on
    a new owner's rows, and no cached prefix is read with a gap."""

    def __init__(self, most_steps: int, most_tokens: int = 512) -> None:
        self._most_steps, self._most_tokens = most_steps, most_tokens
        self._requests: list[Req] = []
        self._steps: list[tuple[torch.Tensor, ...]] = []

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_full(self) -> bool:
        steps = len(self._steps)
        return steps >= self._most_steps or steps * len(self._requests) >= self._most_tokens

    def has_other_requests(self, batch: "ScheduleBatch") -> bool:
        return bool(self._steps) and batch.reqs != self._requests

    def add(self, batch: "ScheduleBatch", *by_request: torch.Tensor) -> None:
        """The tensors must be the step's own, not buffers that the next one overwrites."""
        if not self._steps:
            self._requests = list(batch.reqs)
        self._steps.append(by_request)

    def take(self) -> list[torch.Tensor]:
        """Each of the added tensors, as [B, steps, ...]."""
        steps, self._steps, self._requests = self._steps, [], []
        return [torch.stack(tensors, dim=1) for tensors in zip(*steps, strict=True)]
