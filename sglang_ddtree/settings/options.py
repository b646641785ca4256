"""The options that SGLang's `ServerArgs` has no field for, and how they travel with it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sglang_ddtree.names import ALGORITHM, BACKEND
from sglang_ddtree.settings.ladder import DEFAULT_MAX_BATCH, Ladder
from sglang_ddtree.settings.refusals import Part

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

# A plugin cannot add a field to `ServerArgs`, but private attributes reach every rank with it.
_OPTIONS, _IS_CLAIMED, _LEFT_OUT = "_ddtree_options", "_ddtree_is_claimed", "_ddtree_left_out"

EAGLE_ALGORITHMS = "EAGLE3", "EAGLE", "NEXTN"
STEP_ALGORITHMS = ALGORITHM, "DFLASH", *EAGLE_ALGORITHMS  # whose drafters our step takes
TARGET_FIELDS = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
DRAFT_FIELD = "speculative_draft_attention_backend"


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the `--ddtree-...` flags set. None is on wherever it applies."""

    governor: bool | None = None
    governor_max_batch: int = DEFAULT_MAX_BATCH
    defrag: bool = False
    copy: bool = True  # in our step
    moe: bool | None = None
    fused_layers: bool | None = None
    budget: int | None = None  # for an EAGLE drafter. DDTREE's travels as SGLang's verify width.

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


def fields_naming_us(server_args: "ServerArgs", *fields: str) -> list[str]:
    from sglang.srt.arg_groups.overrides import resolving_view

    return [field for field in fields if getattr(resolving_view(server_args), field) == BACKEND]


def parts_asked_for(server_args: "ServerArgs") -> set[Part]:
    """These refuse what they cannot serve."""
    from sglang.srt.arg_groups.overrides import resolving_view

    from sglang_ddtree.compat.resolution import uses_ddtree

    options = options_of(server_args)
    attends = bool(fields_naming_us(server_args, *TARGET_FIELDS, DRAFT_FIELD))
    is_asked_for = {
        Part.ATTENTION: attends,
        Part.TREES: uses_ddtree(server_args),
        Part.GOVERNOR: options.governor,
        Part.DEFRAG: options.defrag,
        Part.SHARDS: attends and resolving_view(server_args).dcp_size > 1,
    }
    return {part for part in Part if is_asked_for[part]}


def parts_in_use(server_args: "ServerArgs") -> set[Part]:
    """Also our step and the governor, which are on by default wherever they apply."""
    from sglang.srt.arg_groups.overrides import attention_backends_of, resolving_view

    args, parts = resolving_view(server_args), parts_asked_for(server_args)
    has_drafter = (args.speculative_algorithm or "").upper() in STEP_ALGORITHMS
    decodes = attention_backends_of(args)[1] == BACKEND
    if has_drafter and decodes and not hasattr(server_args, _LEFT_OUT):
        parts.add(Part.TREES)
    if Part.TREES in parts and options_of(server_args).governor is None:
        parts.add(Part.GOVERNOR)
    return parts


def leave_step_out(server_args: "ServerArgs") -> None:
    setattr(server_args, _LEFT_OUT, True)


def uses_own_steps(server_args: "ServerArgs") -> bool:
    """Whether a server whose arguments are resolved decodes with our step."""
    return Part.TREES in parts_in_use(server_args)


def is_undrafted(server_args: "ServerArgs") -> bool:
    """Whether a server has DDTREE and no drafter, so that it only copies."""
    from sglang.srt.arg_groups.overrides import resolving_view

    from sglang_ddtree.compat.resolution import uses_ddtree

    return uses_ddtree(server_args) and not resolving_view(server_args).speculative_draft_model_path


def ladder_of(server_args: "ServerArgs") -> Ladder | None:
    """The widths of a server whose arguments are resolved, or None if it has no governor."""
    from sglang.srt.arg_groups.overrides import resolving_view

    if Part.GOVERNOR not in parts_in_use(server_args):
        return None
    widest = resolving_view(server_args).speculative_num_draft_tokens
    return Ladder.up_to(widest, options_of(server_args).governor_max_batch)
