"""Draws a DFlash drafter's guesses at a script, since one with random weights is never right.

Each guess is confident or not, and is right with the probability that it states. Confident ones are
more frequent where the text repeats itself, so that copying does not get those tokens for nothing.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bench.lib.session_loads import WRONG_GUESS, Script
from bench.lib.session_traces import Span

ACCEPTANCE_LENGTH = 2.69  # as reported for Kimi's DFlash drafter
BLOCK = 8  # the root and seven guesses
_CONFIDENT, _UNSURE = 0.92, 0.3
_REPEAT_NGRAM, _REPEAT_BOOST = 4, 1.6


@dataclass(frozen=True)
class Guesses:
    """One for each position of a script, whatever its depth in the block."""

    tokens: NDArray[np.int64]
    probabilities: NDArray[np.float64]


def draw(script: Script) -> Guesses:
    """With the share of confident guesses that brings the timed answers nearest to the target."""
    confidence, luck = np.random.default_rng(script.tokens[0]).random((2, len(script.tokens)))
    confidence /= np.where(_repeats(script.tokens), _REPEAT_BOOST, 1)

    def probabilities(share: float) -> NDArray[np.float64]:
        return np.where(confidence < share, _CONFIDENT, _UNSURE)

    def miss(share: float) -> float:
        is_right = luck < probabilities(share)
        return abs(acceptance_length(is_right, script.answers) - ACCEPTANCE_LENGTH)

    stated = probabilities(min(np.linspace(0, 1, 201), key=miss))
    return Guesses(np.where(luck < stated, script.tokens, WRONG_GUESS), stated)


def acceptance_length(is_right: NDArray[np.bool_], answers: list[Span]) -> float:
    """Of a chain. The prefill gives each answer's first token."""
    steps = 0
    for root, end in answers:
        while root < end - 1:
            guessed = is_right[root + 1 : root + BLOCK].tolist()
            root += 1 + [*guessed, False].index(False)
            steps += 1
    return sum(end - start - 1 for start, end in answers) / max(steps, 1)


def _repeats(tokens: list[int]) -> list[bool]:
    """Whether the n-gram that ends at each position has occurred before."""
    first_seen: dict[tuple[int, ...], int] = {}
    return [
        first_seen.setdefault(tuple(tokens[max(end - _REPEAT_NGRAM, 0) : end]), end) < end
        for end in range(1, len(tokens) + 1)
    ]
