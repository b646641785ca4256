"""Keeps SGLang from crashing on an odd request, or from calling it an error of its own."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang_ddtree.compat import hooks
from sglang_ddtree.patches.status import State, Status

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler


@functools.cache
def apply() -> Status:
    # SGLang calls this for every new request, just before it queues it.
    hooks.wrap(
        "sglang.srt.managers.scheduler.Scheduler.init_req_max_new_tokens", _drop_unknown_stops
    )
    return Status(State.APPLIED, "stop tokens that are not in the vocabulary are dropped")


def install_front_end_hooks() -> None:
    hooks.wrap("fastapi.routing.solve_dependencies", _refuse_other_json)


async def _refuse_other_json(original: Callable[..., Any], **parts: Any) -> Any:
    """SGLang's validators take any JSON for an object, and so answer a list with HTTP 500."""
    from fastapi import HTTPException

    try:
        return await original(**parts)
    except (AttributeError, TypeError) as error:
        if isinstance(body := parts.get("body"), dict | None):
            raise
        kind = type(body).__name__
        raise HTTPException(400, f"The body must be a JSON object, not a {kind}.") from error


def _drop_unknown_stops(
    original: Callable[..., None], scheduler: "Scheduler", request: "Req"
) -> None:
    """If any request of a batch has `min_tokens`, SGLang indexes the vocabulary with the stop
    tokens of all. One that is not in it can never occur, so dropping it changes no answer."""
    params, vocab = request.sampling_params, range(scheduler.model_config.vocab_size)
    if params.stop_token_ids:
        params.stop_token_ids = {token for token in params.stop_token_ids if token in vocab} or None
    original(scheduler, request)
