"""How scattered the pool is, and where its pages should lie instead. Page 0 is SGLang's padding.

This runs beside the scheduler's thread, so it keeps to array operations that release the GIL.
"""

from dataclasses import dataclass

import numpy as np

_RUN_TOKENS, _LEAST_RUN_PAGES = 64, 4
LEAST_GAIN = 0.05  # in the share of pages that lie in long runs
_NEAR_ENOUGH = 0.03  # to the best share, for a plan that moves less
_NOTHING = np.zeros(0, dtype=np.int32)


def long_run(page_size: int) -> int:
    """In pages."""
    return max(-(-_RUN_TOKENS // page_size), _LEAST_RUN_PAGES)


@dataclass(frozen=True)
class Survey:
    """Stretches of tokens: the radix tree's nodes, and what each request has beyond its prefix."""

    pages: np.ndarray  # of all stretches, end to end
    lengths: np.ndarray  # in pages, none of them 0
    parents: np.ndarray  # the stretch that each continues, or -1


@dataclass(frozen=True)
class Plan:
    share_before: float  # of the live pages, in long runs
    sources: np.ndarray
    targets: np.ndarray


def plan(survey: Survey, pool_pages: int, run: int) -> Plan:
    """Leaves the runs alone that it can, and packs the other pages into the widest gaps."""
    if len(survey.pages) == 0:
        return Plan(1.0, _NOTHING, _NOTHING)
    pages, firsts = _chains(survey, pool_pages)
    starts, lengths = _long_runs(pages, firsts, run)
    chains = np.diff(firsts, append=len(pages))
    share, best = float(lengths.sum() / len(pages)), chains[chains >= run].sum() / len(pages)
    if best - share < LEAST_GAIN:
        return Plan(share, _NOTHING, _NOTHING)

    for least_kept in (run, 16 * run, len(pages) + 1):
        kept = lengths >= least_kept
        is_kept = _covered(starts[kept], lengths[kept], len(pages))
        room = _widest_gaps_first(pages[is_kept], pool_pages)
        packed, loose = pages.copy(), len(pages) - np.count_nonzero(is_kept)
        packed[~is_kept], free = room[:loose], room[loose:]
        scraps = len(free) - _long_runs(free, _NOTHING, run)[1].sum()
        reached = _long_runs(packed, firsts, run)[1].sum() / len(pages)
        if scraps <= _NEAR_ENOUGH * pool_pages and reached >= best - _NEAR_ENOUGH:
            break
    moves = packed != pages
    return Plan(share, pages[moves], packed[moves])


def _chains(survey: Survey, pool_pages: int) -> tuple[np.ndarray, np.ndarray]:
    """The pages as attention reads them, each stretch followed by its longest child, and where
    each such chain starts."""
    lengths, parents, own = survey.lengths, survey.parents, np.arange(len(survey.lengths))
    heirs = np.full(len(own) + 1, -1)
    by_length = np.argsort(lengths, kind="stable")
    heirs[parents[by_length]] = by_length
    follows = (parents >= 0) & (heirs[parents] == own)
    heads, depths = np.where(follows, parents, own), follows.astype(np.int64)
    for _ in range(len(own).bit_length()):
        heads, depths = heads[heads], depths + depths[heads]
    order = np.lexsort((depths, heads))

    pages = _reordered(survey.pages, lengths, order)

    # Were a page listed twice, its moves would be no permutation.
    is_owned = np.zeros(pool_pages + 1, dtype=bool)
    is_owned[pages] = True
    if np.count_nonzero(is_owned[1:]) != len(pages):
        raise ValueError("two requests or cached prefixes own one page, or the padding page")
    return pages, _starts(lengths[order])[~follows[order]]


def _widest_gaps_first(taken: np.ndarray, pool_pages: int) -> np.ndarray:
    is_open = np.ones(pool_pages + 2, dtype=bool)
    is_open[[0, -1]] = is_open[taken] = False
    starts, ends = 1 + np.flatnonzero(is_open[1:] != is_open[:-1]).reshape(-1, 2).T
    order = np.argsort(starts - ends, kind="stable")
    return _ranges(starts[order], (ends - starts)[order])


def _long_runs(pages: np.ndarray, firsts: np.ndarray, run: int) -> tuple[np.ndarray, np.ndarray]:
    """Their starts and lengths. None goes on into one of `firsts`."""
    follows = np.zeros(len(pages) + 1, dtype=bool)
    np.equal(pages[1:], pages[:-1] + 1, out=follows[1:-1])
    follows[firsts] = False
    starts, lasts = np.flatnonzero(follows[1:] != follows[:-1]).reshape(-1, 2).T
    lengths = lasts + 1 - starts
    return starts[lengths >= run], lengths[lengths >= run]


def _covered(starts: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    is_covered = np.zeros(size, dtype=bool)
    is_covered[_ranges(starts, lengths)] = True
    return is_covered


def _reordered(pages: np.ndarray, lengths: np.ndarray, order: np.ndarray) -> np.ndarray:
    return pages[_ranges(_starts(lengths)[order], lengths[order])]


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """End to end. None may be empty."""
    steps = np.ones(lengths.sum(), dtype=np.int32)
    steps[_starts(lengths)] = starts - np.concatenate([[0], starts + lengths - 1])[:-1]
    return steps.cumsum(dtype=np.int32)


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths
