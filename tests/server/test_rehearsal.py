"""The shipped Kimi configs, from their own YAML and env files, with all ranks on one card.

The second rank's logits are perturbed throughout, so it must take the first one's tokens or hang.
A CPU rehearses the `ddtree` and `eagle3` configs, with dense MLPs in the place of INT4 experts.
"""

import base64
import inspect
import io
import itertools
import json
import re
import textwrap
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
import torch
from PIL import Image, ImageDraw

from sglang_ddtree.doctor import allreduce
from sglang_ddtree.measure import chat
from sglang_ddtree.settings.ladder import AUTO, OFF
from tests.support import kimi, models, scoring
from tests.support.answers import GREEDY
from tests.support.servers import force, generate, governor_of, on, prompt_log_probs
from tests.support.setup import ON_GPU

PROMPTS = chat.held_out_prompts()[: None if ON_GPU else 2]
NEW_TOKENS = 32 if ON_GPU else 12
# Kimi's reasoning parser would hold a grammar back until the model had ended its reasoning.
CONSTRAINED = {
    "regex": r"    (return|if) self\.[a-z]{3}",
    "chat_template_kwargs": {"thinking": False},
}
SAMPLED = {"temperature": 1.0, "top_p": 0.9, "top_k": 50, "presence_penalty": 0.3}

_EVERY_KIND = on("kimi-ddtree", "kimi-long", "kimi-agents", "kimi-eagle3", "kimi-plain")


def each_width(served):
    """Forces each in turn, and then leaves the choice to the governor."""
    if served.name == "kimi-plain":
        yield OFF
        return
    for width in (*governor_of(served)["widths"], AUTO):
        force(served, width)
        yield width


def ask_all(running, asks, tokens=NEW_TOKENS, with_runners_up=False):
    """Sends pairs of a prompt and its options through the `openai` client, as many at once as the
    flagship config speculates for."""

    def ask(prompt, extras):
        return chat.ask(running.client, prompt, tokens, with_runners_up, **extras)

    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(ask, *zip(*asks, strict=True)))


def verdicts(served, expected, answers):
    """Two ranks round their halves of every sum to bf16, so a near-tie spans two steps of a
    logit. With fp8, such a difference can also tip the rounding of a cached value."""
    near_tie = chat.NEAR_TIE * (4 if served.setup.has_fp8 else 2) if ON_GPU else 0
    pairs = zip(expected, answers, strict=True)
    return Counter(chat.compare(one, answer.tokens, near_tie).value for one, answer in pairs)


def score_of(served, prompts, answers):
    def scored(prompt, answer):
        pairs = zip(answer.runners_up, answer.tokens, strict=True)
        return models.chat_tokens(prompt), answer.tokens, [top[token] for top, token in pairs]

    return scoring.score(served.model, served.setup.has_fp8, map(scored, prompts, answers))


