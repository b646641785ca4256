"""How a step's keys are split over the GPU. One plan serves all of the step's layers."""

import math
from dataclasses import dataclass

import torch

from sglang_ddtree.ops import checks
from sglang_ddtree.ops.checks import LATENT_DIM
from sglang_ddtree.ops.device import gpu, launch

_PIECE_INTS = 8
_MAX_WAVES = 4
_FULL_ENOUGH = 0.9
# A shorter partition costs more in loading queries and merging outputs than it saves.
_MIN_PARTITION_KEYS = 64
# The same, when the extra blocks would have to wait for a free SM.
_MIN_QUEUED_PARTITION_KEYS = 512


@dataclass(frozen=True)
class VerifyPlan:
    """Opaque. It holds scratch memory, so calls that share a plan must share a stream."""

    shape: tuple[int, int, int, int]  # batch, nodes, heads, width of the slot table
    pieces: torch.Tensor
    partial_out: torch.Tensor
    partial_log_sum: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.pieces.nbytes + self.partial_out.nbytes + self.partial_log_sum.nbytes


def count_partitions(row_tiles: int, sm_count: int) -> int:
    """The fewest partitions whose blocks, one for each row tile, nearly fill whole waves."""

    def fullness(partitions: int) -> float:
        waves = partitions * row_tiles / sm_count
        return min(waves / math.ceil(waves), _FULL_ENOUGH)

    candidates = (max(waves * sm_count // row_tiles, 1) for waves in range(1, _MAX_WAVES + 1))
    return max(candidates, key=fullness)


def allocate_plan(
    shape: tuple[int, int, int, int], partitions: int, device: torch.device
) -> VerifyPlan:
    batch, nodes, heads, _ = shape
    partials = (2 * partitions if partitions > 1 else 0, nodes * heads)
    return VerifyPlan(
        shape,
        torch.empty(partitions + batch, _PIECE_INTS, dtype=torch.int32, device=device),
        torch.empty(*partials, LATENT_DIM, dtype=torch.int16, device=device),  # bf16 or fp16
        torch.empty(partials, dtype=torch.float32, device=device),
    )


def fill_plan(plan: VerifyPlan, prefix_lens: torch.Tensor, min_partition_keys: int) -> None:
    batch, nodes, _, width = plan.shape
    starts = plan.pieces.new_empty(batch + 1)
    tensors = (prefix_lens.contiguous(), plan.pieces, starts)
    launch(starts.device, "plan", *tensors, nodes, width - nodes, min_partition_keys)


def plan_verify(
    slots: torch.Tensor, prefix_lens: torch.Tensor, nodes: int, heads: int
) -> VerifyPlan | None:
    """Plans `verify_attention` for these lengths, on the device. CPU tensors need no plan."""
    checks.check_layout(slots, prefix_lens, nodes, heads)
    (batch, width), device = slots.shape, slots.device
    if not slots.is_cuda or batch == 0:
        return None

    card = gpu(device)
    row_tiles = math.ceil(nodes * heads / card.kernels.block_rows())
    partitions = count_partitions(row_tiles, card.sm_count)
    blocks_queue = partitions * row_tiles > card.sm_count
    min_keys = _MIN_QUEUED_PARTITION_KEYS if blocks_queue else _MIN_PARTITION_KEYS

    plan = allocate_plan((batch, nodes, heads, width), partitions, device)
    fill_plan(plan, prefix_lens, min_keys)
    return plan
