"""Faults that a request switches on in a live server, for all requests until the next one comes.

Each multiplies by a switch on the device, so that it also acts inside CUDA graphs.
"""

import functools

import torch

from sglang_ddtree.ops.tuning import Tuning

FAULTS = WRONG_EXPERT, DROPPED_SPLIT, WRONG_DEPTH = "wrong expert", "dropped split", "wrong depth"
_SPLIT_KEYS = Tuning().partition_keys  # the fewest that the kernel gives a split
_LONGEST = 1024  # of a request that loses a split

_switches = {}


def switch_on(fault):
    """`custom_params` for one of `FAULTS`, or None."""
    return {"planted": fault or ""}


def install_hooks():
    from sglang_ddtree.compat import hooks

    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    hooks.wrap(f"{scheduler}.init_memory_pools", _plant)
    hooks.wrap(f"{scheduler}.init_req_max_new_tokens", _switch)


def _plant(original, scheduler):
    """In the target, before any graph is captured."""
    from sglang.srt.layers.moe.topk import TopK
    from sglang.srt.models.deepseek_v2 import DeepseekV2Model

    from sglang_ddtree.compat import hooks

    runner = scheduler.tp_worker.model_runner
    for fault in FAULTS:
        _switches[fault] = torch.zeros(1, dtype=torch.int32, device=runner.device)
    for part in runner.model.modules():
        if isinstance(part, TopK):
            part.register_forward_hook(lambda *call: _swap_two_experts(call[2].topk_ids))
    hooks.wrap("sglang_ddtree.ops.fused.route", _route_wrongly)
    hooks.wrap(f"{DeepseekV2Model.__module__}.DeepseekV2Model.forward", _deepen_first_draft)
    hooks.wrap("sglang_ddtree.attention.backend.DDTreeAttnBackend.plan_step", _drop_second_split)
    original(scheduler)


def _switch(original, scheduler, request):
    params = request.sampling_params.custom_params
    _set(params.get("planted") if isinstance(params, dict) else None)
    original(scheduler, request)


@functools.lru_cache(maxsize=1)
@torch.inference_mode()
def _set(wanted):
    for fault, switch in _switches.items():
        switch.fill_(fault == wanted)
        switch.item()  # waits, since passes run on another stream


def _route_wrongly(original, *args):
    routed = original(*args)
    _swap_two_experts(routed.ids)
    return routed


def _swap_two_experts(ids):
    """A token that chose expert 0 gets expert 2, and the other way round."""
    ids.bitwise_xor_(2 * _switches[WRONG_EXPERT] * ((ids == 0) | (ids == 2)))


def _deepen_first_draft(original, model, input_ids, positions, forward_batch, *args, **named):
    if forward_batch.forward_mode.is_target_verify():
        nodes = torch.arange(len(positions), device=positions.device)
        is_first_draft = nodes % forward_batch.spec_info.draft_token_num == 1
        positions = positions + _switches[WRONG_DEPTH] * is_first_draft
    return original(model, input_ids, positions, forward_batch, *args, **named)


def _drop_second_split(original, backend, slots, prefix_lens, *args, **named):
    """`slots` is the step's own copy."""
    if backend.use_mla and not backend.is_draft_runner:
        dropped = _SPLIT_KEYS * _switches[DROPPED_SPLIT] * (prefix_lens >= 2 * _SPLIT_KEYS)
        later = slots[:, _SPLIT_KEYS:_LONGEST]
        columns = torch.arange(later.shape[1], device=slots.device) + dropped[:, None]
        later.copy_(later.gather(1, columns.clamp(max=later.shape[1] - 1)))
        prefix_lens = prefix_lens - dropped
    return original(backend, slots, prefix_lens, *args, **named)
