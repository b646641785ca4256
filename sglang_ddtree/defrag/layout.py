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
    pages, is_first = _chains(survey, pool_pages)
    runs = _runs(pages, is_first)
    share, best = _share(runs, run), _share(_lengths(is_first), run)
    if best - share < LEAST_GAIN:
        return Plan(share, _NOTHING, _NOTHING)

    run_of_page = runs[_owners(runs)]
    for least_kept in (run, 16 * run, len(pages) + 1):
        is_kept = run_of_page >= least_kept
        room = _widest_gaps_first(pages[is_kept], pool_pages)
        loose = np.flatnonzero(~is_kept)
        packed = pages.copy()
        packed[loose], free = room[: len(loose)], room[len(loose) :]
        free_runs = _runs(free, np.arange(len(free)) == 0)
        leaves_scraps = free_runs[free_runs < run].sum() > _NEAR_ENOUGH * pool_pages
        if not leaves_scraps and _share(_runs(packed, is_first), run) >= best - _NEAR_ENOUGH:
            break
    moves = packed != pages
    return Plan(share, pages[moves], packed[moves])


def _chains(survey: Survey, pool_pages: int) -> tuple[np.ndarray, np.ndarray]:
    """The pages as attention reads them, each stretch followed by its longest child, and whether
    each starts a chain."""
    lengths, parents, own = survey.lengths, survey.parents, np.arange(len(survey.lengths))
    heirs = np.full(len(own) + 1, -1)
    by_length = np.argsort(lengths, kind="stable")
    heirs[parents[by_length]] = by_length
    follows = (parents >= 0) & (heirs[parents] == own)
    heads, depths = np.where(follows, parents, own), follows.astype(np.int64)
    for _ in range(len(own).bit_length()):
        heads, depths = heads[heads], depths + depths[heads]
    order = np.lexsort((depths, heads))

    old_starts, new_starts = _starts(lengths)[order], _starts(lengths[order])
    places = np.arange(len(survey.pages))
    pages = survey.pages[places + (old_starts - new_starts)[_owners(lengths[order])]]
    is_first = np.zeros(len(pages), dtype=bool)
    is_first[new_starts[~follows[order]]] = True

    # Were a page listed twice, its moves would be no permutation.
    place_of = np.empty(pool_pages + 1, dtype=places.dtype)
    place_of[pages] = places
    if pages.min() < 1 or (place_of[pages] != places).any():
        raise ValueError("two requests or cached prefixes own one page, or the padding page")
    return pages, is_first


def _widest_gaps_first(taken: np.ndarray, pool_pages: int) -> np.ndarray:
    is_open = np.ones(pool_pages + 1, dtype=bool)
    is_open[0] = is_open[taken] = False
    room = np.flatnonzero(is_open)
    gaps = _runs(room, np.arange(len(room)) == 0)
    order = np.argsort(-gaps, kind="stable")
    shifts = _starts(gaps)[order] - _starts(gaps[order])
    return room[np.arange(len(room)) + shifts[_owners(gaps[order])]]


def _runs(pages: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    breaks = is_first.copy()
    breaks[1:] |= np.diff(pages) != 1
    return _lengths(breaks)


def _share(runs: np.ndarray, long: int) -> float:
    return float(runs[runs >= long].sum() / runs.sum())


def _lengths(is_first: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(is_first), append=len(is_first))


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def _owners(lengths: np.ndarray) -> np.ndarray:
    """For each page of these pieces, the number of its piece."""
    owners = np.zeros(lengths.sum(), dtype=np.int32)
    owners[_starts(lengths)[1:]] = 1
    return owners.cumsum(dtype=np.int32)
