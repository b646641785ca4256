"""`sglang-ddtree build`, with the real compiler. None of this needs a GPU."""

import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch

from sglang_ddtree import paths
from sglang_ddtree.cli import build, main
from sglang_ddtree.ops import compiler, device


def _has_nvcc():
    try:
        return bool(compiler.find_nvcc())
    except compiler.CompileError:
        return False


needs_nvcc = pytest.mark.skipif(not _has_nvcc(), reason="needs nvcc")

# Families share the names of their entry points.
WITHOUT_EXPORTS = """\
#include <tvm/ffi/function.h>
#undef TVM_FFI_DLL_EXPORT_TYPED_FUNC
#define TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, function)
"""
SPILLING_REPORT = """\
ptxas info    : Compiling entry function '_ZN6ddtree6verify11ddtree_planENS0_10PlanParamsE'
ptxas info    : Function properties for _ZN6ddtree6verify11ddtree_planENS0_10PlanParamsE
    8 bytes stack frame, 8 bytes spill stores, 16 bytes spill loads
ptxas info    : Used 255 registers, used 1 barriers, 8 bytes cumulative stack size, 64 bytes smem
"""


@needs_nvcc
@pytest.mark.parametrize("arch", [120, compiler.WGMMA_ARCH])
def test_every_variant_fits(arch, capsys):
    assert main(["build", "--arch", f"sm_{arch}"]) == 0
    shown = capsys.readouterr().out
    rows = [line.split() for line in shown.splitlines() if "attention" in line]
    assert len(rows) == 4 + 2  # to verify, and to prefill
    for *_, shared, spilled in rows:
        assert 90_000 < int(shared) <= 101_376
        assert spilled == "0"
    grouped = [line.split() for line in shown.splitlines() if "ddtree_gqa" in line]
    assert len(grouped) == 12 and max(int(row[-2]) for row in grouped) > 90_000
    assert shown.count("wgmma") == (2 if arch == 90 else 0)


@needs_nvcc
@pytest.mark.parametrize("arch", [80, 89, 100])
def test_nothing_spills_on_the_other_architectures(arch, tmp_path):
    """The device code alone, in one pass: tvm-ffi's headers take most of a library's time."""
    families = (f'#include "{paths.KERNELS / name}/bindings.cu"\n' for name in compiler.FAMILIES)
    (together := tmp_path / "together.cu").write_text(WITHOUT_EXPORTS + "".join(families))
    command = compiler._command(compiler.find_nvcc(), arch, together)
    usages = build.parse_report(compiler._run([*command, "-cubin", "-o", os.devnull]), {})
    assert [usage.kernel for usage in usages if not usage.fits] == []
    assert {usage.kernel for usage in usages} == {usage.kernel for usage in build.usages_of(120)}


@needs_nvcc
def test_too_much_shared_memory_fails_the_build(monkeypatch, capsys):
    monkeypatch.setattr(build, "SHARED_LIMIT", 100_000)
    assert main(["build"]) == 1
    assert "ddtree_verify_attention bf16 on sm_120" in capsys.readouterr().err


def test_spills_are_read_from_the_report():
    (usage,) = build.parse_report(SPILLING_REPORT, {})
    assert usage == build.Usage("ddtree_plan", 255, 64, 16)
    assert not usage.fits


@needs_nvcc
@pytest.mark.parametrize(
    ("arch", "message"), [("sm_75", "need sm_80 or later"), ("sm_999", "cannot compile for sm_999")]
)
def test_impossible_architectures_are_named(arch, message, capsys):
    assert main(["build", "--arch", arch]) == 1
    assert message in capsys.readouterr().err


