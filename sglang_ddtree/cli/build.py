"""Compile every kernel variant, without a GPU, and check it against sm_120's limits."""

import argparse
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sglang_ddtree import paths
from sglang_ddtree.errors import CommandError

SHARED_LIMIT = 101_376
HOPPER_SHARED_LIMIT = 232_448  # only for the kernel that no other GPU runs
_WGMMA_KERNEL = "ddtree_verify_wgmma"
_DELTA_KERNEL = "ddtree_delta_recur"

_REPORT = re.compile(
    r"Function properties for \w*?(?P<name>ddtree_[a-z_]+)(?P<arguments>\w*)\n"
    r"\s*(?P<stack>\d+) bytes stack frame, (?P<stores>\d+) bytes spill stores, "
    r"(?P<loads>\d+) bytes spill loads\n"
    r".*Used (?P<registers>\d+) registers(?:.*?(?P<shared>\d+) bytes smem)?"
)
_TYPE_NAMES = {"bfloat16": "bf16", "half": "fp16", "fp8": "fp8 KV", "IfE": "fp32"}


@dataclass(frozen=True)
class Usage:
    kernel: str
    registers: int
    shared_bytes: int
    spilled_bytes: int

    @property
    def fits(self) -> bool:
        limit = HOPPER_SHARED_LIMIT if self.kernel.startswith(_WGMMA_KERNEL) else SHARED_LIMIT
        return self.shared_bytes <= limit and self.spilled_bytes == 0


def _arch(text: str) -> int:
    if not re.fullmatch(r"sm_\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as sm_120")
    return int(text.removeprefix("sm_"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", type=_arch, nargs="+", action="extend", help="such as sm_90; default sm_120"
    )


def _size_in(arguments: str) -> int | None:
    return int(found[1]) if (found := re.search(r"ILi(\d+)E", arguments)) else None


def parse_report(report: str, dynamic_shared: Mapping[str, Callable[[str], int]]) -> list[Usage]:
    """`dynamic_shared` has some kernels' by name, each from the mangled template arguments."""
    usages = []
    for entry in _REPORT.finditer(report):
        name, arguments = entry["name"], entry["arguments"]
        types = [own for mangled, own in _TYPE_NAMES.items() if mangled in arguments]
        if (size := _size_in(arguments)) and "Geometry" not in arguments:
            types.append(f"{size} {'nodes' if name == _DELTA_KERNEL else 'wide'}")
        shared = int(entry["shared"] or 0)
        shared += dynamic_shared[name](arguments) if name in dynamic_shared else 0
        spilled = max(int(entry[part]) for part in ("stack", "stores", "loads"))
        kernel = " ".join([name, ", ".join(types)]).strip()
        usages.append(Usage(kernel, int(entry["registers"]), shared, spilled))
    if not usages or len(usages) != report.count("Compiling entry function"):
        raise CommandError(f"cannot read this compiler's resource report:\n{report}")
    return sorted(usages, key=lambda usage: usage.kernel)


def usages_of(arch: int, sources: Path = paths.KERNELS) -> list[Usage]:
    """Builds every family, and reads what each of its kernels takes."""
    from sglang_ddtree.ops import compiler

    try:
        libraries = compiler.build(arch, sources)
    except compiler.CompileError as error:
        raise CommandError(str(error)) from error
    report = "".join(library.with_suffix(".log").read_text() for library in libraries)
    mla = compiler.load(arch, compiler.VERIFY, sources).dynamic_shared_bytes
    prefill = compiler.load(arch, compiler.PREFILL, sources).dynamic_shared_bytes
    gqa = compiler.load(arch, compiler.GQA, sources).dynamic_shared_bytes
    delta = compiler.load(arch, compiler.DELTA, sources).dynamic_shared_bytes
    moe = compiler.load(arch, compiler.MOE, sources).dynamic_shared_bytes
    dynamic_shared = {
        "ddtree_verify_attention": lambda arguments: mla("fp8" in arguments, False),
        _WGMMA_KERNEL: lambda arguments: mla(False, True),
        "ddtree_prefill_attention": lambda arguments: prefill(),
        "ddtree_gqa": lambda arguments: gqa(_size_in(arguments), "fp8" in arguments),
        _DELTA_KERNEL: lambda arguments: delta(_size_in(arguments)),
        "ddtree_experts_gate_up": lambda arguments: moe(False, 0),
        "ddtree_experts_down": lambda arguments: moe(True, _size_in(arguments)),
    }
    return parse_report(report, dynamic_shared)


def run(args: argparse.Namespace) -> int:
    failures = []
    for arch in args.arch or [120]:
        print(f"{f'sm_{arch}':46}{'registers':>10}{'shared B':>10}{'spilled B':>11}", flush=True)
        for usage in usages_of(arch):
            print(
                f"  {usage.kernel:44}{usage.registers:10}{usage.shared_bytes:10}"
                f"{usage.spilled_bytes:11}"
            )
            if not usage.fits:
                failures.append(f"{usage.kernel} on sm_{arch}")
    if failures:
        raise CommandError(f"spills, or too much shared memory, in: {'; '.join(failures)}")
    print(f"No kernel spills, and all that sm_120 runs fit in {SHARED_LIMIT:,} B of shared memory.")
    return 0
