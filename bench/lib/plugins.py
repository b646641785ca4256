"""Makes a server load a module of this checkout as it would an installed SGLang plugin."""

import os
from pathlib import Path


def environment(module: str, folder: Path) -> dict[str, str]:
    """SGLang will call the module's `register`. The plugin's name is the module's last part."""
    name = module.rpartition(".")[2]
    info = folder / f"{name}-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{name} = {module}:register\n")
    search_path = [folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, search_path)))}
