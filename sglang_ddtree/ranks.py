"""What each rank of one of our servers does before it meets the others."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

from sglang_ddtree.compat import hooks

ALWAYS_CONTEST = "SGLANG_DDTREE_ALLREDUCE_CONTEST"
# A model without MLA is handed to another backend, but is still ours to patch.
_IS_OURS = "_ddtree_is_named"


def register_hooks() -> None:
    hooks.wrap("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flag)
    if "sglang.srt.managers.scheduler" in sys.modules:  # else this process is no rank
        hooks.wrap("sglang.srt.distributed.bootstrap._set_all_reduce_flags", _prepare)


def claim(server_args: Any) -> None:
    setattr(server_args, _IS_OURS, True)


def is_claimed(server_args: Any) -> bool:
    return hasattr(server_args, _IS_OURS)


def _add_flag(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    """SGLang has no way to undo a config's `enable-torch-symm-mem: true`."""
    original(parser)
    parser.add_argument(
        "--disable-torch-symm-mem",
        action="store_false",
        dest="enable_torch_symm_mem",
        default=argparse.SUPPRESS,
        help="Undoes an earlier --enable-torch-symm-mem, such as a config's.",
    )


def _prepare(original: Callable[[], None]) -> None:
    from sglang.srt.runtime_context import get_device, get_server_args

    if is_claimed(server_args := get_server_args()):
        from sglang_ddtree.compat.cpu import hooks as cpu_hooks
        from sglang_ddtree.defrag import arguments as defrag
        from sglang_ddtree.patches import selection

        if get_device().device == "cpu":
            cpu_hooks.install()
        selection.apply_wanted(server_args)
        if _needs_a_contest(server_args):
            from sglang_ddtree.allreduce.dispatch import Dispatch

            Dispatch().install_hooks()
        if defrag.is_on(server_args):
            from sglang_ddtree.defrag import scheduling

            scheduling.install_hooks()
    original()


def _needs_a_contest(server_args: Any) -> bool:
    from sglang.srt.arg_groups.overrides import resolving_view
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_platform

    args = resolving_view(server_args)
    has_rivals = (
        args.enable_torch_symm_mem
        or args.flashinfer_allreduce_fusion_backend is not None
        or envs.SGLANG_ENABLE_PCIE_IPC_ALLREDUCE.get()
    )
    is_forced = os.environ.get(ALWAYS_CONTEST) == "1"
    return args.tp_size > 1 and (is_forced or (has_rivals and get_platform().is_sm120))
