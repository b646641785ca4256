"""An SGLang plugin that gives a server a fault or a hardship, which its environment names."""

import os
import sys

import torch

NOISY_RANK = {"FAULT_NOISY_RANK": "1"}
UNPATCHED_MERGE = {"FAULT_UNPATCHED_MERGE": "1"}
NO_PINNING = {"FAULT_NO_PINNING": "1"}
TORCH_EXPERTS = {"FAULT_TORCH_EXPERTS": "1"}
TORCH_HEAD_NORMS = {"FAULT_TORCH_HEAD_NORMS": "1"}
OURS_WIN = {"FAULT_OURS_WIN": "1"}  # against Marlin and SGLang's layers, whatever the clock says
UNTIMED_LAYERS = {"FAULT_UNTIMED_LAYERS": "1"}  # a CPU has no graphs to time, and tries few sizes
EARLY_CROSSOVERS = {"FAULT_EARLY_CROSSOVERS": "1"}  # of a prefill: an eighth of the defaults
PLANTED = {"FAULT_PLANTED": "1"}  # those of `planted`, each off until a request asks for it
NO_TREE_MASK = {"FAULT_NO_TREE_MASK": "1"}  # in the MLA kernel
SPARE_BYTES = "FAULT_SPARE_BYTES"
SHOWN_BYTES = "FAULT_SHOWN_BYTES"

_ballast = []


def register():
    if "sglang.srt.managers.scheduler" not in sys.modules:
        return
    from sglang_ddtree import replacement
    from sglang_ddtree.compat import hooks

    if NOISY_RANK.keys() <= os.environ.keys():
        hooks.wrap("sglang.srt.managers.scheduler.Scheduler.init_memory_pools", _add_noise)
    if UNPATCHED_MERGE.keys() <= os.environ.keys():
        rescale = "sglang_ddtree.patches.prefix_merge.Rescaler.forward"
        hooks.wrap(rescale, lambda original, rescaler, sglangs, *args: sglangs(*args))
    if NO_PINNING.keys() <= os.environ.keys():
        _Unpinned().__enter__()
    if TORCH_EXPERTS.keys() <= os.environ.keys():
        hooks.wrap("sglang.srt.layers.moe.fused_moe_native.moe_forward_native", _own_experts)
    if TORCH_HEAD_NORMS.keys() <= os.environ.keys():
        hooks.wrap("sglang.srt.models.deepseek_nextn.fused_eh_norm", _both_norms)
    if OURS_WIN.keys() <= os.environ.keys():
        replacement.LEAST_GAIN = 0
    if UNTIMED_LAYERS.keys() <= os.environ.keys():
        from sglang_ddtree.fused import dispatch

        dispatch.SIZES = 1, 4
        hooks.wrap("sglang_ddtree.fused.trial.Trial.microseconds_each", _run_layers_untimed)
    if EARLY_CROSSOVERS.keys() <= os.environ.keys():
        from sglang_ddtree.ops.tuning import Tuning

        early = Tuning(absorbed_tokens=16, sharded_absorbed_tokens=64)
        hooks.wrap("sglang_ddtree.ops.device.tuning_of", lambda original, where: early)
    if PLANTED.keys() <= os.environ.keys():
        from tests.support import planted

        planted.install_hooks()
    if NO_TREE_MASK.keys() <= os.environ.keys():
        hooks.wrap("sglang_ddtree.ops.device.launch", without_tree_mask)
    if SPARE_BYTES in os.environ:
        pools = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
        hooks.wrap(f"{pools}._profile_available_bytes", _take_the_rest)
    if SHOWN_BYTES in os.environ:  # for ranks that share a card, each as if this much were free
        shown = int(os.environ[SHOWN_BYTES])
        pools = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
        hooks.wrap(f"{pools}._profile_available_bytes", lambda *args: shown)
        hooks.wrap("sglang_ddtree.patches.memory_reserve.free_bytes", lambda *args: shown)


def _run_layers_untimed(original, trial, layers):
    from unittest import mock

    def replay(calls):
        calls[0]()
        return mock.Mock(microseconds_each=lambda typical: 1.0)

    with mock.patch.multiple(type(trial).__module__, Replay=replay, graph_capture=mock.MagicMock()):
        return original(trial, layers)


def without_tree_mask(launch, where, family, kernel, *arguments):
    """The MLA kernel then takes every tree for a chain."""
    if (family, kernel) == ("verify", "attend"):
        arguments = *arguments[:4], None, *arguments[5:]
    launch(where, family, kernel, *arguments)


class _Unpinned(torch.overrides.TorchFunctionMode):
    """Lets SGLang's LoRA run on a CPU. It pins memory, which takes a GPU's driver."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def _own_experts(original, layer, tokens, routing, config):
    """SGLang's experts for a CPU fail on the -1 that stands for another rank's expert."""
    output = torch.zeros_like(tokens)
    for expert, (w13, w2) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        gate, up = (tokens @ w13.T).chunk(2, dim=-1)
        share = (routing.topk_weights * (routing.topk_ids == expert)).sum(-1, keepdim=True)
        output += share * ((torch.nn.functional.silu(gate) * up) @ w2.T)
    return output


def _both_norms(original, embedded, hidden, embedded_weight, hidden_weight, epsilon):
    """SGLang's kernel for a multi-token head takes no model as narrow as the bundled one."""
    pairs = (embedded, embedded_weight), (hidden, hidden_weight)
    return torch.cat([torch.rms_norm(x, x.shape[-1:], w, epsilon) for x, w in pairs], dim=-1)


def _add_noise(original, scheduler):
    """Moves the second rank's logits so far that it would often pick other tokens."""
    from sglang.srt.layers.logits_processor import LogitsProcessor

    runner = scheduler.tp_worker.model_runner
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(runner.model_config.vocab_size, generator=generator).to(runner.device)

    def perturb(processor, inputs, output):
        output.next_token_logits += noise

    if torch.distributed.get_rank() == 1:
        (processor,) = (part for part in runner.model.modules() if type(part) is LogitsProcessor)
        processor.register_forward_hook(perturb)
    original(scheduler)


def _take_the_rest(original, *args):
    """Fills the card, once the weights are loaded, until only so many bytes are free."""
    torch.cuda.empty_cache()
    excess = torch.cuda.mem_get_info()[0] - int(os.environ[SPARE_BYTES])
    _ballast.append(torch.empty(excess, dtype=torch.uint8, device="cuda"))
    return original(*args)
