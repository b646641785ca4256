"""The session benchmark, on made-up traces. Nothing here asserts a speed."""

import json
import random
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import yaml

from bench import sessions
from bench.lib import (
    session_loads,
    session_player,
    session_plugin,
    session_report,
    session_servers,
    session_traces,
    simulated_drafter,
    stand_in,
)
from bench.lib.session_loads import Load
from sglang_ddtree import paths
from sglang_ddtree.compare import setups
from sglang_ddtree.errors import CommandError
from sglang_ddtree.launch import configs
from sglang_ddtree.launch.config_files import read_settings
from tests.support import warm
from tests.support.setup import ON_GPU

SMALL_LOADS = (Load("2x1k", 2, 300, 3), Load("1x9k", 1, 9000, 3))


def chat(seed, turns):
    """Each answer quotes the tool's last result, which gives copying something to find."""
    rng, messages = random.Random(seed), [{"role": "user", "content": "Fix it."}]
    words = ["self", "return", "value", "import", "class", "name", "for", "in", "if", "None"]
    for _ in range(turns):
        quoted = " ".join(rng.choices(words, k=8))
        call = {"function": {"name": "run", "arguments": quoted}}
        thought = " ".join(rng.choices(words, k=20))
        messages.append({"role": "tool", "content": quoted})
        messages.append({"role": "assistant", "reasoning_content": thought, "tool_calls": [call]})
    return {"messages": [*messages, {"role": "user", "content": "Thanks."}]}


def recording(name, turns, tmp_path):
    (tmp_path / name).mkdir()
    (tmp_path / name / f"{name}.json").write_text(json.dumps(chat(name, turns)))
    (trace,) = session_traces.read(tmp_path / name)
    return session_traces.tokenize(trace, lambda text: list(text.encode()))


def test_an_answer_holds_its_reasoning_content_and_calls(tmp_path):
    call = {"function": {"name": "ls", "arguments": {"path": "é"}}}
    answer = {"reasoning_content": "Hm.", "content": [{"type": "text", "text": "So:"}]}
    asked = {"role": "user", "content": "Look."}
    log = {"messages": [asked, {"role": "assistant", **answer, "tool_calls": [call]}, asked]}
    (tmp_path / "a.json").write_text(json.dumps(log), encoding="utf-16")
    (tmp_path / "LICENSE").write_text("not a trace")
    (trace,) = session_traces.read(tmp_path)
    found = session_traces.tokenize(trace, lambda text: list(map(ord, text)))
    ((start, end),) = found.answers
    text = "".join(map(chr, found.tokens[start:end]))
    assert text == '<think>Hm.</think>So:<call>ls {"path": "é"}</call>\n'


