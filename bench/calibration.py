"""How well DDTREE's predicted chances of acceptance hold, greedy and at temperature 1."""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/calibration.py`

import numpy as np

from bench.lib import machine
from sglang_ddtree import paths
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server
from sglang_ddtree.measure import chat
from training import checkpoints, evaluate
from training.corpus import read_standard_library

FORMAT_VERSION = 1
ENOUGH_NODES = 400  # in a tenth, for a standard error of at most 0.025 if they were independent
_AT_ONCE = 8
_MORE_PROMPTS = 256
_DRAWS = 200
_TEACHING_SHARE = 1 / 8  # of the answers, or the first `_AT_ONCE`: they are not counted


def _tenth_of(chance: float) -> int:
    return min(int(10 * chance), 9)


def tenths(answers: list[list[dict[str, Any]]]) -> list[dict[str, float]]:
    """Each tenth of the scale's nodes, their mean prediction, and the share that was accepted.

    An answer's nodes succeed or fail together, so the standard error is taken over answers.
    """
    nodes = [
        (answer, chance, node in step["path"])
        for answer, steps in enumerate(answers)
        for step in steps
        for node, chance in enumerate(step["probabilities"][1:], 1)
    ]
    owners, predicted, seen = map(np.array, zip(*nodes, strict=True))
    bins, rows = np.array([*map(_tenth_of, predicted)]), []
    for own in (bins == tenth for tenth in np.unique(bins)):
        gaps, count = (seen - predicted)[own], int(own.sum())
        error = np.linalg.norm(np.bincount(owners[own], gaps - gaps.mean())) / count
        means = {"predicted": predicted[own].mean(), "seen": seen[own].mean()}
        rows.append({"nodes": count, **means, "error": float(error)})
    return rows


def widest_gaps_by_chance(answers: list[list[dict[str, Any]]]) -> np.ndarray:
    """The widest gap in each of many draws that accept every node with just its predicted chance.

    A perfect predictor would show these, so they tell how much of a gap is the sample's noise.
    """
    rng, gaps, counts = np.random.default_rng(0), np.zeros((10, _DRAWS)), np.zeros(10)
    for step in (step for steps in answers for step in steps):
        chances, accepted = step["probabilities"], [np.ones(_DRAWS, dtype=bool)]
        for chance, parent in zip(chances[1:], step["parents"][1:], strict=True):
            accepted.append(accepted[parent] & (rng.random(_DRAWS) * chances[parent] < chance))
            tenth = _tenth_of(chance)
            gaps[tenth] += accepted[-1] - chance
            counts[tenth] += 1
    is_full = counts >= ENOUGH_NODES
    return abs(gaps[is_full] / counts[is_full, None]).max(axis=0, initial=0)


def _more_prompts() -> list[str]:
    """Held out like the bundled ones, from this interpreter's standard library."""
    tokenizer = checkpoints.load_tokenizer(paths.MODELS)
    return evaluate.candidate_prompts(read_standard_library()[1], tokenizer, _MORE_PROMPTS)


def _measure(
    server: Server, prompts: list[str], temperature: float, max_tokens: int
) -> dict[str, Any]:
    client = chat.client_for(server.url)

    def steps_of(prompt: str) -> list[dict[str, Any]]:
        return chat.tree_steps(client, prompt, max_tokens, temperature=temperature, ignore_eos=True)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = list(pool.map(steps_of, prompts))
    counted = answers[max(_AT_ONCE, int(_TEACHING_SHARE * len(answers))) :]
    rows = tenths(counted)
    gaps = [abs(row["predicted"] - row["seen"]) for row in rows if row["nodes"] >= ENOUGH_NODES]
    for row in rows:
        print("{nodes:7d} nodes: {predicted:.3f} predicted, {seen:.3f} seen".format_map(row))
    print(f"At temperature {temperature:g}, the widest gap is {max(gaps, default=0):.3f}")
    by_chance = np.percentile(widest_gaps_by_chance(counted), [5, 50, 95]).tolist()
    found = {"tenths": rows, "widest_gap_by_chance": by_chance}
    return {"temperature": temperature, "answers": len(answers), **found}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to SGLang.", allow_abbrev=False
    )
    parser.add_argument("--config", default="demo-ddtree", help="a config's name or path")
    parser.add_argument(
        "--max-tokens",
        type=int,
        default=256,
        help="for each of the 32 answers; the others get half",
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    args, flags = parser.parse_known_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    runs = []
    loads = (chat.held_out_prompts(), args.max_tokens), (_more_prompts(), args.max_tokens // 2)
    try:
        for prompts, tokens in loads:
            with Server(args.config, *flags, "--ddtree-governor", "off") as server:
                server.wait_until_ready()
                runs += [_measure(server, prompts, temperature, tokens) for temperature in (0, 1)]
    except CommandError as error:
        sys.exit(str(error))
    results = {"format_version": FORMAT_VERSION, **machine.describe(), "config": args.config}
    results |= {"enough_nodes": ENOUGH_NODES, "runs": runs}
    (args.out / "calibration.json").write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
