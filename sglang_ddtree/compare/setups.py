"""The servers to compare, all derived from one config."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.config_files import read_settings
from sglang_ddtree.names import ALGORITHM, BACKEND

OURS, PLAIN = "ddtree", "stock"
Settings = dict[str, Any]

# The servers listen on loopback, for this process alone.
_FOR_CLIENTS = ("host", "port", "api-key", "admin-api-key", "ssl-")
_ONLY_OURS = ("ddtree-", "speculative-ddtree-", "disable-torch-symm-mem")
_PATCHED_FOR_SM120 = ("enable-torch-symm-mem", "flashinfer-allreduce-fusion-backend")
# We keep the rest of the card free by arithmetic. Stock SGLang has only this share to do that with.
_STOCK_MEMORY_SHARE = 0.94


@dataclass(frozen=True)
class Setup:
    name: str
    settings: Settings

    def write(self, folder: Path, env_file: Path) -> Path:
        """Single quotes keep each text as it is."""
        config = folder / f"{self.name}.yaml"
        config.write_text(yaml.safe_dump(self.settings, default_style="'"), encoding="utf-8")
        if env_file.exists():
            shutil.copy(env_file, config.with_suffix(".env"))
        return config

    def describe(self) -> Settings:
        """What tells the set-ups apart. No other setting is reported, since one may be a secret."""
        shown = ("attention-backend", "speculative-algorithm", "ddtree-governor", "kv-cache-dtype")
        return {key: self.settings.get(key) for key in (*shown, "mem-fraction-static")}


def derive(config: Path, arch: int | None) -> list[Setup]:
    """Ours, stock SGLang with no drafter, and with the config's. `arch` is None on a CPU."""
    typed = {
        key: setting.value if setting.truth is None else setting.truth
        for key, setting in read_settings(config).items()
    }
    ours = {**_without(typed, *_FOR_CLIENTS), "enable-cache-report": True}
    algorithm = str(ours.get("speculative-algorithm", "")).upper()
    if algorithm != ALGORITHM and BACKEND not in _backends(ours).values():
        raise CommandError(f"{config} does not use {BACKEND}, so there is nothing to compare")
    stock = _as_stock(ours, None if ours.get("device") == "cpu" else arch)
    setups = [Setup(OURS, ours), Setup(PLAIN, _without(stock, "speculative-"))]
    if algorithm == ALGORITHM:
        algorithm = stock["speculative-algorithm"] = "DFLASH"
        stock.pop("speculative-num-draft-tokens", None)
    can_draft = bool(algorithm) and int(ours.get("dcp-size", 1)) == 1  # stock cannot do both
    return setups + [Setup(f"{PLAIN} {algorithm}", stock)] * can_draft


def _as_stock(ours: Settings, arch: int | None) -> Settings:
    stock = _without(ours, *_ONLY_OURS)
    for key, backend in _backends(ours).items():
        if backend == BACKEND:
            del stock[key]
    if float(stock.get("mem-fraction-static", 0)) > _STOCK_MEMORY_SHARE:
        stock["mem-fraction-static"] = str(_STOCK_MEMORY_SHARE)
    if arch is None:  # SGLang's wheel cannot serve on a CPU
        return {**stock, "attention-backend": BACKEND}
    if arch // 10 == 12:  # where its default, Triton, is the slower
        return {"attention-backend": "flashinfer", **_without(stock, *_PATCHED_FOR_SM120)}
    return stock


def _backends(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key.endswith("attention-backend")}


def _without(settings: Settings, *starts: str) -> Settings:
    return {key: value for key, value in settings.items() if not key.startswith(starts)}
