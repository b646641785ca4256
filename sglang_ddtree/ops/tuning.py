"""The crossovers by which attention is planned, and their cache for each kind of card."""

import dataclasses
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from sglang_ddtree import paths
from sglang_ddtree.ops.compiler import WGMMA_ARCH

FORMAT_VERSION = 1
PATH_VARIABLE = "SGLANG_DDTREE_KERNEL_PATH"
AUTO, MMA, WGMMA = "auto", "mma", "wgmma"
MOST = 2**20


@dataclass(frozen=True)
class Tuning:
    # Nodes x heads from which sm_90 takes `wgmma`. By default, more than one `mma` block holds.
    wgmma_from_rows: int = 49
    # A short context gets a partition for this many keys. More would cost more in loading queries
    # and merging outputs than they save.
    partition_keys: int = 64
    # The same, when the extra blocks would have to wait for a free SM.
    queued_partition_keys: int = 512
    # The most new tokens with which a prefill attends its prefix absorbed, and does not expand it.
    absorbed_tokens: int = 128
    # The same under context parallelism, where expanding also gathers the prefix over PCIe.
    sharded_absorbed_tokens: int = 512


def forced_path(arch: int) -> str:
    path = os.environ.get(PATH_VARIABLE) or AUTO
    offered = (AUTO, MMA, WGMMA) if arch == WGMMA_ARCH else (AUTO, MMA)
    if path not in offered:
        raise ValueError(f"{PATH_VARIABLE} is {path!r}, but sm_{arch} takes {', '.join(offered)}.")
    return path


def file_for(card_name: str, sm_count: int) -> Path:
    name = re.sub(r"\W+", "-", card_name).strip("-")
    return paths.cache_dir() / f"tuning-{name}-{sm_count}-SMs.json"


def read(file: Path) -> Tuning:
    """The defaults, if the card has not been tuned."""
    try:
        return _parse(json.loads(file.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return Tuning()
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot use the kernel tuning in {file}: {error}. "
            "Delete it, or run `sglang-ddtree doctor --tune` to replace it."
        ) from error


def _parse(stored: object) -> Tuning:
    if not isinstance(stored, dict) or stored.pop("format_version", None) != FORMAT_VERSION:
        raise ValueError(f"it is not a JSON object with format_version {FORMAT_VERSION}")
    known = dataclasses.asdict(Tuning())
    for name, value in stored.items():
        if name not in known:
            raise ValueError(f"{name!r} is not one of {', '.join(known)}")
        if type(value) is not int or not 1 <= value <= MOST:
            raise ValueError(f"{name} must be a whole number from 1 to {MOST}, not {value!r}")
    return Tuning(**stored)


def write(file: Path, tuning: Tuning) -> None:
    """By renaming, so that a server that is starting never reads half of it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    staged = file.with_suffix(f".{os.getpid()}.tmp")
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(tuning)}
    staged.write_text(json.dumps(stored, indent=1) + "\n")
    staged.replace(file)
