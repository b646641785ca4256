"""Leaves room for a step's drafts in the KV pool and in a request's row of slots."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang_ddtree.compat import hooks
from sglang_ddtree.compat.installed import sglang_api

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler


def install_hooks() -> None:
    sglang_api.widen_slot_rows()
    hooks.wrap("sglang.srt.managers.scheduler.Scheduler.init_req_max_new_tokens", _cap_answer)


def _cap_answer(original: Callable[..., None], scheduler: "Scheduler", request: "Req") -> None:
    """SGLang cuts an answer to what the pool holds, but would abort it for want of the reserve."""
    original(scheduler, request)
    prompt, reserve = len(request.origin_input_ids), sglang_api.reserved_slots()
    room, params = scheduler.max_total_num_tokens - prompt - reserve, request.sampling_params
    if room < 1 and params.max_new_tokens > 1 and request.to_finish is None:
        request.set_finish_with_abort(
            f"The prompt's {prompt} tokens and {reserve} for a step's drafts do not fit the KV "
            f"pool of {scheduler.max_total_num_tokens}."
        )
    params.max_new_tokens = min(params.max_new_tokens, max(room, 1))
    params.min_new_tokens = min(params.min_new_tokens, params.max_new_tokens)
