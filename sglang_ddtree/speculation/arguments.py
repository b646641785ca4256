"""Adds `--speculative-ddtree-budget`, and resolves DDTREE's arguments before any weights load.

Every SGLang process imports this module, so it imports little, and no hook changes anything unless
DDTREE was asked for.
"""

import argparse
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view

from sglang_ddtree.compat import hooks
from sglang_ddtree.compat.resolution import (
    Step,
    declare,
    declared,
    hook_steps,
    uses_ddtree,
    verify_backend_of,
)
from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.plugin import ALGORITHM, BACKEND
from sglang_ddtree.speculation import support

_BUDGET_FLAG = "--speculative-ddtree-budget"
_DEFAULT_BUDGET = 32


def register_hooks() -> None:
    """After the backend's, so that these run outside them."""
    hooks.wrap("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flag)
    hooks.wrap("sglang.srt.server_args.ServerArgs.from_cli_args", _budget_to_nodes)
    hook_steps(uses_ddtree, _choose_defaults, _check_models, _resolve_as_dflash)


def _add_flag(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    parser.add_argument(
        _BUDGET_FLAG,
        type=int,
        help=f"DDTREE only. Drafted tokens in each tree, from 1 to 256; default {_DEFAULT_BUDGET}.",
    )


def _budget_to_nodes(original: Callable[..., Any], cls: type, parsed: argparse.Namespace) -> Any:
    """A plugin cannot add a field to `ServerArgs`, so the budget travels as the verify width."""
    budget = getattr(parsed, "speculative_ddtree_budget", None)
    if budget is None:
        return original(cls, parsed)
    if (parsed.speculative_algorithm or "").upper() != ALGORITHM:
        raise UnsupportedError(f"{_BUDGET_FLAG} needs --speculative-algorithm {ALGORITHM}.")
    if parsed.speculative_num_draft_tokens not in (None, budget + 1):
        raise UnsupportedError(
            f"{_BUDGET_FLAG} {budget} means {budget + 1} nodes with the root, but "
            f"--speculative-num-draft-tokens is {parsed.speculative_num_draft_tokens}. Leave that "
            "flag out; --speculative-dflash-block-size sets the drafter's block."
        )
    fields = {**vars(parsed), "speculative_num_draft_tokens": budget + 1}
    return original(cls, argparse.Namespace(**fields))


def _choose_defaults(server_args: Any, sglang_step: Step) -> None:
    args = resolving_view(server_args)
    declare(server_args, speculative_algorithm=ALGORITHM)
    if args.attention_backend is None:
        declare(server_args, attention_backend=BACKEND)
    if args.speculative_num_draft_tokens is None:
        declare(server_args, speculative_num_draft_tokens=_DEFAULT_BUDGET + 1)
    support.check_flags(args)
    sglang_step(server_args)


def _check_models(server_args: Any, sglang_step: Step) -> None:
    target = model_config_of(server_args)
    support.check_target(target)
    support.check_drafter(resolving_view(server_args), target)
    sglang_step(server_args)


def _resolve_as_dflash(server_args: Any, sglang_step: Step) -> None:
    """SGLang's rules for DFLASH settle everything about the drafter, its block size included."""
    args = resolving_view(server_args)
    with declared(server_args, speculative_algorithm="DFLASH", speculative_num_draft_tokens=None):
        sglang_step(server_args)
        declare(server_args, speculative_dflash_block_size=args.speculative_num_draft_tokens)
    support.check_resolved(args, verify_backend_of(args))
