"""The options that SGLang's `ServerArgs` has no field for, and how they travel with it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sglang_ddtree.names import ALGORITHM
from sglang_ddtree.settings.ladder import DEFAULT_MAX_BATCH, Ladder

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

# A plugin cannot add a field to `ServerArgs`, but private attributes reach every rank with it.
_OPTIONS, _IS_CLAIMED = "_ddtree_options", "_ddtree_is_claimed"


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the `--ddtree-...` flags set."""

    governor: bool = False
    governor_max_batch: int = DEFAULT_MAX_BATCH
    defrag: bool = False
    copy: bool = True  # under DDTREE
    moe: bool = False

    def attach(self, server_args: "ServerArgs") -> "ServerArgs":
        """Gives these options to the arguments, and returns those for `sglang.Engine`."""
        setattr(server_args, _OPTIONS, self)
        return server_args


def options_of(server_args: "ServerArgs") -> Options:
    return getattr(server_args, _OPTIONS, Options())


class _Claim:
    def __reduce__(self) -> tuple[Callable[[], "_Claim"], tuple[()]]:
        return _arrive, ()


def _arrive() -> _Claim:
    """SGLang 0.5.23 loads no plugin in the workers of `--tokenizer-worker-num`."""
    if "sglang.srt.entrypoints.http_server" in sys.modules:
        from sglang.srt.plugins import load_plugins

        load_plugins()
    return _Claim()


def claim(server_args: "ServerArgs") -> None:
    """Marks a server as ours, which it stays even if its model is handed to another backend."""
    setattr(server_args, _IS_CLAIMED, _Claim())


def is_claimed(server_args: "ServerArgs") -> bool:
    return hasattr(server_args, _IS_CLAIMED)


def uses_own_steps(server_args: "ServerArgs") -> bool:
    """Whether a server whose arguments are resolved has DDTREE or the governor."""
    from sglang_ddtree.compat.resolution import uses_ddtree

    return uses_ddtree(server_args) or options_of(server_args).governor


def is_undrafted(server_args: "ServerArgs") -> bool:
    """Whether a server has DDTREE and no drafter, so that it only copies."""
    from sglang.srt.arg_groups.overrides import resolving_view

    from sglang_ddtree.compat.resolution import uses_ddtree

    return uses_ddtree(server_args) and not resolving_view(server_args).speculative_draft_model_path


def ladder_of(server_args: "ServerArgs") -> Ladder | None:
    """The widths of a server whose arguments are resolved, or None if it has no governor."""
    from sglang.srt.arg_groups.overrides import resolving_view

    if not (options := options_of(server_args)).governor:
        return None
    args = resolving_view(server_args)
    can_narrow = args.speculative_algorithm == ALGORITHM
    return Ladder.up_to(args.speculative_num_draft_tokens, can_narrow, options.governor_max_batch)
