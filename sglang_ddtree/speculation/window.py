"""The slots just past each request's prefix, which one step writes."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Window:
    """The drafter's block and the tree start at the same slot, each in its own pool.

    These are copies, because the overlap scheduler may rewrite the table once verifying starts.
    """

    requests: torch.Tensor  # [B], rows of the slot table
    prefix_lens: torch.Tensor  # [B]
    host_lens: torch.Tensor  # [B] on the host: at least the lengths with the block
    block_positions: torch.Tensor  # [B, block]
    block_slots: torch.Tensor  # [B, block]
    node_slots: torch.Tensor  # [B, N]

    @classmethod
    def of(cls, batch: Any, offsets: torch.Tensor, block: int, nodes: int) -> "Window":
        """`offsets` counts up to the wider of the two."""
        requests, lens = batch.req_pool_indices, batch.seq_lens
        # The lengths may come from the scheduler's stream.
        lens.record_stream(torch.get_device_module(lens.device).current_stream())
        positions = lens[:, None] + offsets
        slots = batch.req_to_token_pool.req_to_token[requests[:, None], positions].long()
        return cls(
            requests,
            lens,
            _host_lens(batch, block),
            positions[:, :block].contiguous(),
            slots[:, :block].contiguous(),
            slots[:, :nodes].contiguous(),
        )

    def plan(self, runner: Any, slots: torch.Tensor) -> Any:
        """SGLang's record of what a pass writes and reads."""
        return runner.kv_index_translator.plan(
            req_pool_indices=self.requests,
            seq_lens=self.prefix_lens,
            seq_lens_cpu=self.host_lens,
            write_virtual=slots.view(-1),
            read_extent=slots.shape[1],
        )


def _host_lens(batch: Any, block: int) -> torch.Tensor:
    # A draft backend that plans on the host makes the scheduler fetch the exact lengths.
    if batch.seq_lens_cpu is not None:
        return (batch.seq_lens_cpu + block).int()
    return torch.tensor([request.kv.kv_allocated_len for request in batch.reqs], dtype=torch.int32)
