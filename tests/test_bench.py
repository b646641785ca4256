"""The benchmarks' bookkeeping. Nothing here asserts a speed."""

import json
import subprocess
import sys

import pytest

from bench import kernel_report
from bench.problem import GRID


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


def test_the_grid_has_forty_rows():
    assert len(set(GRID)) == 40


def test_absent_wrong_and_failed_peers_are_shown_and_never_averaged(tmp_path):
    text = kernel_report.markdown(RESULTS)
    assert "| 10.0 | 1.0 WRONG | absent |" in text
    assert "| 10.0 | failed | absent |" in text
    assert "fa2: geometric mean 4.00x, from 2.00x to 8.00x, over 2 rows" in text
    assert "flashmla: absent (it runs only on sm_90)" in text
    kernel_report.plot(RESULTS, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_the_kernel_benchmark_checks_every_contender(tmp_path):
    options = ["--shapes", "2,8,9,256", "--peers", "triton", "fa2", "--out", tmp_path]
    subprocess.run([sys.executable, "-m", "bench.kernels", *options], check=True)
    (row,) = json.loads((tmp_path / "kernels.json").read_text())["rows"]
    accurate = {name: result["accurate"] for name, result in row["kernels"].items()}
    assert accurate == {"ddtree": True, "triton": True, "fa2": True}
