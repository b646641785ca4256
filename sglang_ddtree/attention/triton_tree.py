"""SGLang's Triton backend, verifying DDTree's trees for targets that our kernel does not fit."""

from typing import Any

import torch

from sglang_ddtree.attention.gqa_drafter import GqaDrafterBackend
from sglang_ddtree.attention.tree_mask import TreeMask
from sglang_ddtree.compat.installed import seams


class TritonTreeBackend(GqaDrafterBackend):
    """Triton wants an N x (prefix + N) mask for each request, end to end, but reads only the nodes'
    columns. So just those are written, and the cost does not grow with the context."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.use_verify_splitkv = self.use_verify_shared_kv = False  # these ignore the mask
        self.max_context_len = self.req_to_token.shape[1]  # a last step may pass the context's end
        max_batch = seams.max_graph_batch(runner.req_to_token_pool.size)
        self._trees = TreeMask(max_batch, self.num_draft_tokens, self.device)
        self._node = torch.arange(self.num_draft_tokens, device=self.device)
        self._block = 1
        self._has_graph_state = False

    def prepare_for_widths(self, max_batch: int, max_tokens: int) -> None:
        self.init_cuda_graph_state(max_batch, max_tokens)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Once: the graphs of all widths share these buffers."""
        if not self._has_graph_state:
            super().init_cuda_graph_state(max_bs, max_num_tokens)
        self._has_graph_state = True

    def _is_block(self, batch: Any) -> bool:
        """A lone root goes through the decode kernel, which splits the prefix."""
        return batch.forward_mode.is_target_verify() and batch.spec_info.draft_token_num == 1

    def _has_trees(self, batch: Any) -> bool:
        return batch.forward_mode.is_target_verify() and not self._is_block(batch)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        if self._has_trees(forward_batch):
            nodes, metadata = forward_batch.spec_info.draft_token_num, self.forward_metadata
            columns = len(metadata.kv_indices) + forward_batch.batch_size * nodes
            metadata.custom_mask = self._node.new_empty(nodes * columns, dtype=torch.uint8)
            self._write_trees(metadata.custom_mask, forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        if self._has_trees(forward_batch):
            self._write_trees(self._verify_mask.buffer, forward_batch)

    def _write_trees(self, wide_mask: torch.Tensor, batch: Any) -> None:
        size, nodes = batch.batch_size, batch.spec_info.draft_token_num
        self._trees.load(batch.spec_info.custom_mask, nodes)  # padding keeps an earlier tree
        prefixes, node = batch.seq_lens[:size, None, None], self._node[:nodes]
        rows = self.mask_indptr[:size, None, None] + node[:, None] * (prefixes + nodes)
        wide_mask[rows + prefixes + node] = self._trees.view(size, nodes).to(wide_mask.dtype)
