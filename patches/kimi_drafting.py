"""Lets a drafter reach the language model inside Kimi K2.5's multimodal wrapper."""

import functools
from collections.abc import Callable
from typing import Any

from sglang_ddtree.patches.status import State, Status

ARCHITECTURE = "KimiK25ForConditionalGeneration"
METHODS = (
    "get_embed_and_head",
    "set_embed_and_head",
    "set_eagle3_layers_to_capture",
    "set_dflash_layers_to_capture",
)


def _delegate(name: str) -> Callable[..., Any]:
    def method(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(wrapper.language_model, name)(*args, **kwargs)

    method.__name__ = name
    return method


@functools.cache
def apply() -> Status:
    from sglang.srt.models import kimi_k25

    wrapper = getattr(kimi_k25, ARCHITECTURE)
    missing = [name for name in METHODS if not hasattr(wrapper, name)]
    for name in missing:
        setattr(wrapper, name, _delegate(name))
    if missing:
        return Status(State.APPLIED, f"added {', '.join(missing)} to {ARCHITECTURE}")
    return Status(State.UPSTREAM, f"{ARCHITECTURE} has all {len(METHODS)} methods")
