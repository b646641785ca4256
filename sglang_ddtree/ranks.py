"""Starts our parts in each rank of one of our servers. `PHASES` has the order."""

import functools
import os
import sys
from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, TypeVar

from sglang_ddtree.compat import hooks
from sglang_ddtree.names import ALWAYS_CONTEST
from sglang_ddtree.settings.options import is_claimed, ladder_of, options_of, uses_own_steps

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import ServerArgs

T = TypeVar("T")
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


class When(Enum):
    """The moments of SGLang's start-up at which a phase can run."""

    BEFORE_RANKS_MEET = auto()
    BEFORE_KV_POOL = auto()  # the weights are loaded, and what memory is left goes to the pool
    BEFORE_GRAPHS = auto()
    AFTER_GRAPHS = auto()
    AFTER_POOL_IS_FINAL = auto()
    BEFORE_READY = auto()


class Rank:
    """Each phase does nothing on a server without its part."""

    scheduler: "Scheduler"  # from the second moment on

    def __init__(self, server_args: "ServerArgs") -> None:
        from sglang.srt.arg_groups.overrides import resolving_view

        from sglang_ddtree.allreduce.dispatch import Dispatch as AllReduce
        from sglang_ddtree.moe.dispatch import Dispatch as Experts
        from sglang_ddtree.speculation.start import Speculation

        self._server_args, self._args = server_args, resolving_view(server_args)
        self._options, self._ladder = options_of(server_args), ladder_of(server_args)
        has_step, has_lora = uses_own_steps(server_args), self._args.enable_lora
        self._step = Speculation(self._ladder, self._options.copy) if has_step else None
        self._all_reduce = AllReduce(self._ladder) if self._has_all_reduce_rivals() else None
        self._experts = None
        if self._options.moe is not False:
            is_asked_for = bool(self._options.moe)
            self._experts = Experts(bool(has_lora or self._args.lora_paths), is_asked_for)

    def _has_all_reduce_rivals(self) -> bool:
        from sglang.srt.environ import envs
        from sglang.srt.runtime_context import get_platform

        has_rivals = (
            self._args.enable_torch_symm_mem
            or self._args.flashinfer_allreduce_fusion_backend is not None
            or envs.SGLANG_ENABLE_PCIE_IPC_ALLREDUCE.get()
        )
        is_forced = os.environ.get(ALWAYS_CONTEST) == "1"
        return self._args.tp_size > 1 and (is_forced or (has_rivals and get_platform().is_sm120))

    def check_sglang(self) -> None:
        from sglang_ddtree.compat import points

        points.check()

    def adapt_to_cpu(self) -> None:
        from sglang_ddtree.compat.cpu import hooks as cpu_hooks
        from sglang_ddtree.compat.cpu import shards as cpu_shards

        if self._args.device == "cpu":
            cpu_hooks.install()
            if self._args.dcp_size > 1:
                cpu_shards.install()

    def apply_patches(self) -> None:
        from sglang_ddtree.patches import selection

        selection.apply_wanted(self._server_args, self._ladder, self._step is not None)

    def hook_parts(self) -> None:
        """After the patches, two of which make the all-reduce paths."""
        from sglang_ddtree.attention import hybrid
        from sglang_ddtree.defrag import scheduling as defrag
        from sglang_ddtree.speculation import acceptance_counts, draft_slots, sglang_steps

        hybrid.install_hooks()
        if self._args.speculative_algorithm is not None:
            draft_slots.install_hooks()
            acceptance_counts.install_hooks()
            if self._step is None:
                sglang_steps.install_hooks(self._server_args)
        for part in (self._step, self._all_reduce, self._experts):
            if part is not None:
                part.install_hooks()
        if self._options.defrag:
            defrag.select_radix_core()

    def check_target(self) -> None:
        if self._step is not None:
            self._step.check_target(self.scheduler)

    def autotune_experts(self) -> None:
        if self._experts is not None:
            self._experts.start(self.scheduler)

    def autotune_all_reduce(self) -> None:
        if self._all_reduce is not None:
            self._all_reduce.start(self.scheduler)

    def autotune_fused_layers(self) -> None:
        if (asked := self._options.fused_layers) is not False:
            from sglang_ddtree.fused import dispatch

            runner = self.scheduler.tp_worker.model_runner
            dispatch.start(runner, self._args, self._experts, is_asked_for=bool(asked))

    def limit_graphs(self) -> None:
        from sglang_ddtree.attention import factory

        if self._step is not None:
            self._step.limit_graphs(self.scheduler, factory.target_backend())

    def take_over_decoding(self) -> None:
        if self._step is not None:
            self._step.take_over(self.scheduler)

    def capture_steps(self) -> None:
        if self._step is not None:
            self._step.capture_steps()

    def start_defragmentation(self) -> None:
        from sglang_ddtree.defrag import scheduling as defrag

        if self._options.defrag:
            defrag.start(self.scheduler)


PHASES: tuple[tuple[When, Callable[[Rank], None]], ...] = (
    (When.BEFORE_RANKS_MEET, Rank.check_sglang),
    (When.BEFORE_RANKS_MEET, Rank.adapt_to_cpu),
    (When.BEFORE_RANKS_MEET, Rank.apply_patches),
    (When.BEFORE_RANKS_MEET, Rank.hook_parts),
    (When.BEFORE_KV_POOL, Rank.check_target),
    (When.BEFORE_KV_POOL, Rank.autotune_experts),
    (When.BEFORE_KV_POOL, Rank.autotune_all_reduce),
    (When.BEFORE_GRAPHS, Rank.autotune_fused_layers),
    (When.BEFORE_GRAPHS, Rank.limit_graphs),
    (When.AFTER_GRAPHS, Rank.take_over_decoding),
    (When.AFTER_POOL_IS_FINAL, Rank.capture_steps),
    (When.BEFORE_READY, Rank.start_defragmentation),
)


def register_hooks() -> None:
    if "sglang.srt.managers.scheduler" in sys.modules:  # else this process is no rank
        hooks.wrap("sglang.srt.distributed.bootstrap._set_all_reduce_flags", _start)


def _start(original: Callable[[], None]) -> None:
    from sglang.srt.runtime_context import get_server_args

    if is_claimed(server_args := get_server_args()):
        _run(rank := Rank(server_args), When.BEFORE_RANKS_MEET)
        for method, before, after in (
            ("init_memory_pools", When.BEFORE_KV_POOL, None),
            ("init_all_cuda_graphs", When.BEFORE_GRAPHS, When.AFTER_GRAPHS),
            ("init_model_worker", None, When.AFTER_POOL_IS_FINAL),
            ("get_init_info", When.BEFORE_READY, None),
        ):
            hooks.wrap(f"{_SCHEDULER}.{method}", functools.partial(_around, rank, before, after))
    original()


def _around(
    rank: Rank,
    before: When | None,
    after: When | None,
    original: Callable[["Scheduler"], T],
    scheduler: "Scheduler",
) -> T:
    rank.scheduler = scheduler
    _run(rank, before)
    result = original(scheduler)
    _run(rank, after)
    return result


def _run(rank: Rank, now: When | None) -> None:
    for when, phase in PHASES:
        if when is now:
            phase(rank)
