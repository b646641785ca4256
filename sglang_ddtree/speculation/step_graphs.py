"""Replays a small batch's step as one CUDA graph, from its draft to its commit.

A kind of step is captured when it comes for the second time. Its first has compiled the kernels.
"""

import copy
import dataclasses
import functools
import logging
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.model_executor.forward_batch_info import enable_num_token_non_padded
from sglang.srt.runtime_context import get_parallel

from sglang_ddtree.compat import hooks
from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.names import STEP_GRAPHS
from sglang_ddtree.patches import memory_estimate
from sglang_ddtree.settings.features import has_host_work_each_pass
from sglang_ddtree.speculation import capture
from sglang_ddtree.speculation.stages import RootStages

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch

logger = logging.getLogger(__name__)

AnyStages = TypeVar("AnyStages", bound=RootStages)
_STEPS_TO_EVICT = 128  # that a kind must take before it may have another's place


class Breaks(NamedTuple):
    """Where the host has work of its own, and a graph must therefore end."""

    before_verify: bool
    before_accept: bool


@dataclasses.dataclass(frozen=True)
class Launches(Generic[AnyStages]):
    """Calls that queue a step's stages. One may queue the next as well, which then does nothing."""

    stages: AnyStages
    calls: tuple[Callable[[], None], ...]
    is_replay: bool = False


@dataclasses.dataclass(frozen=True)
class _Captured:
    launches: Launches[Any]
    inputs: list[torch.Tensor]
    read_done: Any  # the event in it after which the scheduler may rewrite the slot table
    scratch: list[Any]  # of the drafter, which would free it when it needs more


def obstacle(worker: Any) -> str | None:
    """Why this server's steps cannot be captured whole, if they cannot."""
    runner = worker.model_runner
    backends = (each.attn_backend for each in (runner, *worker._draft_model_runners()))
    if os.environ.get(STEP_GRAPHS) == "0":
        return f"{STEP_GRAPHS} is 0"
    if not hasattr(runner.decode_cuda_graph_runner, "capture_bs"):
        return "CUDA graphs are off"
    if not all(hasattr(getattr(b, "decode_backend", b), "plans_on_device") for b in backends):
        return "the model's or the drafter's attention is planned on the host"
    if runner.model_config.model_is_mrope or runner.ngram_embedding_manager.enabled:
        return "the model's inputs are made on the host"
    if enable_num_token_non_padded():
        return "expert parallelism counts its tokens on the host"
    if has_host_work_each_pass(resolving_view(runner.server_args)) or runner.device_timer:
        return "SGLang works on the host around each pass"
    if get_parallel().tp_size > 1 and os.environ.get("NCCL_GRAPH_MIXING_SUPPORT") == "0":
        return "NCCL_GRAPH_MIXING_SUPPORT is 0"
    return None


