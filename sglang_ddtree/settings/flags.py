"""Adds our flags to SGLang's command line, and turns them into `Options`."""

import argparse
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang_ddtree.compat import hooks
from sglang_ddtree.launch import rendezvous
from sglang_ddtree.names import (
    ALGORITHM,
    BACKEND,
    BUDGET_FLAG,
    COPY_FLAG,
    DEFRAG_FLAG,
    FUSED_FLAG,
    GOVERNOR_FLAG,
    MAX_BATCH_FLAG,
    MOE_FLAG,
    STARTED_BY_SERVE,
    names_us,
)
from sglang_ddtree.settings.ladder import DEFAULT_MAX_BATCH
from sglang_ddtree.settings.options import EAGLE_ALGORITHMS, STEP_ALGORITHMS, Options
from sglang_ddtree.settings.refusals import without_traceback

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)

DEFAULT_BUDGET = 32
_YAML_FALSE = ("off", "false", "no")
_ASKED = {"auto": True, "off": False, None: None}
_SWITCHES = {
    GOVERNOR_FLAG: "auto narrows speculation, or switches it off, whenever that measures faster.",
    DEFRAG_FLAG: "auto keeps each request's KV slots in long runs.",
    COPY_FLAG: "auto also drafts by copying from the request's own text.",
    MOE_FLAG: "auto runs INT4 experts on our kernel, at the sizes where it beats Marlin.",
    FUSED_FLAG: "auto fuses an MLA layer's small kernels, at the sizes where that is faster.",
}


def register_hooks() -> None:
    hooks.wrap("sglang.srt.server_args.ServerArgs.add_cli_args", _add)
    hooks.wrap("sglang.srt.server_args.ServerArgs.from_cli_args", _read)


def _add(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    parser.add_argument(
        BUDGET_FLAG,
        type=int,
        help=f"Drafted tokens in each tree, from 1 to 256. DDTREE's default is {DEFAULT_BUDGET}; "
        "EAGLE3, EAGLE and NEXTN keep --speculative-num-draft-tokens unless it is given.",
    )
    for flag, meaning in _SWITCHES.items():
        parser.add_argument(
            flag,
            choices=("auto", "off"),
            type=lambda text: "off" if text.lower() in _YAML_FALSE else text,
            help=f"{meaning} The default is {'off' if flag == DEFRAG_FLAG else 'auto'}.",
        )
    parser.add_argument(
        MAX_BATCH_FLAG,
        type=int,
        help=f"Above this many running requests, speculation is off; default {DEFAULT_MAX_BATCH}.",
    )
    parser.add_argument(  # SGLang has no way to undo a config's `enable-torch-symm-mem: true`
        "--disable-torch-symm-mem",
        action="store_false",
        dest="enable_torch_symm_mem",
        default=argparse.SUPPRESS,
        help="Undoes an earlier --enable-torch-symm-mem, such as a config's.",
    )


def _read(
    original: Callable[..., "ServerArgs"], cls: type, parsed: argparse.Namespace
) -> "ServerArgs":
    if os.environ.pop(STARTED_BY_SERVE, None):
        rendezvous.stay_on_loopback(parsed)
    given = vars(parsed)
    governor, max_batch = given.get("ddtree_governor"), given.get("ddtree_governor_max_batch")
    algorithm = (parsed.speculative_algorithm or "").upper()
    drafts, needed = algorithm in STEP_ALGORITHMS, f"--speculative-algorithm {ALGORITHM}"
    if max_batch is not None and governor != "auto" and (governor == "off" or not drafts):
        _unused(MAX_BATCH_FLAG, f"{GOVERNOR_FLAG} auto", is_overridden=bool(governor or algorithm))
    if given.get("ddtree_copy") == "auto" and not drafts:
        _unused(COPY_FLAG, needed, is_overridden=bool(algorithm))
    budget = given.get("speculative_ddtree_budget")
    if budget is not None and algorithm not in (ALGORITHM, *EAGLE_ALGORITHMS):
        _unused(BUDGET_FLAG, needed, is_overridden=bool(algorithm))
    for flag, field in (MOE_FLAG, "ddtree_moe"), (FUSED_FLAG, "ddtree_fused_layers"):
        if given.get(field) == "auto" and not names_us(map(str, [algorithm, *given.values()])):
            _unused(flag, f"--attention-backend {BACKEND}", parsed.attention_backend is not None)
    options = Options(
        governor=_ASKED[governor],
        governor_max_batch=DEFAULT_MAX_BATCH if max_batch is None else max_batch,
        defrag=given.get("ddtree_defrag") == "auto",
        copy=given.get("ddtree_copy") != "off",
        moe=_ASKED[given.get("ddtree_moe")],
        fused_layers=_ASKED[given.get("ddtree_fused_layers")],
        budget=budget if algorithm in EAGLE_ALGORITHMS else None,
    )
    if budget is not None and algorithm == ALGORITHM:
        parsed = _with_budget_as_width(parsed, budget)
    server_args = original(cls, parsed)
    return server_args if options == Options() else options.attach(server_args)


def _with_budget_as_width(parsed: argparse.Namespace, budget: int) -> argparse.Namespace:
    """The budget travels as SGLang's verify width, which is also how `sglang.Engine` takes it."""
    if parsed.speculative_num_draft_tokens not in (None, budget + 1):
        raise without_traceback(
            f"{BUDGET_FLAG} {budget} means {budget + 1} nodes with the root, but "
            f"--speculative-num-draft-tokens is {parsed.speculative_num_draft_tokens}. Leave that "
            "flag out; --speculative-dflash-block-size sets the drafter's block."
        )
    return argparse.Namespace(**{**vars(parsed), "speculative_num_draft_tokens": budget + 1})


def _unused(flag: str, needed: str, is_overridden: bool) -> None:
    """Reports a flag of a part that is off. A command line may turn off a part that its config
    sets up, and cannot take the config's other flags back, so that is only a warning."""
    if not is_overridden:
        raise without_traceback(f"{flag} needs {needed}.")
    logger.warning("ddtree: %s has no effect without %s.", flag, needed)
