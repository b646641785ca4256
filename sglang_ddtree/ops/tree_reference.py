"""The tree kernels in plain torch: their oracle, and the CPU path."""

import heapq
import math
from collections.abc import Sequence

import numpy as np
import torch

_NO_KEY = -(2**63)


def _flip_negative(bits: torch.Tensor) -> torch.Tensor:
    return bits ^ ((bits >> 31) & (2**31 - 1))


def _best(keys: torch.Tensor, length: int, log_sums: torch.Tensor) -> torch.Tensor:
    keys = torch.nn.functional.pad(keys, (0, length), value=_NO_KEY).topk(length).values
    return torch.cat([keys, log_sums.view(torch.int32).long()[:, None]], dim=1)[None]


def log_sums_of(lists: torch.Tensor) -> torch.Tensor:
    """A view, in the low half of each list's last word."""
    return lists.view(torch.float32)[..., -2]


def tokens_of(lists: torch.Tensor) -> torch.Tensor:
    return ~lists[..., :-1].int().long()


def logits_of(lists: torch.Tensor) -> torch.Tensor:
    return _flip_negative((lists[..., :-1] >> 32).int()).view(torch.float32)


def select(logits: torch.Tensor, length: int, first_token: int) -> torch.Tensor:
    logits = logits.detach().float().nan_to_num(nan=-math.inf, neginf=-math.inf) + 0.0
    tokens = first_token + torch.arange(logits.shape[1], device=logits.device)
    keys = _flip_negative(logits.view(torch.int32)).long() * 2**32 + (2**32 - 1 - tokens)
    return _best(keys, length, logits.logsumexp(dim=1))


def merge(lists: torch.Tensor) -> torch.Tensor:
    keys = lists[..., :-1].transpose(0, 1).flatten(1)
    return _best(keys, lists.shape[2] - 1, log_sums_of(lists).logsumexp(dim=0))


def expand(
    lists: torch.Tensor, root_tokens: torch.Tensor, nodes: int, fan: int = 1
) -> tuple[torch.Tensor, ...]:
    """Tokens, parents, depths, log-probabilities and mask."""
    lists = lists[0].cpu().unflatten(0, (len(root_tokens), -1, fan))
    is_filled = lists[0, 0, 0, :-1] != _NO_KEY
    logits, candidates = logits_of(lists)[..., is_filled], tokens_of(lists)[..., is_filled]
    steps = (logits - log_sums_of(lists)[..., None]).clamp(max=0)
    steps[logits == -math.inf] = -math.inf
    requests = zip(root_tokens.tolist(), candidates.numpy(), steps.numpy(), strict=True)
    with np.errstate(over="ignore"):
        trees = [zip(*_grow(*request, nodes), strict=True) for request in requests]
    tokens, parents, depths, log_probs = map(torch.tensor, zip(*trees, strict=True))
    return tokens, parents, depths, log_probs, ancestor_mask(parents)


def _grow(
    root: int, tokens: np.ndarray, steps: np.ndarray, size: int
) -> list[tuple[int, int, int, float]]:
    """`steps` has the log-probabilities of `tokens`, by depth, the token before and rank. Sums
    round to fp32, as on a GPU."""
    nodes = [(root, -1, 0, 0.0)]
    offers: list[tuple[float, int, int]] = []

    def list_of(parent: int) -> tuple[int, int]:
        token, _, depth, _ = nodes[parent]
        return depth, token if parent and steps.shape[1] > 1 else 0

    def offer(parent: int, rank: int) -> None:
        _, _, depth, log_prob = nodes[parent]
        if depth < steps.shape[0] and rank < steps.shape[2]:
            cost = -float(np.float32(log_prob) + steps[list_of(parent)][rank])
            heapq.heappush(offers, (cost, parent, rank))

    offer(0, 0)
    while offers and len(nodes) < size:
        cost, parent, rank = heapq.heappop(offers)
        nodes.append((int(tokens[list_of(parent)][rank]), parent, nodes[parent][2] + 1, -cost))
        offer(parent, rank + 1)
        offer(len(nodes) - 1, 0)
    return nodes + [(0, 0, 1, -math.inf)] * (size - len(nodes))


def ancestor_mask(parents: torch.Tensor) -> torch.Tensor:
    batch, nodes = parents.shape
    mask = np.tile(np.eye(nodes, dtype=bool), (batch, 1, 1))
    for node, parent in enumerate(parents.T[1:].tolist(), 1):
        mask[:, node] |= mask[np.arange(batch), parent]
    return torch.from_numpy(mask)


def accept(
    tokens: torch.Tensor, parents: torch.Tensor, picks: torch.Tensor, width: int
) -> tuple[torch.Tensor, ...]:
    """Path, lengths, bonus and the tokens emitted."""
    batch, nodes = picks.shape
    path = picks.new_full((batch, width), -1)
    path[:, 0] = 0
    for place in range(1, width):
        last = path[:, place - 1, None]
        follows = (parents == last) & (tokens == picks.gather(1, last.clamp(min=0)))
        follows &= (last >= 0) & (torch.arange(nodes, device=picks.device) > last)
        path[:, place] = torch.where(follows.any(dim=1), follows.int().argmax(dim=1), -1)
    lengths = (path >= 0).sum(dim=1)
    emitted = picks.gather(1, path.clamp(min=0)) * (path >= 0)
    return path, lengths.int(), emitted.gather(1, lengths[:, None] - 1)[:, 0], emitted


def move_accepted(layers: Sequence[torch.Tensor], slots: torch.Tensor, path: torch.Tensor) -> None:
    requests, places = (path >= 0).nonzero(as_tuple=True)
    sources, targets = slots[requests, path[requests, places]], slots[requests, places]
    for layer in layers:
        layer[targets] = layer[sources]
