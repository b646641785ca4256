"""`--ddtree-fused-layers auto` in the real server. On a CPU its kernels run in the simulator."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from bench import soak
from sglang_ddtree.settings.ladder import AUTO, OFF
from tests.support.answers import GREEDY, assert_right, prompt_of
from tests.support.servers import force, generate, on

_EACH = on("fused", "fused-two-ranks", "fused-sharded")


def right_answer(served, tokens):
    prompt = 3 * prompt_of(12)
    params = {**GREEDY, "max_new_tokens": tokens, "custom_params": {"widths": [4, 4, OFF]}}
    (reply,) = generate(served, [(prompt, params)])
    assert_right(served, prompt, reply)
    return reply


@_EACH
def test_both_halves_agree_with_sglangs_layer_and_give_the_targets_answer(served):
    for half in served.server.info()["fused_layers"].values():
        assert {1, 4} <= set(half["sizes"]), half
        most = 0.05 if served.setup.has_fp8 else 0.02  # SGLang rounds an fp8 latent twice
        assert all(0 < row["error"] < most for row in half["rows"]), half
    assert right_answer(served, 16).meta["spec_num_correct_drafts"] > 0


@on("fused-sharded")
def test_a_weight_update_reaches_them(served, tmp_path):
    """The signs change in pairs that cancel, so one stale weight spoils the answer."""
    file = shutil.copytree(served.model, tmp_path / "negated") / "model.safetensors"
    negated = "kv_a_layernorm", "kv_b_proj", "q_a_layernorm", "q_b_proj", "up_proj", "down_proj"
    weights = load_file(file).items()
    save_file({name: -w if name.split(".")[-2] in negated else w for name, w in weights}, file)
    update = served.server.call("/update_weights_from_disk", {"model_path": str(file.parent)})
    assert update["success"], update
    right_answer(served, 6)


@pytest.mark.gpu
@_EACH
def test_a_short_soak_finds_no_fault(served):
    force(served, AUTO)
    found = soak.run(served.server, requests=200, users=12, seed=2)
    force(served)
    # In so few requests, the server is still warming up.
    assert [fault for fault in found["faults"] if "memory grew" not in fault] == []
    assert found["seen"]["tokens"] > 3000


@on("ddtree-expert-parallel")
def test_another_model_stays_on_sglangs_path_with_one_line(served):
    attention, routing = served.server.info()["fused_layers"].values()
    assert attention["sizes"] == [] and attention == routing
    assert served.server.log().count(attention["reason"]) == served.setup.ranks