class StepGraphs:
    """Every rank sees the same batches, and so captures the same steps."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self.obstacle = obstacle(worker)
        self._most_tokens = (
            memory_estimate.STEP_GRAPH_LOGITS // self._runner.model_config.vocab_size
        )
        self._captured: OrderedDict[Hashable, _Captured] = OrderedDict()
        self._taken: Counter[Hashable] = Counter()
        self._replays = 0
        if self.obstacle is not None:
            logger.info("ddtree: a step takes several graphs, because %s.", self.obstacle)
        hooks.show_in_server_info("step_graphs", self._summary)

    def _summary(self) -> dict[str, Any]:
        return {"off": self.obstacle, "captured": len(self._captured), "replays": self._replays}

    @functools.cached_property
    def _capturer(self) -> capture.Capturer:
        return capture.Capturer()

    def launches(
        self, stages: AnyStages, batch: "ScheduleBatch", breaks: Breaks
    ) -> Launches[AnyStages]:
        """Of these stages, or of earlier ones of their kind that a graph now fills again."""
        kind = self._kind_of(stages, batch, breaks)
        if kind is not None and kind not in self._captured and self._is_due(kind):
            self._captured[kind] = self._capture(stages, batch, breaks)
        if (captured := self._captured.get(kind)) is None:
            in_turn = stages.draft, stages.verify, stages.accept
            return Launches(stages, tuple(functools.partial(stage, batch) for stage in in_turn))
        self._captured.move_to_end(kind)
        self._replays += 1
        _copy(captured.inputs, _inputs_of(batch))
        self._runner.shared_read_done_event = captured.read_done
        return captured.launches

    def _kind_of(
        self, stages: RootStages, batch: "ScheduleBatch", breaks: Breaks
    ) -> Hashable | None:
        """All that the stages decide by on the host. None for a step that is never captured."""
        size = len(batch.reqs)
        if self.obstacle or (sampling := sglang_api.sampling_kind(batch.sampling_info)) is None:
            return None
        most = min(memory_estimate.STEP_GRAPH_REQUESTS, self._most_tokens // stages.width)
        if size > min(most, self._runner.decode_cuda_graph_runner.max_bs):
            return None
        return size, stages.width, sampling, batch.return_logprob, breaks

    def _is_due(self, kind: Hashable) -> bool:
        """Makes room if so."""
        self._taken[kind] += 1
        is_full = len(self._captured) >= memory_estimate.STEP_GRAPHS
        if self._taken[kind] < (_STEPS_TO_EVICT if is_full else 2):
            return False
        del self._taken[kind]
        if is_full:
            self._captured.popitem(last=False)
        return True

    def _capture(self, stages: RootStages, batch: "ScheduleBatch", breaks: Breaks) -> _Captured:
        inputs = [own.clone() for own in _inputs_of(batch)]
        fixed = _reading(batch, inputs)
        groups: list[list[Callable[[Any], None]]] = [[stages.draft], [], []]
        groups[breaks.before_verify].append(stages.verify)
        groups[2 if breaks.before_accept else breaks.before_verify].append(stages.accept)
        calls = (
            self._capturer.capture(functools.partial(_run, group, fixed)) if group else _nothing
            for group in groups
        )
        launches = Launches(stages, tuple(calls), is_replay=True)
        read_done = self._runner.decode_cuda_graph_runner.in_graph_metadata_prep_done
        return _Captured(launches, inputs, read_done, self._worker.drafter.scratch())


def _inputs_of(batch: "ScheduleBatch") -> list[torch.Tensor]:
    lens = batch.seq_lens  # they may come from the scheduler's stream
    lens.record_stream(torch.get_device_module(lens.device).current_stream())
    by_request = batch.req_pool_indices, lens, batch.spec_info.bonus_tokens
    return [*by_request, *_sampling_rows(batch).values()]


def _sampling_rows(batch: "ScheduleBatch") -> dict[str, torch.Tensor]:
    info = batch.sampling_info
    names = () if sglang_api.is_all_greedy(info) else sglang_api.SAMPLING_ROWS
    return {name: rows for name in names if (rows := getattr(info, name)) is not None}


def _reading(batch: "ScheduleBatch", inputs: list[torch.Tensor]) -> "ScheduleBatch":
    """A copy of the batch that has these in the place of its `_inputs_of`."""
    fixed = copy.copy(batch)
    fixed.spec_info = copy.copy(batch.spec_info)
    fixed.req_pool_indices, fixed.seq_lens, fixed.spec_info.bonus_tokens, *rows = inputs
    by_name = dict(zip(_sampling_rows(batch), rows, strict=True))
    fixed.sampling_info = dataclasses.replace(batch.sampling_info, **by_name)
    return fixed


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch for each dtype."""
    for dtype in {target.dtype for target in targets}:
        alike = [at for at, target in enumerate(targets) if target.dtype == dtype]
        torch._foreach_copy_([targets[at] for at in alike], [sources[at] for at in alike])


def _run(stages: list[Callable[[Any], None]], batch: "ScheduleBatch") -> None:
    for stage in stages:
        stage(batch)


def _nothing() -> None:
    pass
