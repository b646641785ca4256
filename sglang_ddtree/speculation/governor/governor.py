"""Stands between SGLang's scheduler and its speculative worker."""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.runtime_context import get_memory, get_observability, get_parallel, get_schedule

from sglang_ddtree.compat import hooks, lagging
from sglang_ddtree.settings.ladder import OFF, Ladder
from sglang_ddtree.speculation.governor import admin, host_cache
from sglang_ddtree.speculation.governor.costs import Load
from sglang_ddtree.speculation.governor.graphs import AnyWidthBackend, LadderGraphs
from sglang_ddtree.speculation.governor.policy import Policy, Reason
from sglang_ddtree.speculation.governor.report import Report
from sglang_ddtree.speculation.governor.stopwatch import Stopwatch
from sglang_ddtree.speculation.steps import Evidence, Steps
from sglang_ddtree.speculation.steps.dflash import DFlashSteps, TreeSteps
from sglang_ddtree.speculation.steps.eagle import EagleSteps

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_STEPS: dict[str, Callable[[Any], Steps]] = {
    "DDTREE": TreeSteps,
    "DFLASH": DFlashSteps,
    "EAGLE": EagleSteps,  # also a model's own multi-token head
    "EAGLE3": EagleSteps,
}


class Governor:
    def __init__(self, worker: Any, algorithm: str, policy: Policy, graphs: LadderGraphs) -> None:
        self._policy, self._graphs = policy, graphs
        self._prefill = worker.forward_batch_generation
        self._steps = _STEPS[algorithm](worker)
        self._stopwatch = Stopwatch(policy.ladder, worker.device)
        self._ranks = get_parallel().tp_group
        is_first = self._ranks.rank_in_group == 0
        self.report = Report(policy, is_first and get_observability().enable_metrics, is_first)
        self._started = time.monotonic()
        self._width, self._load = OFF, Load(0, 0)  # of the step that was last prepared
        self._is_forming_prefill = False

    def form_prefill(self, original: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """With mixed chunks, SGLang prepares the running requests in here, and no step follows."""
        self._is_forming_prefill = True
        try:
            return original(*args, **named)
        finally:
            self._is_forming_prefill = False

    def prepare(self, give_slots: Callable[[Any], None], batch: "ScheduleBatch") -> None:
        """Chooses the width before SGLang allocates, since a step may need no new slots."""
        if self._is_forming_prefill:
            return give_slots(batch)
        context = sum(request.kv.kv_committed_len for request in batch.reqs)
        self._load = Load(len(batch.reqs), context)
        # Ranks time their steps differently, and would hang if their widths differed.
        self._width, reason = self._ranks.broadcast_object(self._choose(batch, self._load))
        self.report.chose(self._width, reason)
        if self._width != OFF or self._steps.needs_slots(batch):
            give_slots(batch)

    def forward(self, batch: "ScheduleBatch", **options: Any) -> Any:
        if not batch.forward_mode.is_decode():
            self._steps.catch_up()  # this pass may read, or take over, the slots that lag
            result = self._prefill(batch, **options)
            self._stopwatch.end_pass()
            return result

        resumes = self._width != OFF and not self._steps.can_draft
        width = OFF if resumes else self._width
        self._graphs.select(width)
        evidence: Evidence = ()
        if width == OFF:
            result = self._steps.verify_root(batch, resumes, **options)
        else:
            self._steps.catch_up()
            result, evidence = self._steps.speculate(batch, width, **options)
        self._stopwatch.end_step(width, self._load, evidence)
        return result

    def catch_up(self) -> None:
        """Writes the drafter's backlog, as is needed before slots change their numbers."""
        self._steps.catch_up()

    def _choose(self, batch: "ScheduleBatch", load: Load) -> tuple[int, Reason]:
        now = time.monotonic() - self._started
        for sample in self._stopwatch.finished():
            self._policy.observe(now, sample)
            self.report.spent(sample)
        return self._policy.choose(now, load)


def install_hooks(ladder: Ladder, backend: Callable[[], AnyWidthBackend]) -> None:
    """Starts the governor when SGLang captures graphs. `backend` then gives the target's."""
    hooks.wrap(f"{_SCHEDULER}.init_all_cuda_graphs", functools.partial(_start, ladder, backend))


def _start(
    ladder: Ladder,
    backend: Callable[[], AnyWidthBackend],
    original: Callable[[Any], None],
    scheduler: "Scheduler",
) -> None:
    worker, policy = scheduler.draft_worker, Policy(ladder)
    graphs = LadderGraphs(ladder, scheduler.tp_worker.model_runner, backend())
    original(scheduler)
    with torch.no_grad():
        graphs.capture()
    governor = Governor(worker, scheduler.spec_algorithm.name, policy, graphs)
    worker.forward_batch_generation = governor.forward
    lagging.register(governor.catch_up)
    hooks.wrap("sglang.srt.speculative.spec_utils.spec_prepare_for_decode", governor.prepare)
    if get_schedule().enable_mixed_chunk:
        hooks.wrap(f"{_SCHEDULER}._get_new_batch_prefill_raw", governor.form_prefill)
    if get_memory().enable_hierarchical_cache:
        host_cache.install_hooks(functools.partial(lagging.settle, scheduler))
    hooks.show_in_server_info("governor", governor.report.summary)
    admin.install_scheduler_hook(policy)
