"""Validates `input_ids` in msgspec. SGLang walks them twice, once with Python calls for each id."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from sglang_ddtree.compat import hooks
from sglang_ddtree.patches.status import State, Status

_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]


def apply() -> Status:
    """The ranks only report it: the hooks are the front end's."""
    return Status(State.APPLIED, "input_ids are validated without a Python loop")


def install_front_end_hooks() -> None:
    hooks.wrap_front_end("sglang.api.v1.api_types.decode_TokenIds", _validate)
    hooks.wrap_front_end("sglang.srt.utils.field_validators.validate_list_i64_1d", _validate)


def _validate(original: Callable[[object], list[int]], value: object) -> list[int]:
    """SGLang judges anything but a list of ids, so its errors stay as they are."""
    try:
        return msgspec.convert(value, _TokenIds) if isinstance(value, list) else original(value)
    except msgspec.ValidationError:
        return original(value)
