"""Adds the governor's flags, and refuses what contradicts them before any weights load.

Every SGLang process imports this module, so it imports little, and no hook changes anything unless
the governor was asked for.
"""

import argparse
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view

from sglang_ddtree.compat import hooks
from sglang_ddtree.compat.resolution import Step, declared, hook_steps, verify_backend_of
from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.plugin import ALGORITHM, BACKEND
from sglang_ddtree.speculation import support
from sglang_ddtree.speculation.governor.ladder import DEFAULT_MAX_BATCH, Ladder

FLAG = "--ddtree-governor"
_MAX_BATCH_FLAG = "--ddtree-governor-max-batch"
_ALGORITHMS = (ALGORITHM, "DFLASH", "EAGLE3")
# A plugin cannot add a field to `ServerArgs`, but private attributes travel with it.
_MAX_BATCH = "_ddtree_governor_max_batch"
_FEATURES: support.Features = {
    **support.OUTSIDE_OUR_STEPS,
    "speculative_use_rejection_sampling": ("rejection sampling", support.UNUSED),
    "enable_multi_layer_eagle": ("multi-layer EAGLE", support.UNUSED),
}


def register_hooks() -> None:
    """After the algorithm's, so that these run outside them."""
    hooks.wrap("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flags)
    hooks.wrap("sglang.srt.server_args.ServerArgs.from_cli_args", _carry_flags)
    hook_steps(is_governed, _check_flags, _check_target, _resolve_speculation)


def is_governed(server_args: Any) -> bool:
    return hasattr(server_args, _MAX_BATCH)


def ladder_of(server_args: Any) -> Ladder:
    """For resolved arguments."""
    args = resolving_view(server_args)
    can_narrow = args.speculative_algorithm == ALGORITHM
    max_batch = getattr(server_args, _MAX_BATCH)
    return Ladder.up_to(args.speculative_num_draft_tokens, can_narrow, max_batch)


def refuse(what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"{FLAG} auto does not support {what}. {remedy}, or pass {FLAG} off.")


def _add_flags(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    hooks.add_switch(
        parser, FLAG, "auto narrows speculation, or switches it off, whenever that measures faster."
    )
    parser.add_argument(
        _MAX_BATCH_FLAG,
        type=int,
        help=f"Above this many running requests, speculation is off; default {DEFAULT_MAX_BATCH}.",
    )


def _carry_flags(original: Callable[..., Any], cls: type, parsed: argparse.Namespace) -> Any:
    server_args = original(cls, parsed)
    max_batch = getattr(parsed, "ddtree_governor_max_batch", None)
    if getattr(parsed, "ddtree_governor", "off") == "auto":
        setattr(server_args, _MAX_BATCH, DEFAULT_MAX_BATCH if max_batch is None else max_batch)
    elif max_batch is not None:
        raise UnsupportedError(f"{_MAX_BATCH_FLAG} needs {FLAG} auto.")
    return server_args


def _check_flags(server_args: Any, sglang_step: Step) -> None:
    args = resolving_view(server_args)
    if (max_batch := getattr(server_args, _MAX_BATCH)) < 1:
        raise refuse(f"{_MAX_BATCH_FLAG} {max_batch}", "Allow at least one request")
    if (args.speculative_algorithm or "").upper() not in _ALGORITHMS:
        named = f"--speculative-algorithm {args.speculative_algorithm}"
        raise refuse(
            named if args.speculative_algorithm else "a server without --speculative-algorithm",
            f"Use one of {', '.join(_ALGORITHMS)}",
        )
    if feature := support.first_in_use(args, _FEATURES):
        raise refuse(feature, "Leave that flag out")
    sglang_step(server_args)


def _check_target(server_args: Any, sglang_step: Step) -> None:
    if support.is_hybrid(model_config_of(server_args)):
        raise refuse("hybrid linear-attention models", "Serve another model")
    sglang_step(server_args)


def _resolve_speculation(server_args: Any, sglang_step: Step) -> None:
    args = resolving_view(server_args)
    # Left unset, SGLang would make it 48. Any other value keeps the limit of plain serving.
    with declared(server_args, max_running_requests=args.max_running_requests or DEFAULT_MAX_BATCH):
        sglang_step(server_args)
    if (backend := verify_backend_of(args)) != BACKEND:
        raise refuse(
            f"verifying on the {backend} backend",
            f"Use --attention-backend {BACKEND}, with an MLA model or with {ALGORITHM}",
        )
    if obstacle := support.draft_ring_obstacle(args):
        raise refuse(*obstacle)
    if args.speculative_num_draft_tokens < 2:
        raise refuse("a drafter that drafts nothing", "Raise --speculative-num-draft-tokens")

    from sglang_ddtree.speculation.governor import admin

    admin.install_front_end_hook()
