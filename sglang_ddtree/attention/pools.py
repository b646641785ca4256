"""The buffers behind SGLang's KV pools, for moving rows in them."""

from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool


def row_buffers(pool: Any) -> list[torch.Tensor] | None:
    """None unless a slot is one row of each, and nothing else."""
    if type(pool) is MLATokenToKVPool:
        return list(pool.kv_buffer)
    if type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd":
        return [*pool.k_buffer, *pool.v_buffer]
    return None
