"""Compile every kernel variant, without a GPU, and check it against sm_120's limits."""

import argparse
import re
from dataclasses import dataclass

from sglang_ddtree.errors import CommandError

SHARED_LIMIT = 101_376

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
        return self.shared_bytes <= SHARED_LIMIT and self.spilled_bytes == 0


def _arch(text: str) -> int:
    if not re.fullmatch(r"sm_\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as sm_120")
    return int(text.removeprefix("sm_"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", type=_arch, nargs="+", action="extend", help="such as sm_90; default sm_120"
    )


def parse_report(report: str, dynamic_shared: dict[bool, int]) -> list[Usage]:
    """`dynamic_shared` is the attention kernel's, by whether the pool is fp8."""
    usages = []
    for entry in _REPORT.finditer(report):
        types = [name for mangled, name in _TYPE_NAMES.items() if mangled in entry["arguments"]]
        shared = int(entry["shared"] or 0)
        if entry["name"] == "ddtree_verify_attention":
            shared += dynamic_shared["fp8" in entry["arguments"]]
        spilled = max(int(entry[part]) for part in ("stack", "stores", "loads"))
        kernel = " ".join([entry["name"], ", ".join(types)]).strip()
        usages.append(Usage(kernel, int(entry["registers"]), shared, spilled))
    if not usages or len(usages) != report.count("Compiling entry function"):
        raise CommandError(f"cannot read this compiler's resource report:\n{report}")
    return sorted(usages, key=lambda usage: usage.kernel)


def _measure(arch: int) -> list[Usage]:
    from sglang_ddtree.ops import compiler

    try:
        report = compiler.build(arch).with_suffix(".log").read_text()
    except compiler.CompileError as error:
        raise CommandError(str(error)) from error
    shared_bytes = compiler.load(arch).dynamic_shared_bytes
    return parse_report(report, {fp8: shared_bytes(fp8) for fp8 in (False, True)})


def run(args: argparse.Namespace) -> int:
    failures = []
    for arch in args.arch or [120]:
        print(f"{f'sm_{arch}':42}{'registers':>10}{'shared B':>10}{'spilled B':>11}", flush=True)
        for usage in _measure(arch):
            print(
                f"  {usage.kernel:40}{usage.registers:10}{usage.shared_bytes:10}"
                f"{usage.spilled_bytes:11}"
            )
            if not usage.fits:
                failures.append(f"{usage.kernel} on sm_{arch}")
    if failures:
        raise CommandError(
            f"spills, or more than {SHARED_LIMIT:,} B of shared memory, in: {'; '.join(failures)}"
        )
    print(f"Every kernel fits in {SHARED_LIMIT:,} B of shared memory, with no spills.")
    return 0
