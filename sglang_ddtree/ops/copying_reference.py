"""The kernels that copy branches and learn their chances, in plain Python: their oracle, and the
CPU path. The constants are those of match.cuh, chances.cuh, scale.cuh and graft.cuh."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass

import numpy as np
import torch

from sglang_ddtree.ops.tree_reference import ancestor_mask

SPAN_TOKENS, BUCKETS, MOST_TOKENS = 1024, 32, 2**24
_LONGEST_MATCH, _BRANCHES, _SIDE_DEPTH, _RIVAL_LEAD = 64, 4, 16, 3
_DRAFT_EDGES = (0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.95)
_MATCH_EDGES = (1, 2, 3, 4, 6, 10, 20, 48)
_DEPTH_EDGES = (2, 3, 8)
_GROUP_CELLS = 1 + (len(_DRAFT_EDGES) + 1) * (len(_DEPTH_EDGES) + 1)
_LEVEL_EDGES = (100, 300, 500, 700, 850, 950, 985)  # thousandths
_HEATS, _HEAT_CELLS = 3, 2 * (len(_MATCH_EDGES) + 1) * 2 * _GROUP_CELLS
_TENTHS, _FIRST_TENTH = 10, _HEATS * (_HEAT_CELLS + len(_LEVEL_EDGES) + 1)
CELLS = _FIRST_TENTH + _HEATS * _TENTHS
_ONE, _MEMORY, _HIGHEST_CHANCE = 2**12, 2**23, 0.999
_COST_UNITS, _DEAD = 4096, 2**20
_TENTH_WEIGHT, _TENTH_MEMORY = 32 * _ONE, 32 * _MEMORY
_SLACK, _LEAST_GAP = 0.1, 0.01
_MIDDLES = (np.arange(_TENTHS) + 0.5) / _TENTHS
_NO_PROMISE = -1, 0, 0


@dataclass(eq=False)
class _Offer:
    token: int
    parent: "_Offer | None"
    drafted: float | None = None  # the drafter's probability, given the parent
    match: int = 0
    depth: int = 0
    path_cost: int = 0
    promise: tuple[int, int, int] = _NO_PROMISE


def best_matches(text: np.ndarray) -> list[tuple[int, int]]:
    """The lengths and last places of the best matches of the text's end, best first."""
    end = len(text) - 1
    places = np.flatnonzero((text[:-1] == text[end]) & (text[1:] >= 0))
    lengths, goes_on = np.zeros_like(places), np.ones(len(places), dtype=bool)
    for back in range(min(_LONGEST_MATCH, end)):
        goes_on &= (places >= back) & (text[places - back] == text[end - back])
        lengths += goes_on
    buckets = np.zeros(BUCKETS, dtype=np.int64)
    np.maximum.at(buckets, text[places + 1] % BUCKETS, lengths * MOST_TOKENS + places)
    return [divmod(int(key), MOST_TOKENS) for key in np.sort(buckets)[::-1][:_BRANCHES] if key]


def _offers(text: np.ndarray, drafted: list[tuple[int, int, float]], budget: int) -> list[_Offer]:
    """`drafted` has each node's token, parent and log-probability."""
    offers = [_Offer(drafted[0][0], None)]
    for token, parent, log_prob in drafted[1:]:
        if log_prob > -math.inf:  # the others come last
            offers.append(_Offer(token, offers[parent], math.exp(log_prob - drafted[parent][2])))
    twins = {(offer.parent, offer.token): offer for offer in offers}
    for branch, (length, place) in enumerate(best_matches(text)):
        last, repeated = offers[0], text[place + 1 :]
        for step in range(min(budget, _SIDE_DEPTH) if branch else budget):
            if (token := int(repeated[step % len(repeated)])) < 0:
                break
            if (offer := twins.get((last, token))) is None:
                offers.append(offer := _Offer(token, last))
            last, offer.match = offer, length + step
    return offers


