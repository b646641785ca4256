"""The backend's buffers and KV scales, on a real `ModelRunner`."""

import json
import os
import sys

import pytest

from sglang_ddtree.launch import configs
from tests.support import warm
from tests.support.setup import ON_GPU


def probe(name, config, flags, tmp_path, **env):
    arguments = configs.server_arguments(configs.find_config(config), flags.split())
    done = warm.run(
        [
            sys.executable,
            "-m",
            "tests.support.runner_probe",
            name,
            *arguments,
            "--disable-decode-cuda-graph",
        ],
        env={
            **os.environ,
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (tmp_path / "rendezvous").as_uri(),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            **env,
        },
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_the_whole_ladders_buffers_stay_under_512_mb_at_kimis_shape(tmp_path):
    flags = (
        "--context-length 262144 --max-running-requests 512 --speculative-num-draft-tokens 33 "
        "--max-total-tokens 300000 --cuda-graph-bs-decode 1 64 128 256 512"
    )
    found = probe(
        "buffers", "demo-eagle3", flags, tmp_path, SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN="1"
    )
    print(f"backend buffers: {found['bytes'] / 1e6:.0f} MB")
    assert found["slots"][0] == 64 and found["slots"][1] >= 262_144
    assert (found["largest_graph"], found["mask_cells"]) == (256, 512 * 33 * 33)
    assert 256 * 262_144 * 4 < found["bytes"] < 512e6


def test_kv_scales_apply_once_on_write_and_once_on_read(tmp_path):
    flags = "--kv-cache-dtype fp8_e4m3" if ON_GPU else ""  # SGLang has no fp8 MLA pool on a CPU
    found = probe("kv_scales", "demo-plain", flags, tmp_path)
    assert found["stored_ratios"] == pytest.approx([4] * 17, rel=0.02)
    assert max(found["logit_errors"]) < 0.05
