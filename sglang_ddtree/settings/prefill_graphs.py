"""The default sizes at which a prefill runs from SGLang's breakable CUDA graphs.

SGLang would capture dozens, up to a whole chunk. Past about a thousand tokens the GPU sets the
pace, so those save no time, and their memory is worth more as KV.
"""

from typing import TYPE_CHECKING

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.model_executor.cuda_graph_config import Phase, with_phase

from sglang_ddtree.compat.resolution import Step, declare, declared

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

# SGLang pads a batch to at most twice its tokens.
SIZES = (2, 4, 8, 16, 32, 64, 96, 128, *range(192, 513, 64), *range(640, 1025, 128))


def resolve(server_args: "ServerArgs", sglang_step: Step) -> None:
    """SGLang turns these graphs off under `--dcp-size`, for its own gather of the prefix. All that
    crosses between our shards lies in the graphs' breaks."""
    with declared(server_args, dcp_size=1):
        sglang_step(server_args)
    args = resolving_view(server_args)
    config = args.cuda_graph_config
    if config.prefill.bs is None and config.prefill.max_bs is None:
        limits = (args.chunked_prefill_size, args.max_total_tokens, SIZES[-1])
        most = min(limit for limit in limits if limit and limit > 0)
        sizes = sorted({min(size, most) for size in SIZES})
        config = with_phase(config, Phase.PREFILL, bs=sizes, max_bs=most)
        declare(server_args, cuda_graph_config=config)