@needs_nvcc
def test_an_unwritable_cache_names_the_remedy(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SGLANG_DDTREE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main(["build"]) == 1
    assert "SGLANG_DDTREE_CACHE_DIR" in capsys.readouterr().err


def test_a_family_includes_only_what_its_fingerprint_covers():
    kernels = paths.KERNELS.resolve()
    assert {file.parent.name for file in kernels.glob("*/bindings.cu")} == set(compiler.FAMILIES)
    for source in kernels.rglob("*.cu*"):
        own = compiler.folders_of(source.relative_to(kernels).parts[0])
        for name in re.findall(r'#include "(.+)"', source.read_text()):
            header = (source.parent / name).resolve()
            assert header.parent == kernels or header.relative_to(kernels).parts[0] in own, (
                source,
                name,
            )


@needs_nvcc
@pytest.mark.parametrize(
    ("changed", "rebuilt"),
    [
        ("verify/mma/loader.cuh", ["verify"]),
        ("split/plan.cuh", ["verify", "prefill", "gqa", "moe", "fused"]),
        ("tree/move.cuh", ["tree"]),
        ("binding.cuh", [*compiler.FAMILIES]),
    ],
)
def test_a_change_rebuilds_only_the_families_that_can_see_it(
    changed, rebuilt, monkeypatch, tmp_path
):
    compiled = []

    def compile_nothing(nvcc, arch, source, library):
        compiled.append(source.parent.name)
        library.touch()
        library.with_suffix(".log").touch()
        library.with_suffix(".sha256").write_bytes(compiler._digest(library))

    monkeypatch.setenv("SGLANG_DDTREE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_compile", compile_nothing)
    compiler.build(120)
    sources = shutil.copytree(paths.KERNELS, tmp_path / "kernels")
    (sources / changed).write_text("// changed")
    compiler.build(120, sources)
    assert compiled == [*compiler.FAMILIES, *rebuilt]


@needs_nvcc
def test_a_family_that_does_not_compile_fails_only_those_who_require_it(monkeypatch, tmp_path):
    sources = shutil.copytree(paths.KERNELS, tmp_path / "kernels")
    (sources / "tree" / "bindings.cu").write_text("#error broken")
    where = torch.device("cuda", 0)
    monkeypatch.setattr(device, "_GPUS", {where: device.Gpu(120, 188, sources=sources)})
    assert device.require(where, device.DEFRAG).permute_rows
    with pytest.raises(compiler.CompileError, match="#error broken"):
        device.require(where, device.TREE)


@needs_nvcc
@pytest.mark.parametrize("kept", [0, 5000])
def test_a_cut_library_is_rebuilt(kept, monkeypatch, tmp_path):
    monkeypatch.setenv("SGLANG_DDTREE_CACHE_DIR", str(tmp_path))
    (source := tmp_path / "small" / "bindings.cu").parent.mkdir()
    source.write_text("__global__ void nothing() {}")
    library = compiler.build_family(120, "small", tmp_path)
    size = library.stat().st_size
    os.truncate(library, kept)
    assert compiler.build_family(120, "small", tmp_path).stat().st_size == size


@needs_nvcc
def test_ranks_that_compile_at_once_share_one_library(monkeypatch, tmp_path):
    monkeypatch.setenv("SGLANG_DDTREE_CACHE_DIR", str(tmp_path))
    (source := tmp_path / "small" / "bindings.cu").parent.mkdir()
    source.write_text("__global__ void nothing() {}")
    code = textwrap.dedent("""
        import os, pathlib, time
        from sglang_ddtree.ops import compiler

        here, compile_library = pathlib.Path.cwd(), compiler._compile

        def counted(*arguments):
            (here / f"{os.getpid()}.compiled").touch()
            time.sleep(1)  # the others arrive meanwhile
            compile_library(*arguments)

        compiler._compile = counted
        # Imports take seconds, and not the same for each rank.
        (here / f"{os.getpid()}.ready").touch()
        deadline = time.monotonic() + 300
        while len(list(here.glob("*.ready"))) < 3:
            assert time.monotonic() < deadline, "a rank never started"
            time.sleep(0.01)
        assert compiler.build_family(120, "small", here).exists()
    """)
    ranks = [subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert len(list(tmp_path.glob("*.compiled"))) == 1
    assert len(list(tmp_path.rglob("*.so"))) == 1
