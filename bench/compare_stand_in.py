"""Run `sglang-ddtree compare --quick` on the stand-in, as if this card were an sm_120 one.

Its routing is random and its acceptance simulated, so the servers' answers cannot agree.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/...`

import torch
import yaml

from bench.lib import machine, sm120_plugin, stand_in
from sglang_ddtree import cli
from sglang_ddtree.compare import setups
from sglang_ddtree.compare.setups import derive

# As the flagship config has them, but for fewer requests.
_SETTINGS = {
    "attention-backend": "ddtree",
    "speculative-algorithm": "DDTREE",
    "speculative-draft-window-size": 4096,
    "speculative-ddtree-budget": 16,
    "ddtree-governor": "auto",
    "max-running-requests": 4,
    "cuda-graph-max-bs-decode": 4,
    "max-total-tokens": 60_000,
    "ddtree-moe": "auto",
}


def _with_stock_drafting_on_triton(config: Path, arch: int | None) -> list[setups.Setup]:
    """SGLang's drafter does not start on every FlashInfer that serves its target."""
    *others, drafting = derive(config, arch)
    drafting.settings["speculative-draft-attention-backend"] = "triton"
    return [*others, drafting]


def main() -> int:
    out = machine.begin_on_gpu(__doc__.partition("\n")[0])
    card = f"{torch.cuda.get_device_name()}, on sm_120's paths", 120
    with tempfile.TemporaryDirectory() as folder:
        settings, environment = stand_in.configure(
            Path(folder), stand_in.Shape(), ["--speculative-algorithm", "DDTREE"], True
        )
        (config := Path(folder, "stand-in.yaml")).write_text(yaml.safe_dump(settings | _SETTINGS))
        os.environ.update(environment | sm120_plugin.ON_SM120S_PATHS)
        with (
            mock.patch("sglang_ddtree.launch.gpus.first_gpu", lambda: card),
            mock.patch.object(setups, "derive", _with_stock_drafting_on_triton),
        ):
            cli.main(["compare", str(config), "--quick", "--out", str(out)])
    return 0 if (out / "compare.json").exists() else 1


if __name__ == "__main__":
    sys.exit(main())
