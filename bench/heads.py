"""Tokens a step at width 8: a tree from each bundled head, against SGLang's chain from it."""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/heads.py`

import torch

from bench.lib import head_drafters, machine
from sglang_ddtree import paths
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server
from sglang_ddtree.measure import chat

FORMAT_VERSION = 1
_TOKENS = 96
_TREE = "DDTREE", "--speculative-ddtree-budget", "7", "--ddtree-copy", "off"


def _tokens_per_step(drafter: Path, algorithm: str, *flags: str) -> float:
    drafting = "--speculative-algorithm", algorithm, "--speculative-draft-model-path", str(drafter)
    with Server("demo-plain", *drafting, *flags) as server, ThreadPoolExecutor(8) as pool:
        server.wait_until_ready()
        client = chat.client_for(server.url)
        answers = pool.map(lambda text: chat.ask(client, text, _TOKENS), chat.held_out_prompts())
        return chat.tokens_per_step(list(answers))


def _chain(drafter: Path, algorithm: str, stage: str) -> dict[str, object]:
    """SGLang's own backends, and its DSPARK, run only on a GPU."""
    if torch.cuda.is_available():
        stock = "--attention-backend", "triton"
        return {"chain": _tokens_per_step(drafter, algorithm, *stock), "chain_from": algorithm}
    if algorithm == "DFLASH":
        return {"chain": _tokens_per_step(drafter, algorithm), "chain_from": algorithm}
    offline = json.loads((paths.MODELS / "training.json").read_text())[stage]["tokens_per_step"]
    return {"chain": offline, "chain_from": "offline"}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, drafter, algorithm in (
            ("dflash", paths.MODELS / "dflash", "DFLASH"),
            ("selector", head_drafters.write_selector(Path(folder, "selector")), "DFLASH"),
            ("markov", head_drafters.write_markov(Path(folder, "markov")), "DSPARK"),
        ):
            try:
                tree = _tokens_per_step(drafter, *_TREE)
                rows[name] = {"tree": tree, **_chain(drafter, algorithm, name)}
            except CommandError as error:
                sys.exit(str(error))
            print(name, rows[name], flush=True)
            results = {"format_version": FORMAT_VERSION, **machine.describe(), "rows": rows}
            (args.out / "heads.json").write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
