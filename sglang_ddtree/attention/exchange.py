"""What crosses between the ranks of a context-parallel group, in each layer.

SGLang sends queries and outputs in the latent space, 576 and 512 values a head. Here each rank
holds the absorbed weights of the whole group, so they cross as 192 and 128 values at Kimi's sizes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.dcp import comm
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.runtime_context import get_parallel

from sglang_ddtree.compat import hooks
from sglang_ddtree.settings.refusals import Part, refuse

_METHODS = "sglang.srt.models.deepseek_common.attention_forward_methods"
_MIXIN = f"{_METHODS}.forward_mla.DeepseekMLAForwardMixin"
_LAYER = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA"
_UPDATES = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


class Group:
    """A prefill's `Peers`. They run outside any graph, so they take torch's communicator."""

    def __init__(self, ranks: torch.distributed.ProcessGroup) -> None:
        self._ranks, self.size = ranks, ranks.size()

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        gathered = own.new_empty(self.size, *own.shape)
        torch.distributed.all_gather_into_tensor(gathered.flatten(0, 1), own, self._ranks)
        return gathered

    def all_to_all(self, sent: torch.Tensor) -> torch.Tensor:
        received = torch.empty_like(sent)
        torch.distributed.all_to_all_single(received, sent, group=self._ranks)
        return received


@functools.cache
def install(model: torch.nn.Module) -> None:
    layers = [layer for layer in model.modules() if isinstance(layer, DeepseekV2AttentionMLA)]
    _check(layers)
    for layer in layers:
        for name, weight in _group_weights(layer).items():
            setattr(layer, name, weight)
    hooks.wrap(f"{_MIXIN}.is_dcp_q_replicate_phase", _has_the_groups_queries)
    hooks.wrap(f"{_MIXIN}.forward_absorb_core", _attend_and_merge)
    if not get_parallel().dcp_replicate_q_proj:  # with which each rank projects all of them
        hooks.wrap(f"{_LAYER}.q_b_proj_replicated_forward", _gather_queries)
    for route in ("disk", "tensor", "distributed", "ipc"):
        hooks.wrap(f"{_UPDATES}.update_weights_from_{route}", functools.partial(_refresh, layers))


def _check(layers: list[Any]) -> None:
    if not layers or any(type(layer) is not DeepseekV2AttentionMLA for layer in layers):
        raise refuse(Part.SHARDS, "attention layers other than DeepSeek's", "Serve another model")
    if any(layer.w_vc is None or layer.w_vc.element_size() == 1 for layer in layers):
        raise refuse(Part.SHARDS, "absorbed weights in 8 bits", "Serve another checkpoint")
    methods = (_query_projection(layer).quant_method for layer in layers)
    is_quantised = not all(isinstance(method, UnquantizedLinearMethod) for method in methods)
    if get_parallel().dcp_replicate_q_proj and is_quantised:
        what = "--dcp-replicate-q-proj with quantised attention"
        raise refuse(Part.SHARDS, what, "Leave that flag out")


def _query_projection(layer: Any) -> Any:
    return layer.q_b_proj if layer.has_q_b_proj else layer.q_proj


def _group_weights(layer: Any) -> dict[str, torch.Tensor]:
    """Gathers them, by the names of their attributes."""
    own = {"w_kc_qrep": layer.w_kc, "group_w_vc": layer.w_vc}
    if get_parallel().dcp_replicate_q_proj:
        own["q_b_proj_qrep_weight"] = _query_projection(layer).weight
    group = get_parallel().dcp_group
    return {name: group.all_gather(w.detach().contiguous(), dim=0) for name, w in own.items()}


def _refresh(layers: list[Any], original: Callable[..., Any], *args: Any) -> Any:
    """In place, since graphs hold the addresses. An update that fails may have replaced some."""
    try:
        return original(*args)
    finally:
        for layer in layers:
            for name, weight in _group_weights(layer).items():
                getattr(layer, name).copy_(weight)


def _has_the_groups_queries(original: Callable[..., bool], layer: Any, batch: Any) -> bool:
    return layer.is_dcp_mla_decode_phase(batch)


def _gather_queries(original: Callable[..., Any], layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    own = layer.q_b_proj_forward(inputs) if layer.has_q_b_proj else layer.q_proj(inputs)[0]
    gathered = get_parallel().dcp_group.all_gather(own.flatten(1), dim=1)
    return gathered.view(len(inputs), -1, layer.qk_head_dim)


def _attend_and_merge(original: Callable[..., Any], layer: Any, *state: Any) -> Any:
    q_rope, k_rope, q, k, batch = state[:5]
    if not layer.is_dcp_mla_decode_phase(batch):
        return original(layer, *state)
    latents, lse = layer.attn_mqa_for_dcp_decode(q, k, k, batch, q_rope=q_rope, k_rope=k_rope)
    by_head = latents.unflatten(1, (lse.shape[1], -1)).transpose(0, 1)
    values = torch.bmm(by_head, layer.group_w_vc).transpose(0, 1)
    merged = comm.dcp_a2a_lse_reduce(values, lse, get_parallel().dcp_group, is_lse_base_on_e=True)
    return layer.o_proj(merged.flatten(1))[0]
