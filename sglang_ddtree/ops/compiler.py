"""Compiles each family in kernels/ with nvcc, once for each source, compiler and architecture.

A family is a folder with a bindings.cu. Each is a library of its own, so that a server compiles
only what it uses.
"""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from importlib.metadata import PackageNotFoundError, files, version
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from sglang_ddtree import paths

if TYPE_CHECKING:
    from tvm_ffi import Module

FAMILIES = "verify", "prefill", "gqa", "delta", "tree", "defrag", "moe", "fused"
VERIFY, PREFILL, GQA, DELTA, TREE, DEFRAG, MOE, FUSED = FAMILIES
SPLIT = "split"  # the folder of what the attention families share
OLDEST_ARCH = 80
WGMMA_ARCH = 90  # no earlier or later GPU has those instructions
_FLAGS = [
    *("-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"),
    "-Xptxas=-v",  # the resource report that `sglang-ddtree build` checks
]


class CompileError(RuntimeError):
    pass


def find_nvcc() -> str:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            if nvcc := shutil.which(Path(home, "bin", "nvcc")):
                return str(nvcc)
            raise CompileError(
                f"{variable} is {home}, which has no bin/nvcc. The ddtree kernels are compiled on "
                f"first use: point {variable} at a CUDA toolkit (13.0 or later)."
            )
    if nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc") or _packaged_nvcc():
        return nvcc
    raise CompileError(
        "nvcc was not found, and the ddtree kernels are compiled on first use. Install the CUDA "
        "toolkit (13.0 or later), then put nvcc on PATH or set CUDA_HOME."
    )


def _packaged_nvcc() -> str | None:
    """The compiler that SGLang's dependencies install."""
    try:
        installed = files("nvidia-cuda-nvcc") or []
    except PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in installed if file.name == "nvcc"), None)


def _run(command: list[str]) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        raise CompileError(f"nvcc failed: {' '.join(command)}\n{done.stdout}")
    return done.stdout


def folders_of(family: str) -> list[str]:
    if family == MOE:
        return [family, *folders_of(FUSED)]
    return [family, SPLIT] if family in (VERIFY, PREFILL, GQA, FUSED) else [family]


def _fingerprint(nvcc: str, family: str, sources: Path) -> str:
    """Hashes the tools, the family's folders and the shared headers, which are all it includes."""
    digest = hashlib.sha256()
    digest.update(repr([_run([nvcc, "--version"]), version("apache-tvm-ffi"), _FLAGS]).encode())
    own = (file for folder in folders_of(family) for file in (sources / folder).rglob("*.cu*"))
    for source in sorted([*sources.glob("*.cu*"), *own]):
        digest.update(bytes(source.relative_to(sources)) + source.read_bytes())
    return digest.hexdigest()[:16]


def _command(nvcc: str, arch: int, source: Path) -> list[str]:
    from tvm_ffi import libinfo

    target = f"{arch}a" if arch == WGMMA_ARCH else arch
    return [
        *(nvcc, *_FLAGS, f"-gencode=arch=compute_{target},code=sm_{target}"),
        *(f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"),
        *(f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"),
        str(source),
    ]


def _compile(nvcc: str, arch: int, source: Path, library: Path) -> None:
    command = _command(nvcc, arch, source)
    # Published by renaming, so that an interrupted compile leaves nothing half written.
    with tempfile.TemporaryDirectory(dir=library.parent) as staging:
        staged = Path(staging, library.name)
        library.with_suffix(".log").write_text(_run([*command, "-o", str(staged)]))
        library.with_suffix(".sha256").write_bytes(_digest(staged))
        staged.replace(library)


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_whole(library: Path) -> bool:
    """A full disk or a power cut can leave a library short, and loading that kills the process."""
    record, report = library.with_suffix(".sha256"), library.with_suffix(".log")
    is_there = library.exists() and record.exists() and report.exists()
    return is_there and record.read_bytes() == _digest(library)


def build_family(arch: int, family: str, sources: Path = paths.KERNELS) -> Path:
    """Compiles one family for `arch` (120 for sm_120), unless it is cached whole, and names it.

    The compiler's report lies beside the library as .log.
    """
    if arch < OLDEST_ARCH:
        raise CompileError(f"The ddtree kernels need sm_{OLDEST_ARCH} or later, not sm_{arch}.")
    nvcc = find_nvcc()
    if f"sm_{arch}" not in _run([nvcc, "--list-gpu-code"]).split():
        raise CompileError(
            f"{nvcc} cannot compile for sm_{arch}. Check the architecture, or set CUDA_HOME to a "
            "CUDA toolkit of 13.0 or later."
        )
    library = paths.cache_dir() / f"{family}-sm_{arch}-{_fingerprint(nvcc, family, sources)}.so"
    if _is_whole(library):
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):  # every rank arrives here at once
            if not _is_whole(library):
                _compile(nvcc, arch, sources / family / "bindings.cu", library)
    except OSError as error:
        raise CompileError(
            f"Cannot write the compiled kernels to {library.parent} ({error}). "
            "Set SGLANG_DDTREE_CACHE_DIR to a writable folder."
        ) from error
    return library


def build(arch: int, sources: Path = paths.KERNELS) -> list[Path]:
    """Builds every family, and names their libraries."""
    return [build_family(arch, family, sources) for family in FAMILIES]


@functools.cache
def load(arch: int, family: str, sources: Path = paths.KERNELS) -> "Module":
    """Builds and loads a family. The result has an attribute for each entry point."""
    import tvm_ffi

    return tvm_ffi.load_module(str(build_family(arch, family, sources)))
