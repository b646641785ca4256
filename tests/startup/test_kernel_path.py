"""What /server_info says of the kernel's path, for a card that is only described."""

from types import SimpleNamespace

import torch

from sglang_ddtree.compat.cpu import environment
from sglang_ddtree.ops import device


def test_the_backend_names_sm120s_path(resolve, monkeypatch):
    environment.prepare()  # which `resolve` undoes
    from sglang_ddtree.attention.backend import DDTreeAttnBackend

    monkeypatch.setattr(device, "_GPUS", {torch.device("cpu"): device.Gpu(120, 188)})
    backend = SimpleNamespace(req_to_token=torch.empty(0), fp8_pool=False, dcp_size=1)
    backend._mla_prefill, backend._prefill_name = object(), "triton"
    kernel = "ddtree CUDA kernel (sm_120)"
    described = {"decode": kernel, "prefill": kernel, "kernel_path": "mma"}
    assert DDTreeAttnBackend.describe(backend) == described
