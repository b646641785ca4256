"""The bundled DFlash drafter with each of its heads, as checkpoints that stock SGLang loads too."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from sglang_ddtree import paths

HEADS = Path(__file__).parents[2] / "sglang_ddtree" / "models" / "heads"  # not in the wheel
SELECTOR_CANDIDATES = 16


def _write(folder: Path, head: str, architecture: str, **settings: Any) -> dict[str, Any]:
    backbone = paths.MODELS / "dflash"
    weights = load_file(backbone / "model.safetensors")
    weights |= load_file(HEADS / f"{head}.safetensors")
    config = json.loads((backbone / "config.json").read_text())
    config["architectures"] = [architecture]
    config["dflash_config"] |= settings
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return config


def write_selector(folder: Path) -> Path:
    sizes = {"selector_rank": 64, "selector_top_k": SELECTOR_CANDIDATES}
    config = _write(folder, "selector", "DFlash2DraftModel", **sizes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_markov(folder: Path) -> Path:
    """The backbone's first row never learned to draft, so its block of 8 gives 7 drafts."""
    config = _write(folder, "markov", "DSparkDraftModel")
    config |= {"markov_rank": 64, "markov_head_type": "vanilla", "enable_confidence_head": False}
    config |= {"sample_from_anchor": False, "block_size": config["block_size"] - 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
