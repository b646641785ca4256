"""The backend for gated delta nets under DDTREE: our kernels for trees, SGLang's for prefill."""

from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.runtime_context import get_server_args, get_spec, mamba_track_grid

from sglang_ddtree.attention.tree_mask import TreeMask
from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.measure.delta_problem import MOST_ERROR, DeltaProblem
from sglang_ddtree.ops import delta
from sglang_ddtree.ops.delta_reference import DeltaLayer
from sglang_ddtree.settings.options import ladder_of
from sglang_ddtree.settings.refusals import Part, refuse

if TYPE_CHECKING:
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner


class DeltaNetBackend(GDNAttnBackend):
    """A verify pass changes no state. Every one must be followed by `commit`."""

    def __init__(self, runner: "ModelRunner") -> None:
        super().__init__(runner)
        pool, widest = self.req_to_token_pool, get_spec().speculative_num_draft_tokens or 1
        cache, requests = pool.mamba_pool.mamba_cache, sglang_api.max_graph_batch(pool.size)
        self._states, self._windows = cache.temporal, cache.conv[0]
        ladder = ladder_of(get_server_args())
        tokens = widest * requests if ladder is None else ladder.most_tokens(requests)
        self._steps = delta.allocate_steps(self._states, self._windows, tokens, runner.dtype)
        self._trees = TreeMask(requests, widest, self.device)
        self._slots = pool.req_index_to_mamba_index_mapping.new_zeros(requests)
        self._has_graph_state = False
        if self._states.is_cuda:
            self._check_kernel()

    def _check_kernel(self) -> None:
        problem = DeltaProblem(9, self._states.device, layers=1)
        if not (error := problem.error_of(problem.verify(0))) < MOST_ERROR:
            what = f"gated delta nets on this card, where its kernel is off by {error:.1e}"
            raise refuse(Part.TREES, what, "Report this with `doctor --json`")

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Once, for all widths. Our kernels read none of it."""
        if not self._has_graph_state:
            super().init_cuda_graph_state(max_bs, max_bs)
        self._has_graph_state = True

    def init_forward_metadata(self, forward_batch: "ForwardBatch") -> None:
        if forward_batch.forward_mode.is_target_verify():
            self.init_forward_metadata_out_graph(forward_batch)
        else:
            super().init_forward_metadata(forward_batch)

    def init_forward_metadata_out_graph(
        self, forward_batch: "ForwardBatch", in_capture: bool = False
    ) -> None:
        """A graph's padding reads some request's slot, which does no harm."""
        slots = self.req_to_token_pool.get_mamba_indices(forward_batch.req_pool_indices)
        self._slots[: forward_batch.batch_size] = slots[: forward_batch.batch_size]
        if (nodes := forward_batch.spec_info.draft_token_num) > 1:
            self._trees.load(forward_batch.spec_info.custom_mask, nodes)

    def _layer(self, layer: "RadixLinearAttention") -> tuple[int, DeltaLayer]:
        index = self.req_to_token_pool.mamba_map[layer.layer_id]
        model = layer.conv_weights, layer.bias, layer.A_log, layer.dt_bias
        return index, DeltaLayer(*model, self._windows[index], self._states[index])

    @torch.compiler.disable
    def _verify(
        self, layer: "RadixLinearAttention", nodes: int, inputs: torch.Tensor, *gates: torch.Tensor
    ) -> torch.Tensor:
        (index, own), requests = self._layer(layer), len(inputs) // nodes
        mask = self._trees.view(requests, nodes) if nodes > 1 else None
        rest = self._slots[:requests], mask, self._steps.at(index)
        return delta.recur(own, delta.convolve(own, inputs, *rest), (gates[0], gates[1]), *rest)[
            None
        ]

    def forward_extend(
        self,
        layer: "RadixLinearAttention",
        forward_batch: "ForwardBatch",
        mixed_qkv: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        **kwargs: Any,
    ) -> torch.Tensor:
        if forward_batch.forward_mode.is_target_verify():
            return self._verify(layer, forward_batch.spec_info.draft_token_num, mixed_qkv, a, b)
        return super().forward_extend(layer, forward_batch, mixed_qkv, a, b, **kwargs)

    def commit(
        self,
        batch: "ScheduleBatch",
        prefix_lens: torch.Tensor,
        width: int,
        path: torch.Tensor,
        lengths: torch.Tensor,
    ) -> None:
        """Takes the last pass's requests along their paths, and writes their checkpoints."""
        size, interval = len(batch.reqs), mamba_track_grid(batch.tree_cache.page_size)
        paths = self._slots[:size], path[:size], lengths[:size], width, prefix_lens
        checkpoints = batch.mamba_track_indices, interval
        delta.commit(self._states, self._windows, self._steps, *paths, *checkpoints)
