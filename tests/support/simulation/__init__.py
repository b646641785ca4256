"""The kernels' own source, compiled for a CPU. See cuda_threads.h."""

import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
import tvm_ffi
from tvm_ffi import libinfo

from sglang_ddtree import paths
from sglang_ddtree.ops import compiler, device, plan

_HEADERS = Path(__file__).parent
_ARCH = 120


def _stage(folder):
    """Copies kernels/, with ptx.h for ptx.cuh and a call for each `<<<...>>>`.

    No compiler flag can redirect an include that lies beside its user, or parse that launch.
    """
    sources = shutil.copytree(paths.KERNELS, Path(folder, "kernels"))
    shutil.copy(_HEADERS / "ptx.h", sources / "ptx.cuh")
    for source in sources.rglob("*.cu*"):
        text = source.read_text()
        source.write_text(re.sub(r"(\w+)<<<(.+?)>>>", r"simulation::configured(\1, \2)", text))
    return sources


@functools.cache
def _library(family):
    try:
        nvcc = compiler.find_nvcc()
    except compiler.CompileError:
        pytest.skip("needs nvcc")
    with tempfile.TemporaryDirectory() as folder:
        sources, library = _stage(folder), Path(folder, "simulated.so")
        command = [
            # nvcc knows where CUDA's headers are, and hands C++ to the host compiler.
            *(nvcc, "-x", "c++", "-std=c++17", "-O1", "-shared", "-cudart=none"),
            "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing,-ftree-vectorize",
            "-Xcompiler=-fno-extern-tls-init",  # `extern __shared__` has no initialiser to call
            *(f"-I{_HEADERS}", "-include", "cuda_intrinsics.h"),
            *(f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"),
            *(f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"),
            sources / family / "bindings.cu",
            *("-o", library),
        ]
        subprocess.run(command, check=True)
        return tvm_ffi.load_module(str(library))


def run_kernels_on_cpu(monkeypatch, sm_count=4):
    """Sends CPU tensors down the CUDA path of the ops, as far as their libraries' entry points.

    The card is an sm_120 with `sm_count` SMs, so that short prefixes split as long ones do.
    """
    allocate_plan = plan.allocate_plan

    def allocate_poisoned(*arguments):
        """Poisons a new plan. Fresh memory may hold the right results of an earlier call."""
        made = allocate_plan(*arguments)
        made.pieces.fill_(-1)
        made.partial_out.fill_(-1)  # NaN in bf16 and fp16
        made.partial_lse.fill_(torch.nan)
        return made

    monkeypatch.setattr(device, "has_kernels", lambda tensor: True)
    monkeypatch.setattr(device, "_GPUS", {torch.device("cpu"): device.Gpu(_ARCH, sm_count)})
    monkeypatch.setattr(device, "_current_stream", lambda where: 0)
    monkeypatch.setattr(compiler, "load", lambda arch, family, sources: _library(family))
    monkeypatch.setattr(plan, "allocate_plan", allocate_poisoned)
