"""The environment that SGLang's worker processes need on a CPU."""

import os
import sys
from pathlib import Path

# Workers import `sgl_kernel` before they load plugins, so a hook would come too late.
_STAND_INS = Path(__file__).parent / "stand_ins"

_DEFAULTS = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TRITON_INTERPRET": "1",  # tree building and paged allocation are Triton kernels
    "TORCH_COMPILE_DISABLE": "1",  # SGLang's small compiled helpers would take minutes to build
    "SGLANG_MAMBA_CONV_DTYPE": "float32",  # as the weights are
    "SGLANG_NCCL_SO_PATH": os.devnull,  # else tensor parallelism loads NCCL, which needs a GPU
}


def prepare() -> None:
    """Affects this process and those that it spawns."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if str(_STAND_INS) not in sys.path:
        sys.path.insert(0, str(_STAND_INS))
