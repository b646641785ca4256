"""Moves KV rows in all layers at once: those of an accepted path, or any permutation."""

from collections.abc import Sequence

import torch

from sglang_ddtree.ops import checks, device, tree_reference

_MOVE_BYTES = 16
MOST_MOVES = 1024  # in one `permute`


class KvLayers:
    """Buffers that share slot numbers, each [slots, ...] with a dtype and a row size of its own."""

    def __init__(self, buffers: Sequence[torch.Tensor]) -> None:
        checks.expect_one_device(**{f"buffer {i}": buffer for i, buffer in enumerate(buffers)})
        table = [(buffer.data_ptr(), len(buffer), buffer[0].nbytes) for buffer in buffers]
        for buffer, (address, _, row_bytes) in zip(buffers, table, strict=True):
            if not buffer.is_contiguous() or address % _MOVE_BYTES or row_bytes % _MOVE_BYTES:
                raise ValueError(f"KV rows must be contiguous and aligned to {_MOVE_BYTES} bytes")
        self._buffers = [buffer.view(len(buffer), -1).view(torch.uint8) for buffer in buffers]
        self._widest_row = max(row_bytes for *_, row_bytes in table)
        self._table = torch.tensor(table, dtype=torch.int64, device=buffers[0].device)

    def move_accepted(self, slots: torch.Tensor, path: torch.Tensor) -> None:
        """Copies the row of node `path[b, i]` to that of node i, in all buffers, in one launch.

        Args:
            slots: [B, N] int64, the nodes' slots.
            path: From `accept_tree`, or any rising selection of its nodes, and then -1.
        """
        checks.expect_shape("slots", slots, "B", "N")
        checks.expect_shape("path", path, len(slots), "D + 1")
        checks.expect_dtype("slots", slots, torch.int64)
        checks.expect_dtype("path", path, torch.int64)
        checks.expect_one_device(buffers=self._table, slots=slots, path=path)
        if not device.has_kernels(slots) or len(slots) == 0:
            tree_reference.move_accepted(self._buffers, slots, path)
            return
        slots = slots if slots.stride(1) == 1 else slots.contiguous()
        device.launch(
            slots.device, device.TREE, "move_accepted", self._table, slots, path.contiguous()
        )

    def permute(self, moves: torch.Tensor, backward: bool = False) -> None:
        """Copies rows as if all were read before any is written, in one launch.

        Args:
            moves: [2, M] int32, sources and then targets. The slots must lie in every buffer.
            backward: From the targets to the sources.
        """
        checks.expect_shape("moves", moves, 2, "M")
        checks.expect_dtype("moves", moves, torch.int32)
        checks.expect_one_device(buffers=self._table, moves=moves)
        if moves.shape[1] > MOST_MOVES:
            raise ValueError(f"at most {MOST_MOVES} rows move at once, not {moves.shape[1]}")
        if not device.has_kernels(moves) or moves.shape[1] == 0:
            sources, targets = moves.flip(0) if backward else moves
            for buffer in self._buffers:
                buffer[targets] = buffer[sources]
            return
        moves = moves if moves.stride(1) == 1 else moves.contiguous()
        device.launch(
            moves.device,
            device.DEFRAG,
            "permute_rows",
            self._table,
            self._widest_row,
            moves,
            backward,
        )
