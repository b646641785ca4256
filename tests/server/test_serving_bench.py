"""The serving benchmark: what it reads, counts and shows. Nothing here asserts a speed."""

import asyncio
import json
import re
import threading

import pytest
from aiohttp import web

from bench import serving
from bench.lib import serving_report
from sglang_ddtree.errors import CommandError
from sglang_ddtree.measure import prompt_files, users
from sglang_ddtree.measure.endpoint import Reply
from tests.support.servers import governor_of, on
from tests.support.setup import ADMIN_KEY

_SHAREGPT = [
    {"conversations": [{"from": "human", "value": "é one"}, {"from": "gpt", "value": "no"}]},
    {"conversations": [{"from": "gpt", "value": "nobody asked"}]},
    {"conversations": [{"from": "Human", "value": "two\u2028too"}]},
]
_FILES = {
    "prompts.txt": "é one\n\n  \ntwo\u2028too",
    "prompts": "é one\ntwo\u2028too\n",
    "prompts.jsonl": '\n{"prompt": "é one"}\n\n{"messages": [{"role": "user", "content": '
    '"two\u2028too"}, {"role": "assistant", "content": "no"}]}\n',
    "sharegpt.json": json.dumps(_SHAREGPT, indent=2),
    "sharegpt.dump": "\n".join(map(json.dumps, _SHAREGPT)),
}


