"""The parts of the plugin that can refuse a set-up, and the message with which they do."""

import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum
from types import TracebackType

from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.names import ALGORITHM, BACKEND, DEFRAG_FLAG, GOVERNOR_FLAG


class Part(Enum):
    """Each has its name in a message, and the flag that turns it off."""

    ATTENTION = f"the {BACKEND} backend", "--attention-backend triton"
    TREES = ALGORITHM, "--speculative-algorithm DFLASH"
    GOVERNOR = f"{GOVERNOR_FLAG} auto", f"{GOVERNOR_FLAG} off"
    DEFRAG = f"{DEFRAG_FLAG} auto", f"{DEFRAG_FLAG} off"
    SHARDS = "decode context parallelism", "--dcp-size 1"

    def __init__(self, label: str, off_flag: str) -> None:
        self.label, self.off_flag = label, off_flag


# The parts that must go with each. Without DDTREE the governor serves only MLA models.
_DEPENDANTS = {Part.ATTENTION: set(Part), Part.TREES: {Part.GOVERNOR}}


@dataclass(frozen=True)
class Conflict:
    parts: tuple[Part, ...]
    what: str
    remedy: str

    def __str__(self) -> str:
        who = " and ".join(part.label for part in self.parts)
        verb = "does" if len(self.parts) == 1 else "do"
        return f"{who[0].upper()}{who[1:]} {verb} not support {self.what}. {self.remedy}."


def refuse(part: Part, what: str, remedy: str) -> UnsupportedError:
    """The error for one conflict that only a rank can see."""
    return UnsupportedError(_message([Conflict((part,), what, remedy)], in_use={part}))


def raise_if_any(
    conflicts: Iterable[Conflict], in_use: Collection[Part], has_drafter: bool
) -> None:
    if found := list(conflicts):
        raise without_traceback(_message(found, in_use, has_drafter))


def _message(conflicts: list[Conflict], in_use: Collection[Part], has_drafter: bool = True) -> str:
    refusing = {part for conflict in conflicts for part in conflict.parts}
    dependants = {other for part in refusing for other in _DEPENDANTS.get(part, ())}
    off = [part for part in Part if part in refusing | (dependants & set(in_use))]
    steps = []
    if Part.TREES in off and not has_drafter:  # which DFLASH would need
        off.remove(Part.TREES)
        steps.append("leave out --speculative-algorithm")
    if off:
        steps.append(f"add: {' '.join(part.off_flag for part in off)}")
    return "\n".join([*map(str, conflicts), f"Or {', and '.join(steps)}"])


def without_traceback(message: str) -> UnsupportedError:
    """An error that a program can catch, and that otherwise ends it with the message alone."""
    error, earlier = UnsupportedError(message), sys.excepthook

    def show(kind: type[BaseException], raised: BaseException, trace: TracebackType | None) -> None:
        if raised is error:
            print(message, file=sys.stderr)
        else:
            earlier(kind, raised, trace)

    sys.excepthook = show
    return error
