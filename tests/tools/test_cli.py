"""`sglang-ddtree serve` and `demo`, and the wheel that they ship in. See also test_manual.py."""

import signal
import subprocess
import sys
import time
import zipfile
from importlib.metadata import version

import psutil
import pytest

from sglang_ddtree import paths
from sglang_ddtree.cli import main, tree_view
from sglang_ddtree.launch import configs
from sglang_ddtree.measure import chat
from sglang_ddtree.measure.chat import Agreement, Answer
from tests.support.cases import FORKED
from tests.support.shell import ROOT, copy_checkout

COMMAND = [sys.executable, "-m", "sglang_ddtree.cli"]


def test_version_names_both_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    expected = f"sglang-ddtree {version('sglang-ddtree')} with SGLang {version('sglang')}\n"
    assert capsys.readouterr().out == expected


def test_serve_lists_its_configs(capsys):
    assert main(["serve"]) == 0
    lines = capsys.readouterr().out.splitlines()
    names = {line.split()[0] for line in lines}
    assert {"demo-plain", "demo-eagle3", "demo-dflash", "demo-ddtree"} <= names
    assert [line for line in lines if not line.endswith(".")] == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "neither a file nor a shipped config (deepseek-v3-h200, demo-ddtree"),
        (b"", "must hold SGLang flags"),
        (b"- a list", "must hold SGLang flags"),
        (b"port: [", "line 1"),
        (b"port: \xff", "as UTF-8 YAML"),
    ],
)
def test_a_bad_config_is_named(content, message, tmp_path, capsys):
    config = tmp_path / "mine.yaml"
    if content is not None:
        config.write_bytes(content)
    assert main(["serve", str(config)]) == 1
    error = capsys.readouterr().err
    assert str(config) in error and message in error


def test_later_flags_win_and_the_config_beats_our_defaults(tmp_path):
    from sglang.srt.server_args import prepare_server_args

    config = tmp_path / "mine.yaml"
    lines = ["model-path: sglang_ddtree/models/target", "device: cpu", "dtype: half", "port: 1"]
    config.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    args = prepare_server_args(configs.server_arguments(config, ["--port", "2"]))
    assert (args.model_path, args.dtype, args.port) == (str(paths.MODELS / "target"), "half", 2)


@pytest.mark.parametrize(
    ("tokens", "verdict"),
    [
        ([1, 2], Agreement.EQUAL),
        ([1, 3], Agreement.NEAR_TIE),
        ([1, 4], Agreement.DIFFERENT),
        ([9, 2], Agreement.DIFFERENT),
        ([1], Agreement.DIFFERENT),
    ],
)
def test_only_a_near_tie_excuses_a_difference(tokens, verdict):
    reference = Answer("", [1, 2], 1, 1.0, [{1: -0.1}, {2: -1.0, 3: -1.05, 4: -2.0}])
    assert chat.compare(reference, tokens) is verdict


def test_a_step_is_drawn_with_its_accepted_path():
    step = {
        "tokens": [10, 11, 12, 13, 14],
        "parents": FORKED,
        "probabilities": [1, 0.6, 0.3, 0.25, 0.125],
        "path": [0, 2, 4],
        "bonus": 15,
    }
    texts = dict(enumerate([" return", " None", " self", "\n", ".", "name"], 10))
    assert tree_view.draw(step, texts, colour=False).splitlines()[:5] == [
        "✓ 100.0%  ' return'",
        "   60.0%  ├─ ' None'",
        "   25.0%  │  └─ '\\n'",
        "✓  30.0%  └─ ' self'",
        "✓  12.5%     └─ '.'",
    ]
    assert "' self.name'" in tree_view.draw(step, texts, colour=False)
    gains = [tree_view.gain_over_chain({**step, "path": path}) for path in ([0, 2, 4], [0, 1, 3])]
    assert gains == [2, 0]


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    copy_checkout(source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check"]
    subprocess.run([*build, "--outdir", folder, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_everything_under_one_name(unpacked_wheel):
    assert [p.name for p in unpacked_wheel.iterdir() if p.suffix == ""] == ["sglang_ddtree"]
    package = unpacked_wheel / "sglang_ddtree"
    for name in ("sglang_ddtree", "kernels", "patches", "serve_configs"):
        shipped = package if name == "sglang_ddtree" else package / name
        for file in (ROOT / name).rglob("*.*"):
            is_needed = file.suffix != ".pyc" and file.parent != paths.MODELS / "heads"
            assert not is_needed or (shipped / file.relative_to(ROOT / name)).exists(), file
    assert sum(f.stat().st_size for f in (package / "models").rglob("*") if f.is_file()) <= 8e6


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(ending):
    demo = psutil.Popen(
        [*COMMAND, "demo"],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores SIGINT, and the demo would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        deadline = time.monotonic() + 300
        while len(family := demo.children(recursive=True)) < 5:  # the workers among them
            assert demo.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        demo.send_signal(ending)
        assert demo.wait(30) == (-ending if ending is signal.SIGKILL else 130)
    finally:
        if demo.poll() is None:
            demo.kill()
    assert "Traceback" not in demo.stderr.read()
    _, survivors = psutil.wait_procs(family, timeout=5)
    assert [p for p in survivors if p.status() != psutil.STATUS_ZOMBIE] == []