def _level(cell: int, of_cell: int) -> int:
    first = _HEATS * _HEAT_CELLS + cell // _HEAT_CELLS * (len(_LEVEL_EDGES) + 1)
    return first + bisect_right(_LEVEL_EDGES, of_cell * 1000 // _ONE)


def _corrected(prior: float, counts: np.ndarray, weights: dict[int, int]) -> float:
    """By each of these cells in turn, which starts from the one before with that weight."""
    hit = miss = 1.0
    for own, weight in weights.items():
        nodes, promised, came = counts[own].tolist()
        hit = (came + weight * hit) / (promised + weight)
        miss = (nodes - came + weight * miss) / (nodes - promised + weight)
    return min(prior * hit / (prior * hit + (1 - prior) * miss), _HIGHEST_CHANCE)


def _cell(offer: _Offer, heat: int, longest: int) -> int:
    kind = heat * 2 + (offer.drafted is not None)
    kind = kind * (len(_MATCH_EDGES) + 1) + bisect_right(_MATCH_EDGES, offer.match)
    group = kind * 2 + (longest >= offer.match + _RIVAL_LEAD)
    within = bisect_left(_DRAFT_EDGES, offer.drafted or 0) * (len(_DEPTH_EDGES) + 1)
    return group * _GROUP_CELLS + 1 + within + bisect_right(_DEPTH_EDGES, offer.depth)


def _price(offers: list[_Offer], heat: int, counts: np.ndarray) -> None:
    longest_below: dict[_Offer | None, int] = {}
    for offer in offers:
        longest_below[offer.parent] = max(longest_below.get(offer.parent, 0), offer.match)
    for offer in offers[1:]:
        assert offer.parent is not None
        offer.depth, drafted = offer.parent.depth + 1, offer.drafted
        longest = longest_below[offer.parent]
        copied = (
            offer.match / (offer.match + 3) * (3 / (longest + 3) if longest > offer.match else 1)
        )
        prior = copied if drafted is None else 1 - (1 - drafted) * (1 - copied / 2)
        prior, cell = min(prior, _HIGHEST_CHANCE), _cell(offer, heat, longest)
        of_cell = _corrected(prior, counts, {cell - cell % _GROUP_CELLS: _ONE // 2, cell: 2 * _ONE})
        offer.promise = cell, round(prior * _ONE), round(of_cell * _ONE)
        chance = _corrected(of_cell, counts, {_level(cell, offer.promise[2]): 2 * _ONE})
        cost = int(-math.log(chance) * _COST_UNITS + 0.5) if chance else _DEAD
        offer.path_cost = offer.parent.path_cost + cost


def _recalibrated(log_products: np.ndarray, heat: int, counts: np.ndarray) -> np.ndarray:
    """The log-probabilities of paths, from the products of their nodes' chances."""
    nodes, promised, came = counts[_FIRST_TENTH:].reshape(_HEATS, _TENTHS, 3)[heat].T
    moves = (came - promised) / (_TENTH_WEIGHT + _SLACK * nodes)
    gaps = (np.arange(_TENTHS) + 0.5) * _LEAST_GAP
    knots = np.maximum.accumulate(_MIDDLES - moves - gaps).clip(0, 1 - _TENTHS * _LEAST_GAP) + gaps
    return np.log(np.interp(np.exp(log_products), [0, *knots, 1], [0, *_MIDDLES, 1]))


def graft(
    texts: list[torch.Tensor],
    heats: list[int],
    counts: torch.Tensor,
    drafted: tuple[torch.Tensor, ...],
    nodes: int,
) -> tuple[torch.Tensor, ...]:
    """Tokens, parents, depths, log-probabilities, mask and promises. `drafted` has the drafter's
    tokens, parents and log-probabilities."""
    trees, table = [], counts.cpu().numpy()
    for text, heat, *own in zip(texts, heats, *(part.tolist() for part in drafted), strict=True):
        offers = _offers(text.cpu().numpy(), list(zip(*own, strict=True)), nodes - 1)
        _price(offers, heat, table)
        kept = sorted((o for o in offers if o.path_cost < _DEAD), key=lambda o: o.path_cost)[:nodes]
        ranks: dict[_Offer | None, int] = {None: -1, **{o: rank for rank, o in enumerate(kept)}}
        logs = _recalibrated(np.array([-o.path_cost / _COST_UNITS for o in kept]), heat, table)
        tree = [
            (o.token, ranks[o.parent], o.depth, log, (*o.promise, round(math.exp(log) * _ONE)))
            for o, log in zip(kept, logs.tolist(), strict=True)
        ]
        filler = 0, 0, 1, -math.inf, (*_NO_PROMISE, 0)
        trees.append(zip(*tree, *[filler] * (nodes - len(tree)), strict=True))
    tokens, parents, depths, log_probs, promises = map(torch.tensor, zip(*trees, strict=True))
    return tokens, parents, depths, log_probs, ancestor_mask(parents), promises


def learn(
    tokens: torch.Tensor,
    parents: torch.Tensor,
    depths: torch.Tensor,
    mask: torch.Tensor,
    promises: torch.Tensor,
    path: torch.Tensor,
    emitted: torch.Tensor,
    counts: torch.Tensor,
) -> None:
    places = (depths - 1).clamp(0, path.shape[1] - 1)
    counted = promises[..., 0] >= 0
    judged = counted & (path.gather(1, places) == parents) & (depths <= path.shape[1])
    came = judged & (emitted.gather(1, places) == tokens)

    def count(cells: torch.Tensor, promised: torch.Tensor, seen: torch.Tensor) -> None:
        counts.index_add_(0, cells, torch.stack([torch.full_like(seen, _ONE), promised, seen], -1))

    cells, priors, of_cells, _ = promises[judged].unbind(-1)
    seen = came[judged].int() * _ONE
    count(cells - cells % _GROUP_CELLS, priors, seen)
    count(cells, priors, seen)
    count(cells.new_tensor([*map(_level, cells.tolist(), of_cells.tolist())]), of_cells, seen)

    of_paths, seen = promises[..., 3], came.int() * _ONE
    for row, node in came.nonzero().tolist():
        if node not in path[row]:  # picked but not verified, so what follows it is unknown
            below = mask[row, :, node].bool() & ~came[row]
            seen[row, below] = of_paths[row, below] * _ONE // of_paths[row, node].clamp(min=1)
    tenths = (of_paths * _TENTHS // _ONE).clamp(max=_TENTHS - 1)
    tenths += _FIRST_TENTH + promises[..., 0] // _HEAT_CELLS * _TENTHS
    count(tenths[counted], of_paths[counted], seen[counted])

    for part, memory in ((counts[:_FIRST_TENTH], _MEMORY), (counts[_FIRST_TENTH:], _TENTH_MEMORY)):
        part[part[:, 0] > memory] //= 2
