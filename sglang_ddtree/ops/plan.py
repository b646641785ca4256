"""How a step's keys are split over the GPU. One plan serves all of the step's layers."""

import math
from dataclasses import dataclass

import torch

from sglang_ddtree.ops import checks, device
from sglang_ddtree.ops.checks import LATENT_DIM

_PIECE_INTS = 8
_MAX_WAVES = 4
_FULL_ENOUGH = 0.9


@dataclass(frozen=True)
class VerifyPlan:
    """Opaque. It holds scratch memory, so calls that share a plan must share a stream."""

    shape: tuple[int, ...]  # batch, nodes, heads, width of the slot table; then what GQA adds
    pieces: torch.Tensor
    partial_out: torch.Tensor
    partial_lse: torch.Tensor
    on_wgmma: bool = False

    @property
    def nbytes(self) -> int:
        return self.pieces.nbytes + self.partial_out.nbytes + self.partial_lse.nbytes


def count_partitions(row_tiles: int, sm_count: int) -> int:
    """The fewest partitions whose blocks, one for each row tile, nearly fill whole waves."""

    def fullness(partitions: int) -> float:
        waves = partitions * row_tiles / sm_count
        return min(waves / math.ceil(waves), _FULL_ENOUGH)

    candidates = (max(waves * sm_count // row_tiles, 1) for waves in range(1, _MAX_WAVES + 1))
    return max(candidates, key=fullness)


def least_keys(card: device.Gpu, blocks: int) -> int:
    """Of a partition. Blocks that must queue for an SM are worth more keys each."""
    tuned = card.tuning
    return tuned.queued_partition_keys if blocks > card.sm_count else tuned.partition_keys


def allocate_plan(
    shape: tuple[int, ...],
    partitions: int,
    where: torch.device,
    on_wgmma: bool = False,
    dim: int = LATENT_DIM,
) -> VerifyPlan:
    batch, nodes, heads, *_ = shape
    partials = (2 * partitions if partitions > 1 else 0, nodes * heads)
    return VerifyPlan(
        shape,
        torch.empty(partitions + batch, _PIECE_INTS, dtype=torch.int32, device=where),
        torch.empty(*partials, dim, dtype=torch.int16, device=where),  # bf16 or fp16
        torch.empty(partials, dtype=torch.float32, device=where),
        on_wgmma,
    )


def fill_plan(plan: VerifyPlan, prefix_lens: torch.Tensor, min_partition_keys: int) -> None:
    batch, nodes, _, width = plan.shape
    starts = plan.pieces.new_empty(batch + 1)
    device.launch(
        starts.device,
        device.VERIFY,
        "plan",
        prefix_lens.contiguous(),
        plan.pieces,
        starts,
        nodes,
        width - nodes,
        min_partition_keys,
        plan.on_wgmma,
    )


def plan_verify(
    slots: torch.Tensor,
    prefix_lens: torch.Tensor,
    nodes: int,
    heads: int,
    *,
    fp8_pool: bool = False,
) -> VerifyPlan | None:
    """Plans `verify_attention` for these lengths, on the device. CPU tensors need no plan.

    The plan is right for any pool, and fastest for the kind that `fp8_pool` names.
    """
    checks.check_layout(slots, prefix_lens, nodes, heads)
    (batch, width), where, nodes, heads = slots.shape, slots.device, int(nodes), int(heads)
    if not device.has_kernels(slots) or batch == 0:
        return None

    card, kernels = device.gpu(where), device.require(where, device.VERIFY)
    on_wgmma = not fp8_pool and card.takes_wgmma(nodes * heads)
    row_tiles = math.ceil(nodes * heads / kernels.block_rows(on_wgmma))
    partitions = count_partitions(row_tiles, card.sm_count)
    plan = allocate_plan((batch, nodes, heads, width), partitions, where, on_wgmma)
    fill_plan(plan, prefix_lens, least_keys(card, partitions * row_tiles))
    return plan
