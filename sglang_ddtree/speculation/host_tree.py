"""A tree's copy on the host, for the grammars."""

import torch

from sglang_ddtree.compat.installed import sglang_api


class HostTree:
    """A tree on its way to the host, for SGLang to walk each request's grammar over."""

    def __init__(self, parents: torch.Tensor, tokens: torch.Tensor) -> None:
        self._parents, self._tokens = sglang_api.async_d2h(parents), sglang_api.async_d2h(tokens)
        self._arrived = torch.get_device_module(tokens.device).Event()
        self._arrived.record()

    def resolve(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each node's first child, next sibling and token. Waits for the copy alone."""
        self._arrived.synchronize()
        batch, nodes = self._parents.shape
        first_child, next_sibling = ([[-1] * nodes for _ in range(batch)] for _ in range(2))
        for row, parent_of in enumerate(self._parents.tolist()):
            for node in range(nodes - 1, 0, -1):
                next_sibling[row][node] = first_child[row][parent_of[node]]
                first_child[row][parent_of[node]] = node
        return torch.tensor(first_child), torch.tensor(next_sibling), self._tokens
