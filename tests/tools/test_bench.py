"""The benchmarks' bookkeeping. Nothing here asserts a speed."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from bench import budgets
from bench.lib import (
    budget_report,
    kernel_report,
    layer_timeline,
    streams,
    timing_tables,
    tree_kernels,
)
from bench.lib.step_timer import StepTimer
from sglang_ddtree.errors import CommandError
from tests.support import simulation


def _row(nodes, **kernels):
    shape = {"batch": 1, "heads": 8, "nodes": nodes, "prefix": 256}
    return {**shape, "floor_us": 1, "plan_us": 2, "scratch_bytes": 3e6, "kernels": kernels}


def _timed(us, accurate=True):
    return {"us": us, "error": 2e-3, "accurate": accurate}


RESULTS = {
    "gpu": "a made-up card",
    "contenders": ["ddtree", "fa2", "flashmla"],
    "absent": {"flashmla": "it runs only on sm_90"},
    "rows": [
        _row(1, ddtree=_timed(10), fa2=_timed(20)),
        _row(9, ddtree=_timed(10), fa2=_timed(80)),
        _row(33, ddtree=_timed(10), fa2=_timed(1, accurate=False)),
        _row(65, ddtree=_timed(10), fa2={"failure": "OutOfResources"}),
    ],
}


def test_absent_wrong_and_failed_peers_are_shown_and_never_averaged(tmp_path):
    text = kernel_report.markdown(RESULTS)
    assert "| 10.0 | 1.0 WRONG | absent |" in text
    assert "| 10.0 | failed | absent |" in text
    assert "fa2: geometric mean 4.00x, from 2.00x to 8.00x, over 2 rows" in text
    assert "flashmla: absent (it runs only on sm_90)" in text
    kernel_report.plot(RESULTS, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_tree_benchmark_runs_every_part_and_checks_the_kernels(monkeypatch):
    def count_calls(calls):
        calls[0]()
        return len(calls)

    simulation.run_kernels_on_cpu(monkeypatch)
    shape = tree_kernels.TreeShape(batch=2, budget=16, vocab=300)
    rows = [tree_kernels.measure(shape, count_calls, "cpu")]
    monkeypatch.undo()
    monkeypatch.setattr(tree_kernels.KvLayers, "move_accepted", lambda *arguments: None)
    rows.append(tree_kernels.measure(shape, count_calls, "cpu"))
    assert [row["accurate"] for row in rows] == [True, False]
    right, wrong = kernel_report.markdown({**RESULTS, "tree_rows": rows}).splitlines()[-2:]
    assert right == "| 2 | 16 | 300 |" + " 8.0 |" * 7 and "WRONG" in wrong


@pytest.mark.parametrize("each", [1, 16])
def test_as_many_steps_are_timed_however_much_a_step_accepts(each, monkeypatch):
    def call(route, body):
        return {"meta_info": {"spec_verify_ct": body["sampling_params"]["max_new_tokens"] // each}}

    def send(server, body):
        return streams.Reply(1, 1.096, json.dumps(call("", json.loads(body))).encode())

    monkeypatch.setattr(streams, "send", send)
    assert StepTimer(SimpleNamespace(call=call)).step_ms(32, 48) == pytest.approx(2)


def test_a_layer_is_the_commonest_run_of_kernels_between_two_attentions():
    def layer(begin, *others):
        spans = [("ddtree_verify_attention<8>", 0, 5), ("norm", 4, 2), *others]
        return [{"cat": "kernel", "name": n, "ts": begin + at, "dur": us} for n, at, us in spans]

    events = [
        {"name": "a host's event", "ts": 41},
        *layer(0, ("dense", 6, 30)),
        *layer(40, ("experts", 7, 12), ("shared", 8, 3)),
        *layer(60, ("shared", 6, 3), ("experts", 7, 14)),
        *layer(82),
    ]
    found = layer_timeline.typical_layer(events[::-1])
    assert found["us"] == 21 and len(found["kernels"]) == 4
    assert {"name": "experts", "start_us": 7, "end_us": 20} in found["kernels"]
    with pytest.raises(CommandError, match="no layer"):
        layer_timeline.typical_layer(events[:3])

    timed = {"kv": "fp8", "width": 8, "floor_us": 10, "step_ms": {"off": 6, "auto": 5}}
    layers = {"off": {"us": 30, "kernels": [None] * 9}, "auto": found}
    text = timing_tables.fused_layers({"rows": [{**timed, "width": 4, "layer": layers}, timed]})
    assert text.splitlines()[2:] == [
        "| fp8 | 4 | 6.00 | 5.00 | 1.20x | 10.0 | 30.0 in 9 | 21.0 in 4 |",
        "| fp8 | 8 | 6.00 | 5.00 | 1.20x | 10.0 |  |  |",
    ]


def test_budgets_are_reported_as_multiples_of_the_chain(tmp_path):
    def run(per_step, per_second):
        return {"tokens_per_step": per_step, "tokens_per_second": per_second}

    rows = [
        {"budget": None, "alone": run(2, 100), "batch": run(2, 400), "constrained": run(2, 200)},
        {"budget": 4, "alone": run(2.5, 110)},
        {"budget": 32, "alone": run(3, 90), "batch": run(3, 200), "constrained": run(3, 150)},
    ]
    results = {"config": "mine.yaml", "gpu": None, "batch_size": 8, "rows": rows}
    lines = budget_report.markdown(results).splitlines()
    assert lines[0] == "mine.yaml on a CPU"
    assert lines[-2:] == [
        "| DDTREE, budget 4 | 2.50 (1.25x) | 110 (1.10x) |  |  |",
        "| DDTREE, budget 32 | 3.00 (1.50x) | 90 (0.90x) | 200 (0.50x) | 150 (0.75x) |",
    ]
    budget_report.plot(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'\xef\xbb\xbf{"prompt": "a"}\r\n\r\n{"other": "b"}', "line 3 of"),
        (b'{"prompt": 1}', "line 1 of"),
        (b"plain text", "line 1 of"),
        (b"\n", "holds no prompt"),
        (b"\xff", "is not UTF-8"),
    ],
)
def test_a_bad_prompt_file_is_named(content, message, tmp_path, capsys):
    (prompts := tmp_path / "prompts.jsonl").write_bytes(content)
    with pytest.raises(SystemExit):
        budgets.main(["--prompts", str(prompts)])
    error = capsys.readouterr().err
    assert message in error and str(prompts) in error


@pytest.mark.gpu
def test_the_kernel_benchmark_checks_every_contender(tmp_path):
    options = ["--shapes", "2,8,9,256", "--peers", "triton", "fa2", "--out", tmp_path]
    subprocess.run([sys.executable, "-m", "bench.kernels", *options], check=True)
    results = json.loads((tmp_path / "kernels.json").read_text())
    assert [row["accurate"] for row in results["tree_rows"]] == [True] * len(tree_kernels.TREE_GRID)
    (row,) = results["rows"]
    accurate = {name: result["accurate"] for name, result in row["kernels"].items()}
    on_hopper = {"ddtree mma": True} if torch.cuda.get_device_capability() == (9, 0) else {}
    assert accurate == {"ddtree": True, **on_hopper, "triton": True, "fa2": True}
