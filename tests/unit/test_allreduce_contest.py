"""The all-reduce contest, between real processes over gloo, with faults injected."""

import json

import pytest
import torch
import torch.distributed as dist

from sglang_ddtree.allreduce.contest import Contest, Path
from sglang_ddtree.allreduce.routes import Routes
from sglang_ddtree.errors import UnsupportedError
from sglang_ddtree.patches import watchdog
from tests.support.ranks import run_two


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    ranks = run_two(
        "tests.support.gloo_contest", tmp_path_factory.mktemp("gloo"), "faults", "speeds", "buffers"
    )
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    first, second = (json.loads(rank.stdout.splitlines()[-1]) for rank in ranks)
    assert first == second
    return first


def column(rows, name):
    return {
        row["tokens"]: round(row[name]) if isinstance(row[name], float) else row[name]
        for row in rows
    }


def test_a_wrong_path_is_not_used_where_it_is_wrong(results):
    rows = results["faults"]
    assert column(rows, "empty-kernel") == {1: "wrong", 16: "wrong", 17: 1, 300: 1}
    assert column(rows, "used") == {1: "nccl", 16: "nccl", 17: "empty-kernel", 300: "empty-kernel"}
    for name in ("stale", "nan-on-one-rank"):
        assert set(column(rows, name).values()) == {"wrong"}


def test_a_path_that_raises_once_or_that_a_rank_lacks_is_used_nowhere(results):
    assert set(column(results["faults"], "raises-late").values()) == {"raised"}
    assert "on-one-rank" not in results["faults"][0]


def test_the_fastest_path_on_the_slowest_rank_wins(results):
    assert column(results["speeds"], "used") == {1: "small", 16: "small", 17: "small", 300: "large"}
    assert set(column(results["speeds"], "slow-on-one-rank").values()) == {1000}


def test_each_path_is_tried_past_its_buffer(results):
    used = column(results["buffers"], "used")
    assert [used[size] for size in (18, 19, 20, 21)] == ["declines", *["overflows"] * 2, "nccl"]
    assert max(used) == 300
    assert column(results["buffers"], "declines")[19] == "declined"
    assert column(results["buffers"], "overflows")[21] == "wrong"


def test_a_hang_ends_every_rank_and_names_the_flag(tmp_path):
    ranks = run_two("tests.support.gloo_contest", tmp_path, "hang", **{watchdog.TIMEOUT: "8"})
    assert all(rank.returncode for rank in ranks)
    assert "the stuck all-reduce of 1 tokens has hung for 8 s" in ranks[1].stderr
    assert "Start again with --no-stuck" in ranks[1].stderr


def test_a_wrong_baseline_ends_start_up(tmp_path):
    for rank in run_two("tests.support.gloo_contest", tmp_path, "bad-baseline"):
        assert "Even the nccl all-reduce failed at 1 tokens (wrong)" in rank.stderr


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_timeout_is_named(text, monkeypatch):
    monkeypatch.setenv(watchdog.TIMEOUT, text)
    with pytest.raises(UnsupportedError, match=f"{watchdog.TIMEOUT} is '{text}'"):
        watchdog.guard("nothing", "--flag").__enter__()


def test_between_two_sizes_a_path_must_be_right_and_faster_at_both():
    routes = Routes(
        "nccl",
        {
            1: {"nccl": 10.0, "a": "wrong", "b": 9.9},
            8: {"nccl": 10.0, "a": 5.0, "b": 8.0},
            32: {"nccl": 20.0, "a": 15.0, "b": 10.0},
            64: {"nccl": 40.0, "a": 50.0, "b": 20.0},
        },
    )
    chosen = {tokens: routes.choose(tokens) for tokens in (0, 1, 7, 8, 9, 32, 33, 64, 65)}
    assert list(chosen.values()) == ["nccl", "nccl", "nccl", "a", "a", "b", "b", "b", "nccl"]


@pytest.mark.gpu
def test_a_path_that_is_right_only_outside_a_graph_is_wrong(tmp_path, monkeypatch):
    def copy(part, residual):
        return [part.clone()]

    def skipped_when_captured(part, residual):
        return [torch.zeros_like(part) if torch.cuda.is_current_stream_capturing() else part]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "rendezvous").as_uri(), world_size=1, rank=0)
    try:
        routes = Contest(dist.group.WORLD, torch.device("cuda"), 7168, torch.bfloat16).hold(
            Path("copy", "", copy),
            [Path("eager", "", skipped_when_captured)],
            lambda total, _: [total],
        )
    finally:
        dist.destroy_process_group()
    assert {(row["eager"], row["used"]) for row in routes.rows()} == {("wrong", "copy")}
