"""What a launch needs to know about its GPU."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sglang_ddtree.ops import compiler, tuning
from sglang_ddtree.ops.tuning import AUTO, WGMMA, Tuning


@dataclass(frozen=True)
class Gpu:
    arch: int
    sm_count: int
    kernels: Any
    tuning: Tuning = Tuning()
    path: str = AUTO

    def takes_wgmma(self, rows: int) -> bool:
        """For the verify kernel on a 16-bit pool."""
        if self.path == AUTO:
            return self.arch == compiler.WGMMA_ARCH and rows >= self.tuning.wgmma_from_rows
        return self.path == WGMMA


_GPUS: dict[torch.device, Gpu] = {}


def gpu(device: torch.device) -> Gpu:
    """Compiles the kernels if this machine has not done so before."""
    if device not in _GPUS:
        card = torch.cuda.get_device_properties(device)
        arch, sm_count = 10 * card.major + card.minor, card.multi_processor_count
        tuned = tuning.read(tuning.file_for(card.name, sm_count))
        _GPUS[device] = Gpu(arch, sm_count, compiler.load(arch), tuned, tuning.forced_path(arch))
    return _GPUS[device]


def forget_gpus() -> None:
    """The next call reads their tuning again."""
    _GPUS.clear()


@contextlib.contextmanager
def changed(device: torch.device, **fields: Any) -> Iterator[None]:
    """Plans and launches as if the `Gpu` had these fields, for measurements and tests."""
    before = gpu(device)
    _GPUS[device] = dataclasses.replace(before, **fields)
    try:
        yield
    finally:
        _GPUS[device] = before


def has_kernels(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Through pinned memory, so that the host does not wait for the stream."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def launch(device: torch.device, kernel: str, *arguments: object) -> None:
    """torch's `Stream` objects and device guards would take longer than the launch itself."""
    current = torch.cuda.current_device()
    if device.index in (None, current):
        stream = torch._C._cuda_getCurrentRawStream(current)
        getattr(gpu(device).kernels, kernel)(*arguments, stream)
        return
    with torch.cuda.device(device):
        launch(device, kernel, *arguments)
