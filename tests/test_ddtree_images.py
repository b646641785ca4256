"""DDTREE on a vision model, at the largest budget."""

import base64
import io

import pytest
import torch
from PIL import Image

from tests import models, rigging
from tests.servers import on

PROMPT = "def <|vision_start|><|image_pad|><|vision_end|> of the"


def random_image(seed):
    generator = torch.Generator().manual_seed(seed)
    return Image.fromarray(torch.randint(256, (128, 160, 3), generator=generator).byte().numpy())


def as_data_url(image):
    image.save(png := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


@on("ddtree-images")
def test_accepted_runs_after_an_image_are_transformers(served):
    def answer(image, **custom_params):
        params = {"temperature": 0, "max_new_tokens": 9, "ignore_eos": True}
        body = {"text": PROMPT, "image_data": as_data_url(image), "return_logprob": True}
        body["sampling_params"] = {**params, "custom_params": custom_params}
        return served.server.call("/generate", body)

    image = random_image(0)
    first = answer(image)["output_ids"]
    assert answer(random_image(1))["output_ids"] != first
    reply = answer(image, **rigging.dictate(rigging.two_chains(first, depth=3)))
    tokens, meta = reply["output_ids"], reply["meta_info"]
    assert meta["spec_verify_ct"] == 2 or tokens != first  # a GPU may meet a near-tie

    expected = models.logits_after_image(served.model, PROMPT, image, tokens).log_softmax(-1)
    log_probs = [log_prob for log_prob, *_ in meta["output_token_logprobs"]]
    assert log_probs == pytest.approx(expected.amax(-1).tolist(), abs=served.setup.rounding)
    assert expected[range(9), tokens].tolist() == pytest.approx(
        log_probs, abs=served.setup.rounding
    )