def with_answer(**fields):
    asked = {"role": "user", "content": "a"}
    return json.dumps({"messages": [asked, {"role": "assistant", **fields}, asked]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"messages": [', "is not JSON"),
        ('{"rows": []}', "has no text"),
        ('{"prompt": "a"}', "is not a chat log"),
        (with_answer(content=7), "message 2 .* neither text nor"),
        (with_answer(tool_calls=[{"id": "1"}]), "message 2 .* without a function's name"),
    ],
)
def test_a_bad_file_is_named_before_any_server_starts(text, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    (tmp_path / "a.json").write_text(json.dumps(chat(0, 3)))
    (tmp_path / "b.json").write_text(text)
    with pytest.raises(SystemExit, match=cause) as raised:
        sessions.main([str(tmp_path)])
    assert "b.json" in str(raised.value)


def test_a_load_takes_the_first_recordings_that_are_long_enough(tmp_path):
    short, first, second = (recording(*each, tmp_path) for each in (("a", 6), ("b", 20), ("c", 20)))
    found = [Load("", users, 1000, 5).recordings([short, first, second]) for users in (1, 2, 3)]
    assert found == [[first], [first, second], []]
    with pytest.raises(CommandError, match="b.json has .* distinct tokens"):
        session_loads.script(first, Load("", 1, 1000, 5), 0, vocab=140)


def test_the_simulated_drafter_has_its_acceptance_length_and_is_calibrated(tmp_path):
    script = session_loads.script(recording("a", 40, tmp_path), Load("", 1, 1000, 30), 0, 1000)
    guesses = simulated_drafter.draw(script)
    is_right = guesses.tokens == script.tokens
    length = simulated_drafter.acceptance_length(is_right, script.answers)
    assert length == pytest.approx(simulated_drafter.ACCEPTANCE_LENGTH, abs=0.02)
    for stated in np.unique(guesses.probabilities):
        assert is_right[guesses.probabilities == stated].mean() == pytest.approx(stated, abs=0.03)


def test_ngram_starts_a_round_with_the_earlier_answers_alone(tmp_path):
    script = session_loads.script(recording("a", 8, tmp_path), Load("", 1, 600, 3), 0, 1000)
    held = [["an earlier round's answer"]]
    corpus = mock.Mock(reset=held.clear, batch_put=held.extend)
    scheduler = mock.Mock(**{"draft_worker.ngram_corpus": corpus})

    def prefill(route, body):
        params = mock.Mock(custom_params=body["sampling_params"].get("custom_params"))
        batch = mock.Mock(reqs=[mock.Mock(sampling_params=params)])
        session_plugin._set_ngram_corpus(lambda *args: None, scheduler, batch)

    session_player.prepare(mock.Mock(call=prefill), [script])
    assert held and held == [script.tokens[start:end] for start, end in script.earlier_answers]
    assert script.earlier_answers[-1][1] < script.answers[0][0]


@pytest.mark.parametrize("name", session_servers.CONTENDERS)
def test_ours_run_as_shipped_and_stock_with_nothing_of_ours(name, tmp_path, monkeypatch):
    monkeypatch.setattr(stand_in, "Server", lambda config, *flags, env: (config, env))
    contender = session_servers.CONTENDERS[name]
    config, env = session_servers.start(contender, tmp_path, TinyShape(2), [], {})
    settings = yaml.safe_load((tmp_path / config).read_text())
    assert ("speculative-draft-model-path" in settings) == bool(contender.drafter)
    assert (setups.CHUNK_CAPACITY in env) == ("ddtree" in env["SGLANG_PLUGINS"])
    assert ("ddtree" in env["SGLANG_PLUGINS"]) != contender.is_stock
    if contender.is_stock:
        assert settings["attention-backend"] == "flashinfer" and "kv-cache-dtype" not in settings
    else:
        shipped = read_settings(configs.find_config(contender.config))
        for key in ("attention-backend", "speculative-algorithm", "speculative-ddtree-budget"):
            assert settings[key] == shipped[key].value


def test_each_figure_is_held_against_its_own_best_stock_server():
    def row(server, rate, ttft):
        rates = {"turn_tokens_per_second": rate, "decode_tokens_per_second": rate}
        return {"load": "1x15k", "server": server, "ttft_ms": ttft, "acceptance_length": 1, **rates}

    def server(label, failure=None):
        is_ours = label == "Ours"
        kind = {"is_stock": not is_ours, "simulated_drafter": is_ours}
        return {"label": label, "failure": failure, **kind}

    results = {
        **{"model": "A stand-in", "layers": 2, "gpu": None, "simulated_acceptance_length": 2.69},
        "loads": {"1x15k": {"users": 1}, "4x15k": {"users": 4}},
        "left_out": {},
        "servers": {
            **{"ours": server("Ours"), "plain": server("Plain"), "fast": server("Fast")},
            "wrong": server("Wrong", "failed on 4x15k"),
        },
        "rows": [
            *(row("ours", rate, 40) for rate in (290, 330, 300)),
            *(row("plain", 100, 80), row("fast", 150, 100), row("wrong", 900, 1)),
        ],
    }
    assert "| 300 [290, 330] (2.00x) | 40 [40, 40] (0.50x) |" in session_report.full(results)
    headline = session_report.headline(results)
    assert "| 150 | 300 (2.00x) |" in headline and "| 80 | 40 (0.50x) |" in headline
    assert "Ours†" in headline and "Wrong failed on 4x15k." in headline


@dataclass(frozen=True)
class TinyShape(stand_in.Shape):
    int4: bool = False
    vocab: int = 1024

    def configs(self):
        narrow = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 4096}
        configs = {name: config | narrow for name, config in super().configs().items()}
        configs["target"] |= {"q_lora_rank": 128, "first_k_dense_replace": self.layers}
        return configs


def rehearse(servers, tmp_path, monkeypatch, *flags):
    """The stock servers are SGLang's own algorithms on our attention, which a CPU can run."""
    monkeypatch.setattr(stand_in, "Shape", TinyShape)
    monkeypatch.setattr(sessions, "LOADS", SMALL_LOADS)
    monkeypatch.setattr(sessions.machine, "require_gpu", lambda: None)
    for name, value in sessions.sm120_plugin.ON_SM120S_PATHS.items():
        monkeypatch.setenv(name, value)
    for name, each in session_servers.CONTENDERS.items():
        if each.is_stock:  # beside this feature SGLang's own step runs
            own_step = replace(each, flags=f"{each.flags} --enable-custom-logit-processor")
            monkeypatch.setitem(session_servers.CONTENDERS, name, own_step)
    if not ON_GPU:
        monkeypatch.setattr("sglang_ddtree.launch.server.subprocess", warm.SUBPROCESS)
        flags += ("--device", "cpu")
    flags += ("--attention-backend", "ddtree", "--speculative-draft-attention-backend", "ddtree")
    flags += ("--ddtree-moe", "off", "--disable-prefill-cuda-graph")
    (traces := tmp_path / "traces").mkdir()
    for seed in "ab":
        (traces / f"{seed}.json").write_text(json.dumps(chat(seed, 12)))
    own = f"{traces} --tokenizer {paths.MODELS / 'target'} --layers 2 --out {tmp_path} --servers"
    status = sessions.main([*own.split(), *servers.split(), *flags])
    return status, json.loads((tmp_path / "sessions.json").read_text())


def test_every_server_gives_the_recorded_answers_in_rounds_that_are_alike(tmp_path, monkeypatch):
    flags = "--rounds", "2", "--ddtree-governor", "off"
    status, results = rehearse("ddtree stock-dflash", tmp_path, monkeypatch, *flags)
    assert status == 0 and list(results["left_out"]) == ["1x9k"]
    rows = results["rows"]
    assert [(row["server"], row["round"]) for row in rows] == [
        (server, number) for number in (1, 2) for server in ("ddtree", "stock-dflash")
    ]
    assert len({row["output_tokens"] for row in rows}) == 1
    prefilled = [row["prefilled_tokens"] for row in rows]
    assert max(prefilled) - min(prefilled) <= 4 and 0 < max(prefilled) < 300
    for ours, stock in (rows[:2], rows[2:]):
        assert stock["acceptance_length"] == pytest.approx(2.69, abs=0.1)
        assert ours["acceptance_length"] > stock["acceptance_length"]  # it also copies


def test_eagle3_gets_the_same_guesses_in_our_step_and_in_stocks(tmp_path, monkeypatch):
    flags = "--rounds=2", "--at-once=1", "--ddtree-copy=off", "--speculative-ddtree-budget=3"
    flags += "--ddtree-governor", "off"
    status, results = rehearse("eagle3 stock-eagle3", tmp_path, monkeypatch, *flags)
    assert [row["server"] for row in results["rows"]] == ["eagle3"] * 2 + ["stock-eagle3"] * 2
    ours, stock = (row["acceptance_length"] for row in results["rows"][::2])
    assert status == 0 and 2 < ours == pytest.approx(stock, abs=0.05)


def test_a_wrong_answer_fails_the_run(tmp_path, monkeypatch, capsys):
    play = session_player.play

    def expect_another_token(server, scripts, number):
        scripts[0].tokens[scripts[0].answers[-1][1] - 1] += number
        return play(server, scripts, number)

    monkeypatch.setattr(session_player, "play", expect_another_token)
    status, results = rehearse("stock", tmp_path, monkeypatch)
    assert status == 1 and results["servers"]["stock"]["failure"] == "failed on 2x1k"
    assert "answer 3 of a.json is not the recorded one" in capsys.readouterr().out
