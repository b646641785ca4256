"""Autotunes the two halves of a fused layer before graphs are captured, and hooks them in."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.models.deepseek_v2 import DeepseekV2DecoderLayer
from sglang.srt.runtime_context import get_parallel

from sglang_ddtree.attention import factory
from sglang_ddtree.attention.backend import is_tree_step
from sglang_ddtree.compat import hooks, release
from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.fused import attention, routing
from sglang_ddtree.fused.trial import PREFIX_ROWS, Trial
from sglang_ddtree.ops import device, fused
from sglang_ddtree.replacement import Replacement, Row, autotune
from sglang_ddtree.settings.features import flag_of

if TYPE_CHECKING:
    from sglang.srt.arg_groups.model_override_base import ResolvingConfig
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

    from sglang_ddtree.moe.dispatch import Dispatch

SIZES = 1, 2, 4, 8, 16, 33, 48, fused.MAX_TOKENS
_TRIED_LAYERS = 8  # together their weights do not fit in L2
_CHECKS = 5
_MOST_ERROR = 5e-2  # against SGLang's path, which rounds an fp8 latent twice
# These change the weights, the routes or the batch behind the modules that we replace.
_UNSUPPORTED = {
    **dict.fromkeys(("enable_lora", "lora_paths", "enable_torch_compile"), (None, False)),
    **dict.fromkeys(("enable_eplb", "enable_return_routed_experts"), (None, False)),
    **dict.fromkeys(("expert_distribution_recorder_mode", "cpu_offload_gb"), (None, 0)),
    "enable_attn_tp_input_scattered": (None, False),
    "init_expert_location": (None, "trivial"),
    "ep_num_redundant_experts": (None, 0),
    "moe_a2a_backend": (None, "none"),
    "attn_dp_size": (None, 1),
    "pp_size": (1,),
    "startup_weight_load_mode": ("serial",),
}
_MODELS = "sglang.srt.models.deepseek_v2"


class _Half(Replacement):
    def __init__(self, runner: "ModelRunner", args: "ResolvingConfig") -> None:
        super().__init__()
        self._runner, self._args, self._backend = runner, args, factory.target_backend()
        layers = [each for each in runner.model.modules() if type(each) is DeepseekV2DecoderLayer]
        self._attentions = [layer.self_attn for layer in layers]
        self._layers = {own: layer for layer in layers if (own := self._module(layer)) is not None}

    @abstractmethod
    def _module(self, layer: DeepseekV2DecoderLayer) -> torch.nn.Module | None:
        """The one that this half replaces."""

    @abstractmethod
    def _results(
        self, trial: Trial, layer: DeepseekV2DecoderLayer, x: torch.Tensor
    ) -> list[torch.Tensor]:
        """What to compare, each by token."""

    def obstacle(self) -> str | None:
        """A trial runs whole layers, so both halves need an attention that it can set up."""
        for field, off in _UNSUPPORTED.items():
            if release.setting(self._args, field) not in off:
                return f"of {flag_of(field)}"
        if not self._attentions:
            return "this model has no layers of DeepSeek-V3's"
        if not device.has_kernels(self._runner.req_to_token_pool.req_to_token):
            return "they need a GPU"
        if self._runner.token_to_kv_pool.size <= PREFIX_ROWS + fused.MAX_TOKENS:
            return "the KV pool is too small to check them in"
        each = (attention.obstacle(one, self._backend) for one in self._attentions)
        return next(filter(None, each), None)

    def measure(self) -> list[Row]:
        return [self._measure(tokens) for tokens in SIZES]

    def _measure(self, tokens: int) -> Row:
        """A token's error is its median over the checks, since rounding can tip a route."""
        trial = Trial(self._runner, self._backend, tokens)
        layers = list(self._layers.values())[-_TRIED_LAYERS:]
        checks = [(layers[check % len(layers)], trial.inputs()) for check in range(_CHECKS)]
        results, times = [], []
        with trial.running(layers):
            for self.sizes in ({tokens}, set()):
                by_check = (self._results(trial, *check) for check in checks)
                results.append([torch.stack(same).float() for same in zip(*by_check, strict=True)])
                times.append(trial.microseconds_each(layers))
        errors = [
            ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median(0).values
            for ours, theirs in zip(*results, strict=True)
        ]
        error = float(torch.cat(errors).max())
        return Row(tokens, error, error < _MOST_ERROR, *times)

    def _takes(self, module: torch.nn.Module, x: torch.Tensor, batch: "ForwardBatch") -> bool:
        is_ours = module in self._layers and len(x) in self.sizes
        return is_ours and is_tree_step(batch.forward_mode)


