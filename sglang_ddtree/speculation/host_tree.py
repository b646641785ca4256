"""What reads a tree on the host: grammars, and requests that ask to see their steps."""

from typing import TYPE_CHECKING

import torch

from sglang_ddtree.compat.installed import sglang_api
from sglang_ddtree.ops.tree import Accepted, Tree

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req

STEPS_KEY = "ddtree_steps"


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


def report_steps(
    requests: list["Req"], prefix_lens: torch.Tensor, tree: Tree, accepted: Accepted
) -> None:
    """Waits for the GPU if a request asks. SGLang wants one entry for each output token, so a step
    stands at the first token that it gave."""
    for row, request in enumerate(requests):
        asked = request.sampling_params.custom_params  # /generate lets any JSON through
        if not (isinstance(asked, dict) and asked.get(STEPS_KEY)):
            continue
        length = int(accepted.lengths[row])
        step = {
            "tokens": tree.tokens[row].tolist(),
            "parents": tree.parents[row].tolist(),
            "probabilities": tree.log_probs[row].exp().tolist(),
            "path": accepted.path[row, :length].tolist(),
            "bonus": int(accepted.bonus[row]),
        }
        first = int(prefix_lens[row]) + 1 - len(request.origin_input_ids)
        request.customized_info = request.customized_info or {}
        entries = request.customized_info.setdefault(STEPS_KEY, [])
        entries += [None] * (first - len(entries))
        entries[first:] = [step] + [None] * (length - 1)
