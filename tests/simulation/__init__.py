"""The tree and defragmentation kernels' own source, compiled for a CPU. See cuda_threads.h."""

import functools
import subprocess
import tempfile
from pathlib import Path

import pytest
import tvm_ffi
from tvm_ffi import libinfo

from sglang_ddtree import paths
from sglang_ddtree.ops import compiler, device


@functools.cache
def _library():
    try:
        nvcc = compiler.find_nvcc()
    except compiler.CompileError:
        pytest.skip("needs nvcc")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "simulated.so")
        command = [
            # nvcc knows where CUDA's headers are, and hands C++ to the host compiler.
            *(nvcc, "-x", "c++", "-std=c++17", "-O1", "-shared", "-Xcompiler=-fPIC"),
            *("-cudart=none", "-include", Path(__file__).with_name("cuda_threads.h")),
            *(f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"),
            *(f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"),
            *(paths.KERNELS / part / "bindings.cu" for part in ("tree", "defrag")),
            *("-o", library),
        ]
        subprocess.run(command, check=True)
        return tvm_ffi.load_module(str(library))


def run_kernels_on_cpu(monkeypatch):
    """Sends CPU tensors down those ops' CUDA path."""
    kernels = _library()
    monkeypatch.setattr(device, "has_kernels", lambda tensor: True)
    monkeypatch.setattr(device, "gpu", lambda where: device.Gpu(0, 1, kernels))
    monkeypatch.setattr(device, "launch", lambda where, name, *args: kernels[name](*args, 0))
