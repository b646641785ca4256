"""The backend on a CPU. It lays steps out as on a GPU, and attends in plain torch."""

from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.models.deepseek_common.attention_backend_handler import AttnForwardMethod

from sglang_ddtree.attention import support
from sglang_ddtree.attention.backend import (
    DDTreeAttnBackend,
    check_plain_softmax,
    is_tree_step,
    kv_scale,
)
from sglang_ddtree.attention.step import Step, snapshot_slots
from sglang_ddtree.ops import reference


class CpuAttnBackend(DDTreeAttnBackend):
    """Also does prefill and GQA layers, since SGLang's kernels for those need a GPU."""

    def _check_runner(self, runner: Any, layers: list[Any]) -> None:
        check_plain_softmax(layers)
        self._fits_kernel = support.kernel_obstacle(runner.model_config) is None
        if not self._fits_kernel and any(kv_scale(layer) != 1.0 for layer in layers):
            raise support.refuse("KV scales for this model on a CPU", "Use a GPU")

    def _create_prefill(self, runner: Any) -> tuple[str, Any]:
        return "torch", None

    def describe(self) -> dict[str, str]:
        return {"decode": "torch reference (CPU)", "prefill": "torch reference (CPU)"}

    def choose_mla_method(self, attention: Any, batch: Any) -> Any:
        attention.current_attention_backend = "triton"  # q and k arrive whole
        return AttnForwardMethod.MLA

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if is_tree_step(forward_batch.forward_mode):
            super().init_forward_metadata(forward_batch)

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **kwargs: Any,
    ) -> torch.Tensor:
        if is_tree_step(forward_batch.forward_mode):
            return self.forward_decode(q, k, v, layer, forward_batch, save_kv_cache, **kwargs)
        if save_kv_cache:
            self._store(k, None, v, layer, forward_batch)
        requests = zip(
            q.split(forward_batch.extend_seq_lens.tolist()),
            snapshot_slots(self.req_to_token, forward_batch).split(1),
            forward_batch.extend_prefix_lens.split(1),
            strict=True,
        )
        return torch.cat(
            [
                self._attend(Step.create(slots, prefix, len(new), self.num_head), new, None, layer)
                for new, slots, prefix in requests
            ]
        )

    def _attend(
        self, step: Step, q: torch.Tensor, q_rope: torch.Tensor | None, layer: Any
    ) -> torch.Tensor:
        if self._fits_kernel:
            return super()._attend(step, q, q_rope, layer)
        by_node = step.to_nodes(q.reshape(len(q), layer.tp_q_head_num, -1))
        outs = [self._attend_grouped(step, i, nodes, layer) for i, nodes in enumerate(by_node)]
        return step.to_tokens(torch.stack(outs).to(q.dtype), len(q))

    def _attend_grouped(
        self, step: Step, request: int, q: torch.Tensor, layer: Any
    ) -> torch.Tensor:
        live = step.slots[request, : int(step.prefix_lens[request]) + step.nodes].long()
        keys = self.token_to_kv_pool.get_key_buffer(layer.layer_id)[live].float()
        values = self.token_to_kv_pool.get_value_buffer(layer.layer_id)[live].float()
        mask = reference.chain_mask(step.nodes, "cpu") if step.mask is None else step.mask[request]
        if layer.attn_type == AttentionType.ENCODER_ONLY:
            mask = torch.ones_like(mask)
        groups = q.float().chunk(layer.tp_k_head_num, dim=1)
        return torch.cat(
            [
                reference.tree_attention(group, keys[:, head], values[:, head], mask, layer.scaling)
                for head, group in enumerate(groups)
            ],
            dim=1,
        )
