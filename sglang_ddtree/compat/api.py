"""What each release's module offers. The rest of the package reaches one through `installed`."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import torch

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

# Brings the grammars up to date with the steps in flight. None where the target worker holds it.
Barrier = Callable[[], Any] | None


class RootSampler(Protocol):
    def adjust(self, output: Any) -> torch.Tensor:
        """The whole logits, after penalties, biases and grammars."""

    def commit(self, output: Any, picks: torch.Tensor, ones: torch.Tensor) -> None:
        """Writes the picks' sampling masks and logprobs to `output`."""


class SglangApi(Protocol):
    DECODE_ALLOCATION: str
    """The path of the function that says how many slots each request needs for its next step."""
    SAMPLING_ROWS: tuple[str, ...]
    """The tensors of `SamplingBatchInfo` that sampling reads, with a row for each request."""
    LEAKS_GRAMMAR_MASKS: bool
    """Whether SGLang's walk of a draft tree keeps its masks until a garbage collection."""
    PREFILL_FORGETS_PENALTIES: bool
    """Whether a retracted request's output no longer counts towards its penalties."""
    STEPS_RELAX_PENALTIES: bool
    """Whether SGLang's own speculative steps miscount or drop penalties and minimum lengths."""
    async_d2h: Callable[..., Any]
    """Starts copying a tensor to the host, without waiting for it."""
    max_graph_batch: Callable[[int], int]
    """The largest batch that a graph may have, for a request pool of this size."""
    backend_for: Callable[[Any], Any]
    """The attention backend that runs a forward batch."""
    eagle_draft_scope: Callable[[], AbstractContextManager[Any]]
    """The context that a pass of an EAGLE drafter needs."""

    # The scheduler.

    def reserve_slots(self, count: Callable[[], int]) -> None:
        """Sets how far past its committed length a request is given slots."""

    def reserved_slots(self) -> int:
        """That number, be it ours or SGLang's own."""

    def widen_slot_rows(self) -> None:
        """Makes a row of the slot table hold that many beyond the context."""

    def truncate_accepted_tokens(self, cut: Callable[[Any, list[int]], None]) -> None:
        """Lets `cut` shorten each request's accepted run, just before it joins the output."""

    def select_on_cpu(self) -> None:
        """Keeps DFlash2's selector off FlashInfer's top-k."""

    def honour_seeds(self) -> None:
        """Makes speculation honour a request's seed."""

    # A verify pass.

    def slot_ids(self, runner: "ModelRunner") -> Any:
        """What translates the scheduler's slots to those of this runner's pool."""

    def verify_input(self, plan: Any, **inputs: Any) -> Any:
        """A `DFlashVerifyInput` that carries the pass's plan of slots."""

    def is_all_greedy(self, sampling_info: "SamplingBatchInfo") -> bool:
        """Whether no request of the batch samples."""

    def sampling_kind(self, sampling_info: "SamplingBatchInfo") -> Hashable | None:
        """All that the sampler decides by on the host, or None if a graph cannot hold its draw."""

    def grammar_mask(self, worker: Any, batch: Any, host_tree: Any, barrier: Barrier) -> Any:
        """The tokens that the grammars allow after each node, or None if there is no grammar."""

    def add_logit_bias(self, sampling_info: "SamplingBatchInfo", logits: torch.Tensor) -> None:
        """Adds each request's bias to [B, N, V] logits, in place."""

    def write_logprobs(
        self, batch: Any, output: Any, logits: torch.Tensor, tokens: torch.Tensor
    ) -> None:
        """Writes to `output` the logprobs of [B, width] tokens, from [B x width, V] logits."""

    # SGLang's own speculative workers.

    def draft_head(self, worker: Any) -> Any:
        """The LM head that a DFLASH worker drafts with."""

    def has_corrector(self, worker: Any) -> bool:
        """Whether a DFLASH worker's drafter has a corrector."""

    def await_draft_cache(self, worker: Any) -> None:
        """Waits for writes to the drafter's KV, which may be on a side stream."""

    def ChainRoot(
        self, worker: Any, batch: Any, roots: torch.Tensor, barrier: Barrier
    ) -> RootSampler:
        """Samples after a lone root as a DFLASH step would. Made before the verify pass."""

    def broadcast_greedy_eagle_picks(self) -> None:
        """Makes ranks share what a greedy EAGLE step accepts."""

    def eagle_verify_options(self, worker: Any, barrier: Barrier) -> dict[str, Any]:
        """The arguments of `run_eagle_verify` that differ between releases."""
