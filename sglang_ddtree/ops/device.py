"""What a launch needs to know about its GPU."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sglang_ddtree.ops import compiler


@dataclass(frozen=True)
class Gpu:
    arch: int
    sm_count: int
    kernels: Any


@functools.cache
def gpu(device: torch.device) -> Gpu:
    """Compiles the kernels if this machine has not done so before."""
    properties = torch.cuda.get_device_properties(device)
    arch = 10 * properties.major + properties.minor
    return Gpu(arch, properties.multi_processor_count, compiler.load(arch))


def has_kernels(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Through pinned memory, so that the host does not wait for the stream."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@functools.cache
def _entry_point(device: torch.device, kernel: str) -> Any:
    return gpu(device).kernels[kernel]


def launch(device: torch.device, kernel: str, *arguments: object) -> None:
    """torch's `Stream` objects and device guards would take longer than the launch itself."""
    current = torch.cuda.current_device()
    if device.index in (None, current):
        _entry_point(device, kernel)(*arguments, torch._C._cuda_getCurrentRawStream(current))
        return
    with torch.cuda.device(device):
        launch(device, kernel, *arguments)