@_EVERY_KIND
def test_it_starts_as_a_kimi_server_does(served):
    info, settings = served.server.info(), served.server.call("/server_info")
    assert (settings["tp_size"], settings["disable_overlap_schedule"]) == (2, False)
    assert info["patches"]["first-rank-picks"]["state"] == "applied"
    assert [finding.status for finding in allreduce.judge(info["allreduce"])] == ["ok", "ok"]
    assert 0 < info["memory"]["estimate"]["slot tables"] < 1e9
    chat.ask(served.client, PROMPTS[0], 1)
    again = [{"role": "user", "content": PROMPTS[0]}]
    usage = served.client.chat.completions.create(model="demo", messages=again, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > 0
    assert "sglang:prompt_tokens_total" in served.server.call("/metrics")
    log = served.server.log()
    assert "NCCL_P2P_LEVEL is set by" in log and "type=KimiK25ForConditionalGeneration" in log
    if ON_GPU:
        assert "CompressedTensorsWNA16MarlinMoE" in log and info["moe"]["sizes"], info["moe"]
        assert all(half["sizes"] for half in info["fused_layers"].values()), info["fused_layers"]
        assert info["attention"]["target"]["prefill"].startswith("ddtree CUDA kernel")
        assert info["prefills"]["graphs"] and info["memory"]["estimate"]["prefill graphs"]


@_EVERY_KIND
def test_two_ranks_give_one_ranks_answers_at_every_width(served, start, record):
    prompts = PROMPTS if served.name == "kimi-ddtree" else PROMPTS[:12]
    constrained = [(prompt, CONSTRAINED) for prompt in prompts[:4]]
    asks, split = constrained + [(prompt, {}) for prompt in prompts], len(constrained)
    expected = ask_all(start(*served.setup.peers), asks, with_runners_up=True)
    found = {}
    for width in each_width(served):
        answers = ask_all(served, asks, with_runners_up=True)
        score = score_of(served, prompts, answers[split:])
        found[width] = {
            "constrained": verdicts(served, expected[:split], answers[:split]),
            "greedy": verdicts(served, expected[split:], answers[split:]),
            "tokens_per_step": chat.tokens_per_step(answers[split:]),
            "error": asdict(score),
        }
        assert "different" not in found[width]["greedy"] + found[width]["constrained"], found
        assert all(re.fullmatch(CONSTRAINED["regex"], answer.text) for answer in answers[:split])
        scoring.assert_accurate(served, score)
    record(served.name, found)
    assert found[max(found)]["tokens_per_step"] >= served.setup.least_tokens_per_step


@_EVERY_KIND
def test_sampled_requests_finish_though_the_ranks_logits_differ(served):
    free = [(prompt, {**SAMPLED, "ignore_eos": True}) for prompt in PROMPTS[:8]]
    for _ in each_width(served):
        *answers, obedient = ask_all(served, [*free, (PROMPTS[0], SAMPLED | CONSTRAINED)], 12)
        assert [len(answer.tokens) for answer in answers] == [12] * len(free)
        assert re.match("    (ret|if )", obedient.text)


@_EVERY_KIND
def test_int4_experts_on_two_ranks_give_float32s_logprobs(served, record):
    prompt = models.python_tokens(1000 if ON_GPU else 100)
    (found,) = prompt_log_probs(served, [prompt])
    gap = float((found - models.prompt_log_probs(served.model, prompt)).abs().mean())
    record(f"{served.name}, gap to float32", gap)
    assert gap < served.setup.mean_rounding


def conversation(path):
    """A recorded one in OpenAI's form, or else an agent that reads a file piece by piece."""
    if path is not None:
        return json.loads(path.read_bytes())["messages"]
    source, ends = inspect.getsource(textwrap), [0, 1500, 1600, 2300, 2340, 4000, 4200]
    turns = (
        [{"role": "user", "content": source[begin:end]}, {"role": "assistant", "content": "Next."}]
        for begin, end in itertools.pairwise(ends)
    )
    return [*itertools.chain(*turns)]


@on("kimi-agents")
def test_a_session_is_served_from_prefill_graphs_and_step_graphs(served, start, record, request):
    messages = conversation(request.config.getoption("conversation"))
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"][:8]
    asks = [({"messages": messages[:at]}, {"ignore_eos": True}) for at in answers]
    force(served, governor_of(served)["widths"][1])
    before, peer = served.server.info(), start(*served.setup.peers)
    found = [ask_all(served, [ask])[0] for ask in asks]
    after = served.server.info()
    expected = [ask_all(peer, [ask], with_runners_up=True)[0] for ask in asks]
    figures = Counter(after["prefills"]) - Counter(before["prefills"])
    figures["step_graphs"] = after["step_graphs"]["replays"] - before["step_graphs"]["replays"]
    record("a session", {**figures, **(judged := verdicts(served, expected, found))})
    assert "different" not in judged and figures["graphs"] >= 3 and figures["absorbed"] > 0
    assert figures["step_graphs"] > sum(answer.steps for answer in found) / 2


def with_screenshots(numbers):
    """A chat with a 1080p image for each number."""

    def screenshot(number):
        image = Image.new("RGB", (1920, 1080), (12 * number, 250 - 12 * number, 128))
        ImageDraw.Draw(image).text((40, 40), inspect.getsource(textwrap)[number * 99 :][:1500])
        image.save(file := io.BytesIO(), kind := ("png", "jpeg")[number % 2])
        url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    content = [*map(screenshot, numbers), {"type": "text", "text": PROMPTS[0]}]
    return {"messages": [{"role": "user", "content": content}]}


def ask_about_screenshots_beside(served, prompt, first_scored):
    """Returns the answer, and the prompt's logprobs."""
    shown = with_screenshots(range(20))
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(chat.ask, served.client, shown, 8, True, ignore_eos=True)
        (scored,) = prompt_log_probs(served, [prompt], first_scored)
        answer = asked.result()
    log = served.server.log()
    assert "Preprocessed 1 images, off the GPU" in log  # for SGLang's warm-up
    assert "Preprocessed 20 images, off the GPU" in log
    assert [len(top) for top in answer.runners_up] == [4] * 8
    return answer, scored


@on("kimi-long" if ON_GPU else "kimi-ddtree")
def test_twenty_screenshots_are_served_beside_a_long_prefill(served):
    force(served)
    prompt = models.python_tokens(1000 if ON_GPU else 300)[1:]
    answer, scored = ask_about_screenshots_beside(served, prompt, 0)
    gap = (scored - models.prompt_log_probs(served.model, prompt)).abs().mean()
    assert gap < served.setup.mean_rounding
    reordered = chat.ask(served.client, with_screenshots(range(19, -1, -1)), 1, True)
    assert reordered.runners_up[0] != pytest.approx(answer.runners_up[0], abs=1e-3)
    assert served.server.info()["memory"]["estimate"]["images"] > 100 << 20


@on("kimi-one-rank", "kimi-one-rank-fp8")
def test_decoding_from_the_cache_stays_near_float32(served, record):
    """This is what fp8 KV costs. A prompt's own logprobs would hide it: they skip the pool."""
    prompts = list(map(models.chat_tokens, PROMPTS))
    asked = {**GREEDY, "max_new_tokens": 4 * NEW_TOKENS}
    gaps, others, replies = [], [], generate(served, [(prompt, asked) for prompt in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        exact = models.logits_for(served.model, prompt, reply.tokens).log_softmax(-1)
        gaps.append(exact[range(len(exact)), reply.tokens] - torch.tensor(reply.log_probs))
        others.append(exact.argmax(-1) != torch.tensor(reply.tokens))
    gap, other = float(torch.cat(gaps).abs().mean()), torch.cat(others)
    figure = {"gap": gap, "other_choices": int(other.sum()), "tokens": len(other)}
    record(f"decoding, {'fp8' if served.setup.has_fp8 else 'bf16'} KV", figure)
    scoring.assert_accurate(served, scoring.score_replies(served, prompts, replies))


@on("stand-in-sharded")
def test_two_shards_hold_nearly_twice_the_tokens(served, start, record):
    whole, sharded = (
        one.server.call("/server_info")["max_total_num_tokens"]
        for one in (start("stand-in-whole"), served)
    )
    record("pool tokens", {"whole": whole, "two shards": sharded})
    assert sharded >= 1.8 * whole


@on("stand-in-small-shards")
def test_kimis_shapes_serve_a_request_longer_than_a_ranks_pool(served):
    force(served)
    (reply,) = generate(served, [(list(range(2, 3002)), {**GREEDY, "max_new_tokens": 6})])
    assert len(reply.tokens) == 6 and torch.tensor(reply.log_probs).isfinite().all()


@on("kimi-eight-ranks")
def test_eight_ranks_of_kimis_shapes_decode_as_they_prefill(served, record):
    """Its logits are nearly flat, so tokens are judged by rank. That sees only gross faults."""
    force(served)
    prompt = list(range(2, 14))
    (reply,) = generate(served, [(prompt, {**GREEDY, "max_new_tokens": 3})])
    again = [(prompt + reply.tokens[:done], {**GREEDY, "max_new_tokens": 1}) for done in (1, 2)]
    prefilled = generate(served, again, runners_up=64)
    record(served.name, {"tokens": len(reply.tokens), "steps": reply.meta["spec_verify_ct"]})
    for token, one in zip(reply.tokens[1:], prefilled, strict=True):
        assert token in one.runners_up[0] and torch.tensor(one.log_probs).isfinite().all()
    assert served.server.call("/server_info")["tp_size"] == 8


@on("kimi-memory")
def test_the_flagship_survives_its_largest_loads_in_an_rtx_pro_6000s_memory(served, record):
    """Every request takes what it can: penalties, a bias, sampling and logprobs."""
    heavy = {**SAMPLED, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "min_new_tokens": 4}
    heavy.update(logit_bias={"7": 1.0}, ignore_eos=True)

    def users(count, tokens):
        asked = {**heavy, "max_new_tokens": tokens}
        return generate(served, [([2 + user] * 16, asked) for user in range(count)])

    def running():
        return served.server.call("/v1/loads")["loads"][0]["num_running_reqs"]

    force(served)
    governor, settings = governor_of(served), served.server.call("/server_info")
    widest, chunk = governor["widths"][-1], settings["chunked_prefill_size"]
    most = settings["max_running_requests"] - 4  # with fewer places free, SGLang admits no prompt
    with ThreadPoolExecutor(1) as pool:
        for count in (governor["max_batch"], most):
            batch = pool.submit(users, count, 100)
            while running() < count and not batch.done():
                time.sleep(0.05)
            assert not batch.done(), batch.result()
            prompt = [1000 + count] * (6 * chunk)  # the last chunks have a prefix of several
            (scored,) = prompt_log_probs(served, [prompt], len(prompt) - chunk)
            assert len(scored) == chunk - 1
            assert [len(reply.tokens) for reply in batch.result()] == [100] * count
    assert governor_of(served)["seconds"][str(widest)] > 0
    ask_about_screenshots_beside(served, [999] * (4 * chunk), 3 * chunk)
    generate(served, [([5] * 16, {**GREEDY, "max_new_tokens": 2})])

    memory = served.server.info()["memory"]
    held = {"spare": kimi.SPARE_BYTES, "pool_tokens": settings["max_total_num_tokens"]}
    record(served.name, {**memory, **held, "widest": widest, "batch": governor["max_batch"]})
    assert memory["peak"] <= sum(memory["estimate"].values())
