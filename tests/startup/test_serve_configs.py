"""The shipped configs and their env files."""

import os

import pytest
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_ddtree import paths
from sglang_ddtree.cli import main
from sglang_ddtree.launch import configs, gpus
from sglang_ddtree.settings.options import options_of
from tests.support.models import TARGET

CONFIGS = configs.shipped_configs()
KIMI = [name for name in CONFIGS if name.startswith("kimi")]


@pytest.mark.parametrize("name", CONFIGS)
def test_sglang_parses_it(name):
    load_plugins()
    args = prepare_server_args(["--config", str(CONFIGS[name])])
    assert (args.attention_backend, args.host) == ("ddtree", "127.0.0.1")
    assert options_of(args).governor == (
        args.speculative_algorithm in ("DDTREE", "DFLASH", "EAGLE3")
    )
    assert name.startswith("demo") or "Estimated KV capacity" in CONFIGS[name].read_text()


@pytest.mark.parametrize("name", KIMI)
def test_a_kimi_config_resolves_with_small_models_in_its_place(name, resolve):
    drafter = paths.MODELS / ("eagle3" if "eagle3" in name else "dflash")
    small = "" if "plain" in name else f"--speculative-draft-model-path {drafter}"
    args = resolve(f"--config {CONFIGS[name]} {small}")
    assert (args.model_path, args.tp_size, args.tool_call_parser) == (str(TARGET), 8, "kimi_k2")
    assert args.enable_torch_symm_mem
    assert (args.kv_cache_dtype == "fp8_e4m3") == name.endswith("long")
    environment = configs.read_environment(CONFIGS[name].with_suffix(".env"))
    assert environment["NCCL_P2P_LEVEL"] == "SYS" and "NCCL_PROTO" not in environment
    assert args.speculative_draft_window_size == (
        4096 if name.endswith(("ddtree", "long")) else None
    )


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Serves a config with this env file, up to where SGLang would take over the process."""
    launched = {}
    monkeypatch.setattr(os, "execve", lambda path, command, env: launched.update(env))

    def run(env_file):
        (tmp_path / "my.model.yaml").write_text("model-path: mine\n")
        (tmp_path / "my.model.env").write_bytes(env_file)
        return main(["serve", str(tmp_path / "my.model.yaml")]), launched

    return run


def test_the_env_file_applies_and_the_users_environment_wins(launch, monkeypatch, capsys):
    monkeypatch.setenv("MINE", "kept")
    lines = ["A=1  # why", "", "# note", 'export B = "two words"', "MINE=lost", "EMPTY="]
    _, environment = launch("\r\n".join([*lines, "NCCL_SOCKET_IFNAME=eth0"]).encode("utf-8-sig"))
    names = ("A", "B", "MINE", "EMPTY", "NCCL_SOCKET_IFNAME")
    assert [environment[name] for name in names] == ["1", "two words", "kept", "", "eth0"]
    assert "MINE is set by your environment" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"A=1\n\nB: 2\n", "not NAME=value: B: 2"),
        (b"LONELY\n", "not NAME=value: LONELY"),
        (b"A=caf\xe9", "as UTF-8 text"),
    ],
)
def test_a_bad_env_file_is_named(launch, content, cause, capsys):
    assert launch(content) == (1, {})
    error = capsys.readouterr().err
    assert "my.model.env" in error and cause in error


def test_too_few_gpus_are_named_before_anything_is_downloaded(monkeypatch, capsys):
    monkeypatch.setattr(gpus, "gpu_count", lambda: 4)
    monkeypatch.setattr(os, "execve", lambda *args: pytest.fail("it was launched"))
    assert main(["serve", "kimi-k2.6-ddtree"]) == 1
    assert "needs 8 GPUs, and torch sees 4" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--tp-size", "--tp", "--tensor-parallel-size"])
def test_fewer_ranks_on_the_command_line_need_fewer_gpus(flag, monkeypatch):
    commands = []
    monkeypatch.setattr(gpus, "gpu_count", lambda: 4)
    monkeypatch.setattr(os, "execve", lambda path, command, env: commands.append(command))
    main(["serve", "kimi-k2.6-ddtree", flag, "4"])
    load_plugins()
    assert prepare_server_args(commands[0][3:]).tp_size == 4
