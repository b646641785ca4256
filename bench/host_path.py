"""Measure the host's CPU time for the first token of a turn over a cached prefix. Needs no GPU."""

import argparse
import json
import statistics
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python bench/host_path.py`

import psutil
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from bench.lib import plugins
from sglang_ddtree import paths
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch.server import Server

_PREFIXES, _TURNS = (2_000, 100_000), 15
_RESULT_TOKENS, _ANSWER_TOKENS = 400, 100
_FRONT_ENDS = ("stock", "ours")
_FLAGS = (
    "--load-format dummy --device cpu --speculative-algorithm DDTREE --speculative-ddtree-budget 4 "
    "--max-total-tokens 140000 --chunked-prefill-size 8192 --max-running-requests 2"
)

Message = dict[str, object]


def _write_model(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """One narrow layer of the bundled target, with a long context."""
    config = json.loads((paths.MODELS / "target" / "config.json").read_text())
    config["rope_parameters"]["factor"] = 128.0
    config |= {"vocab_size": len(tokenizer), "max_position_embeddings": 131_072}
    config |= {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))


def _turns(tokenizer: PreTrainedTokenizerBase, count: int) -> list[list[Message]]:
    """Calls of a tool and their results, with text from Python's own library."""
    files = iter(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    ids: list[int] = []
    turns: list[list[Message]] = []
    for turn in range(count):
        while len(ids) < _ANSWER_TOKENS + _RESULT_TOKENS:
            ids += tokenizer.encode(next(files).read_text(encoding="utf-8"), verbose=False)
        answer, ids = tokenizer.decode(ids[:_ANSWER_TOKENS]), ids[_ANSWER_TOKENS:]
        result, ids = tokenizer.decode(ids[:_RESULT_TOKENS]), ids[_RESULT_TOKENS:]
        function = {"name": "read_file", "arguments": json.dumps({"part": turn})}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        turns.append(
            [
                {"role": "assistant", "content": answer, "tool_calls": [call]},
                {"role": "tool", "content": result, "tool_call_id": call["id"]},
            ]
        )
    return turns


def _body(route: str, messages: list[Message], tokenizer: PreTrainedTokenizerBase) -> Message:
    if route != "/generate":
        return {"model": "demo", "messages": messages, "max_tokens": 1}
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}


def _cpu_ms(pid: int) -> float:
    """From Linux's CPU clock of that process. psutil's times move in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2) * 1e3


def _measure(
    server: Server, route: str, prefix: int, tokenizer: PreTrainedTokenizerBase
) -> dict[str, float]:
    """Medians. The front ends take turns in one conversation, so that drift touches both."""
    children = {child.name(): child.pid for child in psutil.Process(server.pid).children()}
    workers = {
        role: next(pid for name, pid in children.items() if name.startswith(f"sglang::{role[:5]}"))
        for role in ("scheduler", "detokenizer")
    }
    cached = prefix // (_ANSWER_TOKENS + _RESULT_TOKENS)
    messages: list[Message] = [{"role": "user", "content": f"Read {prefix} tokens for {route}."}]
    spent = defaultdict(list)
    for index, turn in enumerate(_turns(tokenizer, cached + 2 * (_TURNS + 1)), -cached):
        messages += turn
        if index < 0:
            continue
        front_end, body = _FRONT_ENDS[index % 2], _body(route, messages, tokenizer)
        pids = {front_end: server.pid, **workers}
        before = {name: _cpu_ms(pid) for name, pid in pids.items()}
        server.call(f"{route}?{front_end}", body)
        if index >= 2:  # the first two fill the caches
            for name, pid in pids.items():
                spent[name].append(_cpu_ms(pid) - before[name])
    return {name: statistics.median(times) for name, times in spent.items()}


def _report(server: Server, tokenizer: PreTrainedTokenizerBase) -> None:
    print("| Route | Prefix | Front end, stock | Ours | Ratio | Scheduler | Detokenizer |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for route in ("/v1/chat/completions", "/generate"):
        for prefix in _PREFIXES:
            ms = _measure(server, route, prefix, tokenizer)
            print(
                f"| `{route}` | {prefix // 1000}k | {ms['stock']:.1f} | {ms['ours']:.1f} | "
                f"{ms['ours'] / ms['stock']:.2f} | {ms['scheduler']:.1f} | "
                f"{ms['detokenizer']:.1f} |",
                flush=True,
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenizer",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a model's name or folder, with a chat template",
    )
    tokenizer = AutoTokenizer.from_pretrained(parser.parse_args().tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        _write_model(model := Path(folder, "model"), tokenizer)
        env = plugins.environment("bench.lib.host_path_plugin", Path(folder, "plugin"))
        env["OMP_NUM_THREADS"] = "1"  # waiting threads would spin, and count as CPU time
        try:
            with Server("demo-plain", "--model-path", str(model), *_FLAGS.split(), env=env) as one:
                one.wait_until_ready()
                _report(one, tokenizer)
        except CommandError as error:
            sys.exit(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