@pytest.mark.parametrize("name", _FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_prompts_are_read_as_people_save_them(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(_FILES[name].replace("\n", newline).encode(encoding))
    assert prompt_files.read(tmp_path / name) == [
        {"messages": [{"role": "user", "content": text}]} for text in ("é one", "two\u2028too")
    ]


_CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
_AGENTS_TURN = {
    "messages": [
        {"role": "user", "content": "Fix it."},
        {"role": "assistant", "content": None, "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "def main(): pass"},
    ],
    "tools": [{"type": "function", "function": {"name": "read"}}],
}


def test_an_empty_turn_is_no_prompt(tmp_path):
    chats = [{"conversations": [{"from": "human", "value": text}]} for text in ("", "asked")]
    (tmp_path / "a.json").write_text(json.dumps(chats))
    asked = {"messages": [{"role": "user", "content": "asked"}]}
    assert prompt_files.read(tmp_path / "a.json") == [asked]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b'{"prompt": "a"}\r\n\r\n{"prompt": "b"\r\n', "line 3 of .* is not JSON"),
        ("a.jsonl", b'\n{"prompt": "a"\n{"prompt": "b"}\n', "line 2 of .* is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"input": "b"}\n', "line 2 of .* has no text under prompt"),
        ("a.jsonl", b'{"prompt": "a"}\n{"messages": [7]}\n', "line 2 of .* has a turn"),
        ("a.json", b'[\n {"prompt": "a"},\n {"prompt": b}\n]', "line 3 of .* is not JSON"),
        ("a.json", b'[{"prompt": "a"}, 5]', "entry 2 of .* has no text"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2 of .* is not UTF-8"),
        ("a.txt", b"\xef\xbb\xbf\r\n", "holds no prompt"),
    ],
)
def test_a_bad_line_is_named_by_number(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CommandError, match=cause):
        prompt_files.read(tmp_path / name)


def test_only_the_window_counts_and_failures_never_do():
    def reply(first, **fields):
        arrivals = [first + step for step in range(11)]
        return Reply(sent=0, arrivals=arrivals, counts=list(range(1, 34, 3)), **fields)

    replies = [reply(1, prompt_tokens=10), reply(2, prompt_tokens=20), reply(0.1, failure="broke")]
    row = users.summarise(replies, users=2, start=3.5, end=7.5)
    assert (row["tokens_per_second"], row["tokens_per_second_per_user"]) == (6, 3)
    assert (row["failed"], row["failures"], row["requests"]) == (1, {"broke": 1}, 3)
    assert row["first_token_ms"] == {"p50": 1500, "p99": pytest.approx(1990)}
    assert row["token_ms"]["p50"] == pytest.approx(1000 / 3)
    assert (row["tokens_per_step"], row["prompt_tokens"], row["most_streaming"]) == (3, 15, 2)


@pytest.fixture
def received():
    return []


@pytest.fixture
def other_vendor(received):
    """A server that is not SGLang: strict about fields, and with a count only at the end."""

    async def chat(request):
        received.append(body := await request.json())
        prompt = body["messages"][0]["content"]
        if "ignore_eos" in body or prompt == "refuse":
            return web.Response(status=400, text="unknown field" if "rid" in body else "refused")
        response = web.StreamResponse()
        await response.prepare(request)
        events = [{"choices": [{"delta": {"content": "ab"}}]}] * 3
        if prompt != "break":
            events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            events.append({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 6}})
        for event in events:
            await response.write(f": ping\r\ndata: {json.dumps(event)}\r\n\r\n".encode())
            await asyncio.sleep(0.002)
        return response

    async def models(request):
        return web.json_response({"data": [{"id": "theirs"}]})

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/models", models)])
    runner, loop = web.AppRunner(app), asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


def run(tmp_path, flags):
    status = serving.main(f"{flags} --warm-up 0 --seconds 0.3 --out {tmp_path}".split())
    assert (tmp_path / "serving.png").read_bytes().startswith(b"\x89PNG")
    return status, json.loads((tmp_path / "serving.json").read_text())["rows"]


def test_another_vendors_failures_are_counted_and_shown(other_vendor, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("fine\nrefuse\nbreak\n")
    flags = f"theirs={other_vendor} --users 3 --widths all --prompts {tmp_path}/prompts.txt"
    status, (row,) = run(tmp_path, flags)
    assert status == 1
    assert set(row["failures"]) == {"HTTP 400: refused", "the stream broke off"}
    assert (row["tokens_per_step"], row["steps_from"], row["width"]) == (2, "chunks", None)
    shown = capsys.readouterr().out
    assert "refuses ignore_eos" in shown and "theirs, 3 users: the stream broke off" in shown


def test_an_agents_turn_is_sent_whole(other_vendor, received, tmp_path):
    (tmp_path / "trace.jsonl").write_text(json.dumps(_AGENTS_TURN))
    run(tmp_path, f"{other_vendor} --users 1 --prompts {tmp_path}/trace.jsonl")
    assert {key: received[-1][key] for key in _AGENTS_TURN} == _AGENTS_TURN


def test_the_table_takes_loads_in_the_order_that_they_ran(other_vendor, tmp_path, capsys):
    run(tmp_path, f"a={other_vendor} b={other_vendor} --users 1 3 1")
    shown = re.findall(r"^\| (\d) \| (\w) \|", capsys.readouterr().out, re.MULTILINE)
    assert shown == [(count, server) for count in "131" for server in "ab"]


@pytest.mark.parametrize(("flag", "turns"), [("", "aabb"), ("--together", "abab")])
def test_servers_that_run_together_take_turns(other_vendor, tmp_path, monkeypatch, flag, turns):
    measure, measured = users.run, []

    def note_turn(endpoint, *load, **fields):
        measured.append(endpoint)
        return measure(endpoint, *load, **fields)

    monkeypatch.setattr(users, "run", note_turn)
    _, rows = run(tmp_path, f"a={other_vendor} b={other_vendor} --users 1 --rounds 2 {flag}")
    assert "".join("a" if endpoint is measured[0] else "b" for endpoint in measured) == turns
    assert [(row["server"], len(row["tokens_per_second_by_round"])) for row in rows] == [
        ("a", 2),
        ("b", 2),
    ]


@on("dflash")
def test_it_sweeps_a_governors_widths_and_puts_it_back(served, tmp_path, capsys):
    flags = f"{served.server.url} --users 2 --contexts 200 --widths 8 off --max-tokens 300"
    with pytest.raises(SystemExit, match="set_internal_state gave 401"):
        run(tmp_path, flags)
    status, (chain, off) = run(tmp_path, f"{flags} --admin-key {ADMIN_KEY}")
    assert status == 0 and governor_of(served)["forced_width"] == 8
    assert chain["tokens_per_step"] > 1.3 and off["tokens_per_step"] == 1
    assert (chain["steps_from"], chain["most_streaming"]) == ("server", 2)
    assert chain["prompt_tokens"] == pytest.approx(200, rel=0.25)
    shown = capsys.readouterr().out
    assert "forced to 8" in shown and "QUEUED" not in shown

    results = json.loads((tmp_path / "serving.json").read_text())
    results["rows"][0]["users"] = 3
    assert "only 2 of 3 users ran at once" in serving_report.markdown(results)
