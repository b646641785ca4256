"""Under our flags, SGLang's own steps keep penalties and minimum lengths."""

from tests.support import models
from tests.support.answers import GREEDY, assert_same_but_for_a_near_tie
from tests.support.servers import force, generate, governor_of, on

PROMPT = models.tokenizer().encode("def parse(self, line):\n")
SETTINGS = [
    {"frequency_penalty": 1.5},
    {"presence_penalty": 1.5},
    {"repetition_penalty": 1.5},
    {"frequency_penalty": 0.1, "logit_bias": {"200": 1.0}},
    {"min_new_tokens": 12, "stop_token_ids": list(range(200, 1024)), "ignore_eos": False},
    {"min_new_tokens": 8, "logit_bias": {"4": 30}, "ignore_eos": False},
    {},
]


@on("dflash", "dflash-lora", "eagle3-small-pool", "eagle3-tree", "mla-drafter-paged-tree")
def test_penalties_and_minimum_lengths_give_the_plain_answers(served, reference):
    requests = [(PROMPT, {**GREEDY, "max_new_tokens": 32, **setting}) for setting in SETTINGS]
    expected = generate(reference, requests, runners_up=5)
    assert all(plain.tokens != expected[-1].tokens for plain in expected[:3])
    for width in governor_of(served)["widths"] if served.setup.governed else [None]:
        if width is not None:
            force(served, width)
        replies = generate(served, requests)
        for setting, plain, reply in zip(SETTINGS, expected, replies, strict=True):
            assert_same_but_for_a_near_tie(served, plain, reply.tokens)
            assert len(reply.tokens) >= setting.get("min_new_tokens", 32), setting
    assert sum(reply.meta["spec_verify_ct"] for reply in replies[:4]) < 4 * 30
