"""One forward pass's attention inputs, shared by all of its layers."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from sglang_ddtree import ops
from sglang_ddtree.ops.plan import VerifyPlan

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch


def kv_scale(layer: "RadixAttention") -> float:
    return 1.0 if layer.k_scale is None else layer.k_scale_float


@dataclass(frozen=True)
class Step:
    slots: torch.Tensor
    prefix_lens: torch.Tensor
    nodes: int
    mask: torch.Tensor | None = None
    plan: VerifyPlan | None = None
    branches: int | None = None  # the nodes at each depth, in an EAGLE drafter's steps
    _block_masks: dict[bool, torch.Tensor] = field(default_factory=dict)
    _gqa_plans: dict[tuple[Any, ...], VerifyPlan | None] = field(default_factory=dict)

    @property
    def new_nodes(self) -> int:
        """The last nodes, which this pass computes."""
        return self.branches or self.nodes

    def block_mask(self, is_causal: bool) -> torch.Tensor:
        """[B, N, N] for nodes in a row, which see the earlier ones or all."""
        if is_causal not in self._block_masks:
            mask = self.slots.new_ones(self.nodes, self.nodes, dtype=torch.bool)
            mask = mask.tril() if is_causal else mask
            self._block_masks[is_causal] = mask.expand(len(self.slots), -1, -1).contiguous()
        return self._block_masks[is_causal]

    def gqa_plan(self, *kind: Any) -> VerifyPlan | None:
        """Made by the first layer of its kind: its heads, KV heads, head size and window."""
        if kind not in self._gqa_plans:
            self._gqa_plans[kind] = ops.plan_gqa(self.slots, self.prefix_lens, self.nodes, *kind)
        return self._gqa_plans[kind]

    @property
    def tokens(self) -> int:
        return len(self.slots) * self.new_nodes

    def to_nodes(self, by_token: torch.Tensor) -> torch.Tensor:
        """[tokens, H, D] to [B, N, H, D]. Nodes of earlier passes ask nothing, so get zeros."""
        by_node = by_token[: self.tokens].unflatten(0, (-1, self.new_nodes))
        if self.new_nodes == self.nodes:
            return by_node
        return torch.nn.functional.pad(by_node, (0, 0, 0, 0, self.nodes - self.new_nodes, 0))

    def attend(
        self,
        q: torch.Tensor,
        q_rope: torch.Tensor | None,
        latents: torch.Tensor,
        layer: "RadixAttention",
        return_lse: bool = False,
    ) -> Any:
        """Runs `verify_attention` on an MLA layer's queries, which come by token."""
        return ops.verify_attention(
            self.to_nodes(q.reshape(len(q), layer.tp_q_head_num, -1)),
            latents,
            self.slots,
            self.prefix_lens,
            self.mask,
            layer.scaling,
            kv_scale(layer),
            q_rope=None if q_rope is None else self.to_nodes(q_rope),
            plan=self.plan,
            return_lse=return_lse,
        )

    def to_tokens(self, by_node: torch.Tensor, tokens: int) -> torch.Tensor:
        """[B, N, H, D] to [tokens, H * D]. DP attention may pad a batch after it was planned."""
        by_token = by_node[:, -self.new_nodes :].flatten(2).flatten(0, 1).contiguous()
        if tokens == self.tokens:
            return by_token
        return torch.nn.functional.pad(by_token, (0, 0, 0, tokens - self.tokens))


def snapshot_slots(
    table: torch.Tensor, batch: "ForwardBatch", out: torch.Tensor | None = None
) -> torch.Tensor:
    """A copy, because the overlap scheduler may rewrite the table while the layers still run."""
    return torch.index_select(table, 0, batch.req_pool_indices[: batch.batch_size], out=out)


def prefill_steps(table: torch.Tensor, batch: "ForwardBatch") -> list[Step]:
    """A prefill as one chain for each request. They have no plans, whose scratch would add up."""
    prefixes, lengths = batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
    slots = snapshot_slots(table[:, : max(prefixes) + max(lengths)], batch)
    return list(map(Step, slots.split(1), batch.extend_prefix_lens.split(1), lengths))
