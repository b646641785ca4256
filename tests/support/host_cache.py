"""An SGLang plugin that lets the hierarchical cache run on a CPU. Only the copies are its own."""

import importlib
import sys

FLAGS = "--hicache-io-backend direct --hicache-mem-layout layer_first"


def register():
    if "sglang.srt.managers.scheduler" not in sys.modules:
        return
    from sglang_ddtree.compat import hooks

    pools = "sglang.srt.mem_cache.pool_host"
    hooks.wrap(f"{pools}.common._cuda_host_register", lambda original, *args, **named: None)
    importlib.import_module(f"{pools}.base").HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # not 10 GB
    for kind in ("mla", "mha"):
        importlib.import_module(f"{pools}.{kind}").transfer_kv_direct = _copy


def _copy(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices].view(-1, *target.shape[1:])
