"""Fits SGLang's argument resolution to the backend, before any weights are loaded.

Every SGLang process imports this module, so it imports little, and each hook does nothing unless
the backend was asked for.
"""

import logging
from typing import Any

from sglang.srt.arg_groups.overrides import (
    attention_backends_of,
    model_config_of,
    resolving_view,
)

from sglang_ddtree import ranks
from sglang_ddtree.attention import support
from sglang_ddtree.compat import release, requests
from sglang_ddtree.compat.cpu import environment
from sglang_ddtree.compat.resolution import Step, declare, declared, hook_steps, uses_ddtree
from sglang_ddtree.plugin import BACKEND

logger = logging.getLogger(__name__)

_TARGET_FIELDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_DRAFT_FIELD = "speculative_draft_attention_backend"


def register_hooks() -> None:
    hook_steps(_names_us, _check_flags, _check_machine_and_model, _resolve_speculation)


def _names_us(server_args: Any) -> bool:
    return bool(_fields_naming_us(server_args, *_TARGET_FIELDS, _DRAFT_FIELD))


def _fields_naming_us(server_args: Any, *fields: str) -> list[str]:
    return [field for field in fields if getattr(resolving_view(server_args), field) == BACKEND]


def _check_flags(server_args: Any, sglang_step: Step) -> None:
    support.check_flags(resolving_view(server_args))
    ranks.claim(server_args)
    requests.install_front_end_hooks()
    sglang_step(server_args)


def _check_machine_and_model(server_args: Any, sglang_step: Step) -> None:
    device = resolving_view(server_args).device
    support.check_device(device)
    if device == "cpu":
        environment.prepare()

    obstacle = support.kernel_obstacle(model_config_of(server_args))
    if obstacle and device == "cpu":
        logger.warning("ddtree: %s, so plain torch attention serves it.", obstacle)
    elif obstacle:
        logger.warning("ddtree: %s, so SGLang's Triton backend serves it.", obstacle)
        if uses_ddtree(server_args):  # our subclass of that backend lays out the tree mask
            support.check_compiler()
        else:
            fields = _fields_naming_us(server_args, *_TARGET_FIELDS)
            declare(server_args, **dict.fromkeys(fields, "triton"))
    elif device == "cuda":
        support.check_compiler()
        release.check_flashinfer()
    sglang_step(server_args)


def _resolve_speculation(server_args: Any, sglang_step: Step) -> None:
    args = resolving_view(server_args)
    if args.speculative_algorithm is None:
        sglang_step(server_args)
        return

    prefill, decode = attention_backends_of(args)
    if decode == BACKEND and prefill != BACKEND and args.speculative_attention_mode != "decode":
        logger.warning("ddtree: --speculative-attention-mode is set to decode, so that we verify.")
        declare(server_args, speculative_attention_mode="decode")
    if getattr(args, _DRAFT_FIELD) is None:
        declare(server_args, **{_DRAFT_FIELD: BACKEND})

    # SGLang keeps its lists of what may do paged trees, and DFLASH, in local variables.
    stand_ins = dict.fromkeys(_fields_naming_us(server_args, "attention_backend"), "triton")
    if args.device == "cpu" and args.speculative_algorithm.upper() == "DFLASH":
        stand_ins["device"] = "cuda"
    with declared(server_args, **stand_ins):
        sglang_step(server_args)
    support.check_algorithm(args)
