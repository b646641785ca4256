"""A layer's router, shared expert and final sum, for one launch more than its routed experts."""

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.moe.topk import (
    StandardTopKOutput,
    TopKOutputFormat,
    apply_routing_simulation,
)
from sglang.srt.models.deepseek_v2 import DeepseekV2MoE

from sglang_ddtree.fused.linear import dense_obstacle
from sglang_ddtree.moe.dispatch import Dispatch
from sglang_ddtree.ops import fused
from sglang_ddtree.ops.experts import Shared


def router_of(layer: DeepseekV2MoE) -> fused.Router:
    """On a GPU the experts apply the routed scale, unless they ask for it in the weights."""
    config = layer.topk.topk_config
    is_scaled = config.apply_routed_scaling_factor_on_output or not layer.gate.weight.is_cuda
    return fused.Router(
        layer.gate.weight,
        layer.gate.e_score_correction_bias,
        config.top_k,
        config.num_expert_group,
        config.topk_group,
        config.renormalize,
        float(config.routed_scaling_factor) if is_scaled else 1.0,
    )


def obstacle(layer: DeepseekV2MoE) -> str | None:
    if type(layer) is not DeepseekV2MoE or layer.is_deepseek_v4 or layer.reduce_results:
        return "its experts are not in DeepSeek-V3's block"
    config, shared = layer.topk.topk_config, layer.shared_experts
    if config.scoring_func != "sigmoid" or config.correction_bias is None:
        return "its router is not a sigmoid with a bias"
    if config.output_format is not TopKOutputFormat.STANDARD or layer.moe_ep_size > 1:
        return "of expert parallelism, or a MoE backend that routes by itself"
    if shared is None or layer._shared_expert_tp1 or shared.swiglu_limit is not None:
        return "it has no plain shared expert that the ranks divide"
    return (
        dense_obstacle(shared.gate_up_proj, fused.MAX_HIDDEN)
        or dense_obstacle(shared.down_proj)
        or router_of(layer).obstacle(shared.gate_up_proj.weight)
    )


def weights_of(layer: DeepseekV2MoE) -> tuple[torch.Tensor, torch.Tensor]:
    """Those that are read before the experts'."""
    return layer.gate.weight, layer.shared_experts.gate_up_proj.weight


def run(
    layer: DeepseekV2MoE, x: torch.Tensor, scratch: torch.Tensor, experts: Dispatch | None
) -> torch.Tensor:
    """This rank's part of the block's output. The all-reduce follows outside."""
    router, shared = router_of(layer), layer.shared_experts
    ids, weights, activations = fused.route(x, router, shared.gate_up_proj.weight, scratch)
    if envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get():
        sizes = {"num_routed_topk": router.top_k, "top_k": router.top_k}
        apply_routing_simulation(ids, weights, len(router.bias), layer_id=layer.layer_id, **sizes)
    down = shared.down_proj.weight
    if experts is not None and experts.takes(layer.experts, x):
        return experts.run(layer.experts, x, ids, weights, shared=Shared(activations, down))
    # Of the logits, the experts read only the length.
    routed = layer.experts(x, StandardTopKOutput(weights, ids, weights))
    fused.project(activations[:, None], down[None], onto=routed[:, None])
    return routed
