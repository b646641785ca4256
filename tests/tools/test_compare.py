"""`sglang-ddtree compare`: its set-ups, workload and report. Nothing here asserts a speed."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_ddtree.cli import main
from sglang_ddtree.compare import progress, report, sessions, setups
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch import configs
from sglang_ddtree.launch.config_files import read_settings
from sglang_ddtree.settings.resolution import parts_in_use
from tests.support import warm
from tests.support.setup import ON_GPU

WITH_FORKED_SERVERS = """
from sglang_ddtree import cli
from sglang_ddtree.launch import server
from tests.support import warm

server.subprocess = warm.SUBPROCESS
raise SystemExit(cli.main())
"""


def parsed(name, arch, folder):
    load_plugins()
    config = configs.find_config(name)
    return {
        setup.name: prepare_server_args(
            ["--config", str(setup.write(folder, config.with_suffix(".env")))]
        )
        for setup in setups.derive(config, arch)
    }


@pytest.mark.parametrize("name", configs.shipped_configs())
@pytest.mark.parametrize("arch", [120, 90])
def test_the_stock_set_ups_use_nothing_of_ours(name, arch, tmp_path):
    ours, plain, *drafting = parsed(name, arch, tmp_path).values()
    assert parts_in_use(ours) and plain.speculative_algorithm is None
    assert len(drafting) == (ours.speculative_algorithm is not None and ours.dcp_size == 1)
    for stock in (plain, *drafting):
        assert not parts_in_use(stock)
        assert stock.attention_backend == ("flashinfer" if arch == 120 else None)
        assert (stock.model_path, stock.tp_size) == (ours.model_path, ours.tp_size)
        assert (stock.kv_cache_dtype, stock.dcp_size) == (ours.kv_cache_dtype, ours.dcp_size)


def test_stock_drafts_with_kimis_drafter_and_keeps_its_environment(tmp_path):
    found = parsed("kimi-k2.6-ddtree", 120, tmp_path)
    ours, stock = found["ddtree"], found["stock DFLASH"]
    assert stock.speculative_draft_model_path == ours.speculative_draft_model_path
    assert (stock.speculative_draft_window_size, stock.speculative_num_draft_tokens) == (4096, None)
    assert ours.enable_torch_symm_mem and not stock.enable_torch_symm_mem
    assert "NCCL_P2P_LEVEL" in (tmp_path / "stock DFLASH.env").read_text()


def test_a_copy_keeps_text_as_typed_and_loses_keys_and_hosts(tmp_path):
    lines = ["attention-backend: ddtree", "served-model-name: 2.50", "download-dir: '$x'"]
    (tmp_path / "a.yaml").write_text("\n".join([*lines, "api-key: k", "host: 0.0.0.0"]))
    ours = setups.derive(tmp_path / "a.yaml", 120)[0]
    copied = read_settings(ours.write(tmp_path, tmp_path / "a.env"))
    assert (copied["served-model-name"].value, copied["download-dir"].value) == ("2.50", "$x")
    assert not copied.keys() & {"api-key", "host"}


def test_a_session_grows_by_tool_calls_from_a_prefix_that_all_share():
    mine, theirs = (sessions.script(user, 100_000, turns=4) for user in ("a", "b"))
    assert mine == sessions.script("a", 100_000, turns=4)
    for earlier, later in zip(mine, mine[1:], strict=False):
        added = later["messages"][len(earlier["messages"]) :]
        assert earlier["messages"] + added == later["messages"]
        assert [turn["role"] for turn in added[-3:]] == ["assistant", "tool", "user"]
    last = mine[-1]["messages"]
    assert sum(len(turn["content"]) for turn in last if turn["role"] == "tool") == 100_000
    assert last[:6] == theirs[-1]["messages"][:6] and last[-2] != theirs[-1]["messages"][-2]


def test_the_gain_is_against_the_best_stock_set_up_that_failed_nothing():
    def row(server, rate, failed=0):
        return {
            "server": server,
            "users": 1,
            "context": 9,
            "tokens_per_second": rate,
            "failed": failed,
        }

    stock = [row("stock", 100), row("stock DFLASH", 150), row("stock EAGLE3", 900, failed=1)]
    assert report.gains([row("ddtree", 300), *stock]) == {"1 x 9": 2}
    assert report.gains([row("ddtree", 300, failed=1), *stock]) == {"1 x 9": None}


def test_the_time_left_follows_the_first_servers_stages(monkeypatch, capsys):
    monkeypatch.setattr(progress.time, "monotonic", iter([0, 600, 660]).__next__)
    shown = progress.Progress(servers=3, stages=2)
    for stage in ("start", "load", "start"):
        shown.begin(stage)
    assert capsys.readouterr().out.splitlines()[-1] == "[3/6] start; about 22 min left"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model-path: mine", "does not use ddtree"),
        ("attention-backend: ddtree\napi-key:", "api-key has no value"),
        ("attention-backend: ddtree\ndevice: cuda\ntp-size: 64", "needs 64 GPUs"),
    ],
)
def test_a_bad_config_is_named_before_anything_starts(text, cause, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(text)
    assert main(["compare", str(tmp_path / "mine.yaml")]) == 1
    assert cause in (error := capsys.readouterr().err) and "mine.yaml" in error


@pytest.mark.parametrize("ending", [CommandError("the server exited"), KeyboardInterrupt()])
def test_a_run_that_ends_early_keeps_its_rows_and_the_last_report(ending, tmp_path, monkeypatch):
    def run(comparison, env_file):
        comparison.rows.append({"server": "ddtree", "users": 1})
        raise ending

    monkeypatch.setattr("sglang_ddtree.compare.comparison.Comparison.run", run)
    monkeypatch.setattr("signal.signal", lambda *args: None)
    (tmp_path / "compare.json").write_text("earlier")
    assert main(["compare", "demo-ddtree", "--out", str(tmp_path)]) != 0
    kept = json.loads((tmp_path / "compare-unfinished.json").read_text())
    assert kept["rows"] == [{"server": "ddtree", "users": 1}]
    assert (tmp_path / "compare.json").read_text() == "earlier"


def test_a_quick_comparison_of_the_demo(tmp_path):
    how = ["-m", "sglang_ddtree.cli"] if ON_GPU else ["-c", WITH_FORKED_SERVERS]
    command = [sys.executable, *how, "compare", "demo-ddtree", "--quick"]
    done = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-3000:]
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads(text := (tmp_path / "compare.json").read_text())
    assert "The doctor's check" not in done.stdout and "[9/9] stock DFLASH, 4 users" in done.stdout
    assert (report.ON_A_CPU in done.stdout) != ON_GPU
    assert [(row["server"], row["users"]) for row in results["rows"]] == [
        (server, users) for server in ("ddtree", "stock", "stock DFLASH") for users in (1, 4)
    ]
    for row in results["rows"]:
        assert row["failed"] == 0 and 0.6 < row["cache_hit_share"] < 1
        assert 0.7 < row["prompt_tokens"] / row["context"] < 1.2
        assert bool(row["by_width"]) == (row["server"] == "ddtree")
    assert results["agreement"]["equal"] + results["agreement"]["near_tie"] == 3
    assert {"versions", "nvcc"} <= {finding["name"] for finding in results["doctor"]}
    for private in ("def ", str(Path.home()), sys.prefix, f'"{socket.gethostname()}'):
        assert private not in text


def test_an_owners_traces_are_sent_whole_and_stay_out_of_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sglang_ddtree.cli.doctor._CHECKS", ())  # they would patch this process
    monkeypatch.setattr("signal.signal", lambda *args: None)
    if not ON_GPU:
        monkeypatch.setattr("sglang_ddtree.launch.server.subprocess", warm.SUBPROCESS)
    config = configs.find_config("demo-plain").read_text() + "api-key: hush-hush\n"
    (tmp_path / "mine.yaml").write_text(config)
    traces = [
        *sessions.script("a", 900, turns=3),
        {"messages": [{"role": "user", "content": "secret " * 9000}]},
    ]
    (tmp_path / "traces.jsonl").write_text("\n".join(map(json.dumps, traces)))
    flags = f"{tmp_path}/mine.yaml --quick --out {tmp_path} --prompts {tmp_path}/traces.jsonl"
    assert main(["compare", *flags.split()]) == 1 and "context length" in capsys.readouterr().out
    ours, stock = json.loads(text := (tmp_path / "compare.json").read_text())["rows"]
    assert ours["failures"] == stock["failures"] == {"HTTP 400": 1} and ours["requests"] == 4
    assert ours["prompt_tokens"] > 400 and "secret" not in text and "hush" not in text
