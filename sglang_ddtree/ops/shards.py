"""Where a step's tokens lie when several ranks each hold a share of every request's KV.

Position p lies on rank p % size, in column p // size of that rank's table of rows. Nothing here
reads a tensor's values, so CUDA graphs can capture all of it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch

_Length = TypeVar("_Length", int, np.ndarray, torch.Tensor)


class Layout(NamedTuple):
    """One rank's arguments for `verify_attention`, beside its table of rows."""

    prefix_lens: torch.Tensor
    mask: torch.Tensor


class Peers(Protocol):
    """The collectives between the ranks that share each request's KV."""

    size: int

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        """Stacks every rank's tensor."""

    def all_to_all(self, sent: torch.Tensor) -> torch.Tensor:
        """Sends rank r `sent[r]`, and stacks what the ranks send here."""


@dataclass(frozen=True)
class Shard:
    size: int
    rank: int

    def count(self, length: _Length) -> _Length:
        """How many of the first `length` positions lie here."""
        return (length + (self.size - 1 - self.rank)) // self.size

    def columns(self, slots: torch.Tensor) -> torch.Tensor:
        """A view with one slot for each row. Divided by `size`, it is every rank's table of rows.

        A row's first slot is taken, since plain decoding allocates the others only later.
        """
        return slots[..., :: self.size]

    def chain(self, prefix_lens: torch.Tensor, offsets: torch.Tensor) -> Layout:
        """For a chain whose nodes, counted by `offsets`, are stored where their positions lie.

        The kernel's last N keys are this rank's last N, so it reads no row past the chain's end.
        """
        starts = (self.count(prefix_lens + len(offsets)) - len(offsets)).clamp_(min=0)
        seen = self.count(prefix_lens[:, None] + 1 + offsets) - starts[:, None]
        return Layout(starts, offsets < seen[..., None])

    def tree(self, prefix_lens: torch.Tensor, mask: torch.Tensor) -> Layout:
        """For a tree that every rank stores whole, in the rows after its share of the prefix.

        So an accepted node is already on the rank that will own it. Only the first counts nodes.
        """
        return Layout(self.count(prefix_lens), mask if self.rank == 0 else torch.zeros_like(mask))

    def own_nodes(self, prefix_lens: torch.Tensor, path: torch.Tensor) -> torch.Tensor:
        """The nodes of [B, P] accepted paths whose new positions lie here, and then -1."""
        places = torch.arange(0, path.shape[1], self.size, device=path.device)
        places = places + (self.rank - prefix_lens[:, None]) % self.size
        return torch.nn.functional.pad(path, (0, self.size), value=-1).gather(1, places)
