"""Where the files that ship with the package are."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def _shipped(name: str) -> Path:
    """A wheel holds these folders inside the package, a checkout beside it."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


KERNELS = _shipped("kernels")
SERVE_CONFIGS = _shipped("serve_configs")
MODELS = _PACKAGE / "models"


def cache_dir() -> Path:
    if chosen := os.environ.get("SGLANG_DDTREE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sglang-ddtree"
