"""The B x N x N mask that verification reads."""

import torch
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.speculative.eagle_utils import TreeMaskMode

from sglang_ddtree.ops.reference import chain_mask


class TreeMask:
    """At a fixed address, because captured graphs read it. EAGLE builds its trees in place."""

    def __init__(self, max_batch: int, max_nodes: int, device: str) -> None:
        self._cells = torch.ones(max_batch * max_nodes**2, dtype=torch.bool, device=device)
        self._chain_nodes: int | None = None  # set while the cells hold chains of this length
        self.for_sglang = VerifyMask(self._cells, TreeMaskMode.QLEN_ONLY, max_batch)

    def view(self, batch: int, nodes: int) -> torch.Tensor:
        return self._cells[: batch * nodes**2].view(batch, nodes, nodes)

    def load(self, source: torch.Tensor | None, nodes: int) -> None:
        """No source means chains: DFLASH sends a mask when graphs are captured, and never again."""
        if source is None:
            if self._chain_nodes != nodes:
                chain = chain_mask(nodes, self._cells.device)
                self.view(len(self._cells) // nodes**2, nodes).copy_(chain)
            self._chain_nodes = nodes
            return
        self._chain_nodes = None
        if source.data_ptr() != self._cells.data_ptr():
            cells = source.flatten()[: len(self._cells)]  # SGLang's dummy for graphs is longer
            self._cells[: len(cells)].copy_(cells)
