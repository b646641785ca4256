"""What became of a patch."""

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    APPLIED = "applied"
    UPSTREAM = "already upstream"
    NOT_NEEDED = "not needed"
    LEFT_OUT = "left out"
    REFUSED = "refused"


@dataclass(frozen=True)
class Status:
    state: State
    reason: str

    def __str__(self) -> str:
        return f"{self.state.value}: {self.reason}"


NOT_SM120 = Status(State.NOT_NEEDED, "this is not an SM120 GPU")