class Attention(_Half):
    name = "the products around attention"

    def _module(self, layer: DeepseekV2DecoderLayer) -> torch.nn.Module:
        return layer.self_attn

    def _results(
        self, trial: Trial, layer: DeepseekV2DecoderLayer, x: torch.Tensor
    ) -> list[torch.Tensor]:
        return trial.attention(layer, x)

    def measure(self) -> list[Row]:
        for layer in self._layers:
            attention.prepare(layer)
        self._routed = {
            own: layer.mlp
            for own, layer in self._layers.items()
            if layer.is_layer_sparse and not routing.obstacle(layer.mlp)
        }
        hooks.wrap(f"{_MODELS}.DeepseekV2AttentionMLA.forward", self._forward)
        return super().measure()

    def _forward(
        self,
        original: Callable[..., torch.Tensor],
        layer: torch.nn.Module,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        forward_batch: "ForwardBatch",
        *args: Any,
        **named: Any,
    ) -> torch.Tensor:
        takes = self._takes(layer, hidden_states, forward_batch)
        if takes and sglang_api.backend_for(forward_batch) is self._backend:
            ahead = routing.weights_of(self._routed[layer]) if layer in self._routed else None
            return attention.run(layer, self._backend, positions, forward_batch, ahead)
        return original(layer, positions, hidden_states, forward_batch, *args, **named)


class Routing(_Half):
    name = "the router and the shared expert"

    def __init__(
        self, runner: "ModelRunner", args: "ResolvingConfig", experts: "Dispatch | None"
    ) -> None:
        super().__init__(runner, args)
        self._experts = experts

    def _module(self, layer: DeepseekV2DecoderLayer) -> torch.nn.Module | None:
        return layer.mlp if layer.is_layer_sparse else None

    def _results(
        self, trial: Trial, layer: DeepseekV2DecoderLayer, x: torch.Tensor
    ) -> list[torch.Tensor]:
        return trial.mlp(layer, x)

    def obstacle(self) -> str | None:
        each = map(routing.obstacle, self._layers) if self._layers else ["this model has none"]
        return super().obstacle() or next(filter(None, each), None)

    def measure(self) -> list[Row]:
        self._scratch = fused.allocate_scratch(routing.weights_of(next(iter(self._layers)))[1])
        hooks.wrap(f"{_MODELS}.DeepseekV2MoE.forward", self._forward)
        return super().measure()

    def _forward(
        self, original: Callable[..., object], layer: torch.nn.Module, *args: Any, **named: Any
    ) -> object:
        """A decoder layer passes its input and its batch by position."""
        if layer in self._layers and not named and self._takes(layer, *args[:2]):
            return routing.run(layer, args[0], self._scratch, self._experts)
        return original(layer, *args, **named)


def start(
    runner: "ModelRunner", args: "ResolvingConfig", experts: "Dispatch | None", is_asked_for: bool
) -> None:
    """The ranks choose together: each holds a slice of every expert, so all must route alike."""
    halves = {"attention": Attention(runner, args), "routing": Routing(runner, args, experts)}
    autotune(halves.values(), is_asked_for, get_parallel().tp_group.cpu_group)
    hooks.show_in_server_info(
        "fused_layers", lambda: {name: half.report() for name, half in halves.items()}
    )
    torch.cuda.empty_cache()
