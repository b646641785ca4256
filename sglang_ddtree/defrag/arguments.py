"""Adds `--ddtree-defrag`, and refuses what it cannot keep consistent before any weights load.

Every SGLang process imports this module, so it imports little, and no hook changes anything unless
defragmentation was asked for.
"""

import argparse
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.environ import envs

from sglang_ddtree import ranks
from sglang_ddtree.compat import hooks
from sglang_ddtree.compat.resolution import Step, hook_steps
from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.plugin import BACKEND
from sglang_ddtree.speculation import support

FLAG = "--ddtree-defrag"
_IS_ON = "_ddtree_defragments"
_LARGEST_PAGE = 512  # two must fit one launch
# Each of these names slots somewhere that a repair does not reach, or has several steps in flight.
_FEATURES: support.Features = {
    **support.MORE_THAN_ONE_POOL,
    "radix_cache_backend": ("another radix cache", support.UNUSED),
    "enable_return_routed_experts": ("returning routed experts", support.UNUSED),
    "enable_prefill_weight_versions": ("weight versions by slot", support.UNUSED),
    "kv_canary": ("the KV canary", (None, "none")),
}


def register_hooks() -> None:
    """After the others, so that these run outside them."""
    hooks.wrap("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flag)
    hooks.wrap("sglang.srt.server_args.ServerArgs.from_cli_args", _carry_flag)
    hook_steps(is_on, _check_flags, _check_model, _check_resolved)


def is_on(server_args: Any) -> bool:
    return hasattr(server_args, _IS_ON)


def refuse(what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"{FLAG} auto does not support {what}. {remedy}, or pass {FLAG} off.")


def _add_flag(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    hooks.add_switch(parser, FLAG, "auto keeps each request's KV slots in long runs.")


def _carry_flag(original: Callable[..., Any], cls: type, parsed: argparse.Namespace) -> Any:
    server_args = original(cls, parsed)
    if getattr(parsed, "ddtree_defrag", "off") == "auto":
        setattr(server_args, _IS_ON, True)
    return server_args


def _check_flags(server_args: Any, sglang_step: Step) -> None:
    if feature := support.first_in_use(resolving_view(server_args), _FEATURES):
        raise refuse(feature, "Leave that flag out")
    core = envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND
    if core.is_set() and core.get() != "python":
        raise refuse(f"the {core.get()} radix core, which cannot move slots", f"Unset {core.name}")
    sglang_step(server_args)
    if not ranks.is_claimed(server_args):
        raise refuse("other attention backends", f"Use --attention-backend {BACKEND}")


def _check_model(server_args: Any, sglang_step: Step) -> None:
    model = model_config_of(server_args)
    if model.is_hybrid_swa or support.is_hybrid(model):
        raise refuse("hybrid models, which have several pools", "Serve another model")
    sglang_step(server_args)


def _check_resolved(server_args: Any, sglang_step: Step) -> None:
    sglang_step(server_args)
    args = resolving_view(server_args)
    if args.page_size > _LARGEST_PAGE:
        raise refuse(f"--page-size {args.page_size}", f"Use at most {_LARGEST_PAGE}")
    if obstacle := support.draft_ring_obstacle(args):
        raise refuse(*obstacle)
