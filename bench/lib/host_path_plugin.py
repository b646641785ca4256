"""An SGLang plugin for `bench/host_path.py`, whose server does only the host's part of a turn."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import torch

from sglang_ddtree.compat import hooks

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention


def register() -> None:
    hooks.wrap("sglang.srt.layers.radix_attention.RadixAttention.forward", _skip_attention)
    hooks.wrap("starlette.middleware.errors.ServerErrorMiddleware.__call__", _choose_front_end)


def _skip_attention(
    original: object, layer: "RadixAttention", q: torch.Tensor, *args: object, **named: object
) -> torch.Tensor:
    """A CPU can then fill the prefix cache in seconds."""
    return q.new_zeros(len(q), layer.tp_q_head_num * layer.v_head_dim)


async def _choose_front_end(
    original: Callable[..., Awaitable[None]], app: object, scope: dict[str, Any], *args: object
) -> None:
    """A request to `ROUTE?stock` meets none of our hooks, so one server gives both figures."""
    from sglang.srt.entrypoints.http_server import get_global_state

    if query := scope.get("query_string"):
        hooks.set_front_end(query != b"stock")
        # As Kimi's and Qwen's are, even for a chat of text alone.
        get_global_state().tokenizer_manager.model_config.is_multimodal = True
    await original(app, scope, *args)
