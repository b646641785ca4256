"""Starts our parts in each rank of one of our servers, before it meets the other ranks."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang_ddtree.compat import hooks
from sglang_ddtree.names import ALWAYS_CONTEST
from sglang_ddtree.settings.ladder import Ladder
from sglang_ddtree.settings.options import (
    is_claimed,
    is_undrafted,
    ladder_of,
    options_of,
    uses_own_steps,
)

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def register_hooks() -> None:
    if "sglang.srt.managers.scheduler" in sys.modules:  # else this process is no rank
        hooks.wrap("sglang.srt.distributed.bootstrap._set_all_reduce_flags", _prepare)


def _prepare(original: Callable[[], None]) -> None:
    from sglang.srt.runtime_context import get_server_args

    if is_claimed(server_args := get_server_args()):
        _start_parts(server_args)
    original()


def _start_parts(server_args: "ServerArgs") -> None:
    """Installs the hooks of each part, in the order in which the parts then come into being.

    The patches come first, since two of them make the all-reduce paths. The contests run before
    the KV pool is sized, the governor captures graphs after that, and defragmentation starts last.
    """
    from sglang.srt.runtime_context import get_device

    from sglang_ddtree.attention import hybrid
    from sglang_ddtree.compat import points
    from sglang_ddtree.compat.cpu import hooks as cpu_hooks
    from sglang_ddtree.compat.cpu import shards as cpu_shards
    from sglang_ddtree.patches import selection

    points.check()
    ladder = ladder_of(server_args)
    if get_device().device == "cpu":
        cpu_hooks.install()
        if server_args.dcp_size > 1:
            cpu_shards.install()
    selection.apply_wanted(server_args, ladder, uses_own_steps(server_args))
    hybrid.install_hooks()
    _fix_speculation(server_args)
    if is_undrafted(server_args):  # SGLang would ask the target for a drafter's features
        features = "sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state"
        hooks.wrap(f"{features}._resolve_dflash_aux_hidden_state", lambda original, **named: None)
    if _needs_a_contest(server_args):
        from sglang_ddtree.allreduce.dispatch import Dispatch

        Dispatch(ladder).install_hooks()
    if options_of(server_args).moe:
        from sglang_ddtree.moe import dispatch

        dispatch.Dispatch(bool(server_args.enable_lora or server_args.lora_paths)).install_hooks()
    if ladder is not None:
        _start_governor(ladder)
    if options_of(server_args).defrag:
        from sglang_ddtree.defrag import scheduling

        scheduling.install_hooks()


def _fix_speculation(server_args: "ServerArgs") -> None:
    from sglang.srt.arg_groups.overrides import model_config_of, resolving_view

    from sglang_ddtree.compat.installed import sglang_api
    from sglang_ddtree.speculation import draft_slots, sglang_penalties

    args = resolving_view(server_args)
    if args.speculative_algorithm is not None:
        draft_slots.install_hooks()
    has_sglangs_steps = args.speculative_algorithm in sglang_penalties.ALGORITHMS
    sees_prefills = args.disaggregation_mode != "decode"  # with which the counts begin
    if has_sglangs_steps and sees_prefills and sglang_api.STEPS_RELAX_PENALTIES:
        sglang_penalties.install_hooks(model_config_of(server_args).vocab_size, args.device)


def _start_governor(ladder: Ladder) -> None:
    from sglang_ddtree.attention import factory
    from sglang_ddtree.speculation.governor import governor

    governor.install_hooks(ladder, factory.target_backend)


def _needs_a_contest(server_args: "ServerArgs") -> bool:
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
