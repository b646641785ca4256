"""Matches `stop_regex` in linear time, with the Rust `regex` crate that pydantic-core holds.

SGLang's scheduler matches it after every step with Python's `re`, which backtracks. Unlike RE2,
the crate gives `\\w`, `\\d`, `\\s` and `\\b` their Unicode meanings, as Python does.
"""

import functools
import re
import sys
from types import SimpleNamespace

from pydantic_core import SchemaError, SchemaValidator, core_schema

from sglang_ddtree.patches.status import State, Status

_ELEMENT = re.compile(
    r"""
    \\. | (?P<set>\[\^?\]?(?:\\.|[^\]\\])*\])
    | (?P<repeat>[*+?]|\{(?:\d+|\d*,\d*)\})(?P<possessive>\+)? | .
    """,
    re.DOTALL | re.VERBOSE,
)
# What the crate spells otherwise than Python.
_OUTSIDE_SETS = {r"\Z": r"\z", "$": r"(?:$|\n\z)", "{": r"\{", r"\<": "<", r"\>": ">"}
_INSIDE_SETS = {"[": r"\[", "&": r"\&", "~": r"\~", r"\<": "<", r"\>": ">"}


@functools.cache
def apply() -> Status:
    from sglang.srt.managers.schedule_batch import Req

    # That module uses `re` for nothing else.
    sys.modules[Req.__module__].re = SimpleNamespace(search=search, error=re.error)  # type: ignore[attr-defined]
    return Status(State.APPLIED, "stop_regex is matched in linear time")


def search(pattern: str, text: str) -> bool | None:
    """None if there is no match, as from `re.search`."""
    return compiled(pattern).isinstance_python(text) or None


@functools.lru_cache(maxsize=512)
def compiled(pattern: str) -> SchemaValidator:
    """Raises `re.error` for a pattern that Python refuses, or that needs backtracking."""
    re.compile(pattern)
    schema = core_schema.str_schema(
        pattern=_ELEMENT.sub(_respelled, pattern), regex_engine="rust-regex"
    )
    try:
        return SchemaValidator(schema)
    except SchemaError as error:
        raise re.error(str(error).splitlines()[-1].strip().rstrip(".")) from None


def _respelled(element: re.Match[str]) -> str:
    text = element[0]
    if element["possessive"]:  # the crate would take it for a second repeat
        raise re.error("possessive repeats are not supported")
    if element["repeat"]:
        return text.replace("{,", "{0,")
    if element["set"]:
        return "[" + re.sub(r"\\.|.", lambda each: _INSIDE_SETS.get(each[0], each[0]), text[1:])
    return _OUTSIDE_SETS.get(text, text)
