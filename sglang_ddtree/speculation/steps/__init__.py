"""What the governor asks of an algorithm's decoding steps."""

from typing import TYPE_CHECKING, Any, Protocol

import torch

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.utils import GenerationBatchResult

# Nothing when off; else [B] accepted lengths, or DDTree's [B, D + 1] paths and [B, N] log-probs.
Evidence = tuple[torch.Tensor, ...]


class Steps(Protocol):
    can_draft: bool  # else one more step without speculation must come first

    def speculate(
        self, batch: "ScheduleBatch", width: int, **options: Any
    ) -> tuple["GenerationBatchResult", Evidence]:
        """Drafts, and verifies this many tokens for each request."""

    def verify_root(self, batch: "ScheduleBatch", resumes: bool) -> "GenerationBatchResult":
        """Decodes one token without drafting. `resumes` says that the next step will draft."""

    def needs_slots(self, batch: "ScheduleBatch") -> bool:
        """Whether SGLang must allocate for a step without speculation. Ask once for each."""

    def catch_up(self) -> None:
        """Writes what the drafter has missed to its KV pool."""
