"""An SGLang plugin that gives a server a fault or a hardship, which its environment names."""

import os
import sys

import torch

NOISY_RANK = {"FAULT_NOISY_RANK": "1"}
UNPATCHED_MERGE = {"FAULT_UNPATCHED_MERGE": "1"}
SPARE_BYTES = "FAULT_SPARE_BYTES"

_ballast = []


def register():
    if "sglang.srt.managers.scheduler" not in sys.modules:
        return
    from sglang_ddtree.compat import hooks

    if NOISY_RANK.keys() <= os.environ.keys():
        hooks.wrap("sglang.srt.managers.scheduler.Scheduler.init_memory_pools", _add_noise)
    if UNPATCHED_MERGE.keys() <= os.environ.keys():
        rescale = "sglang_ddtree.patches.prefix_merge.Rescaler.forward"
        hooks.wrap(rescale, lambda original, rescaler, sglangs, *args: sglangs(*args))
    if SPARE_BYTES in os.environ:
        pools = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
        hooks.wrap(f"{pools}._profile_available_bytes", _take_the_rest)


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
