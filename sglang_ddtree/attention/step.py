"""One forward pass's attention inputs, shared by all of its layers."""

from dataclasses import dataclass
from typing import Any

import torch

from sglang_ddtree import ops
from sglang_ddtree.ops.plan import VerifyPlan


@dataclass(frozen=True)
class Step:
    slots: torch.Tensor
    prefix_lens: torch.Tensor
    nodes: int
    mask: torch.Tensor | None
    plan: VerifyPlan | None
    new_nodes: int  # the last nodes, which this pass computes; fewer only in EAGLE's later steps

    @classmethod
    def create(
        cls,
        slots: torch.Tensor,
        prefix_lens: torch.Tensor,
        nodes: int,
        heads: int,
        mask: torch.Tensor | None = None,
        new_nodes: int | None = None,
        fp8_pool: bool = False,
    ) -> "Step":
        plan = ops.plan_verify(slots, prefix_lens, nodes, heads, fp8_pool=fp8_pool)
        return cls(slots, prefix_lens, nodes, mask, plan, new_nodes or nodes)

    @property
    def tokens(self) -> int:
        return len(self.slots) * self.new_nodes

    def to_nodes(self, by_token: torch.Tensor) -> torch.Tensor:
        """[tokens, H, D] to [B, N, H, D]. Nodes of earlier passes ask nothing, so get zeros."""
        by_node = by_token[: self.tokens].unflatten(0, (-1, self.new_nodes))
        if self.new_nodes == self.nodes:
            return by_node
        return torch.nn.functional.pad(by_node, (0, 0, 0, 0, self.nodes - self.new_nodes, 0))

    def to_tokens(self, by_node: torch.Tensor, tokens: int) -> torch.Tensor:
        """[B, N, H, D] to [tokens, H * D]. DP attention may pad a batch after it was planned."""
        by_token = by_node[:, -self.new_nodes :].flatten(2).flatten(0, 1).contiguous()
        if tokens == self.tokens:
            return by_token
        return torch.nn.functional.pad(by_token, (0, 0, 0, tokens - self.tokens))


def snapshot_slots(
    table: torch.Tensor, batch: Any, out: torch.Tensor | None = None
) -> torch.Tensor:
    """A copy, because the overlap scheduler may rewrite the table while the layers still run."""
    return torch.index_select(table, 0, batch.req_pool_indices[: batch.batch_size], out=out)
