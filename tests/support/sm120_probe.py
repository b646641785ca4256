"""One of two ranks of the real SGLang, on a CPU that is presented as an SM120 card.

Only the hardware is stood in for: the CUDA driver, the allocators of shared buffers, and the
kernels, which sum over gloo. It prints what it saw as JSON.
"""

import contextlib
import importlib
import json
import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from flashinfer.jit.core import refresh_current_compilation_context

from sglang_ddtree import paths
from sglang_ddtree.compat.cpu import environment
from sglang_ddtree.launch import gpus
from tests.support.gloo_contest import clock, use_our_clock

WIDTH = 128
kernels_run = []
_library = torch.library.Library("symm_mem", "IMPL")


def spend(kernel, microseconds):
    kernels_run.append(kernel)
    clock.now += microseconds / 1e6


def two_shot(buffer, op, group_name):
    spend("two_shot", 30)
    torch.distributed.group.WORLD.allreduce([buffer]).wait()
    return buffer


def fusion_kernel(input, workspace, pattern, output=None, **fused):
    """As FlashInfer's was before it supported SM120, the fused one is empty up to 16 tokens."""
    spend(*(("fused", 3 + len(input) / 4) if output is None else ("plain", 5 + len(input) / 4)))
    total = input.clone()
    torch.distributed.group.WORLD.allreduce([total]).wait()
    if output is not None:
        output.copy_(total)
        return
    added = fused["residual_out"].copy_(total + fused["residual_in"]).float()
    normed = torch.nn.functional.rms_norm(added, [WIDTH], fused["rms_gamma"].float())
    fused["norm_out"].copy_(normed * (len(input) > 16))


class Driver:
    """Of a PCIe card, which has no multicast."""

    def __getattr__(self, name):
        return getattr(importlib.import_module("cuda.bindings.driver"), name)

    def cuMemGetAllocationGranularity(self, *args):
        return self.CUresult.CUDA_SUCCESS, 2**21

    def cuMulticastGetGranularity(self, *args):
        return self.CUresult.CUDA_ERROR_NOT_SUPPORTED, 0

    def cuMemCreate(self, *args):
        return self.CUresult.CUDA_SUCCESS, 0

    def cuMemRelease(self, handle):
        pass


def register_fusion_for_the_cpu():
    impl = torch.library.Library.impl

    def on_the_cpu(library, name, function, key="", **options):
        is_fusion = name == "flashinfer_allreduce_residual_rmsnorm"
        impl(library, name, function, "CPU" if is_fusion else key, **options)

    torch.library.Library.impl = on_the_cpu


def present_sm120():
    import flashinfer.comm
    from sglang.srt.distributed.device_communicators import torch_symm_mem
    from sglang.srt.layers import flashinfer_comm_fusion as fusion
    from sglang.srt.layers.layer_boundary.residual import add_norm
    from sglang.srt.runtime_context import override_platform

    override_platform(is_sm120=True).install()
    torch.cuda.get_device_capability = lambda device=None: (12, 0)
    torch.cuda.set_device = lambda device: None
    gpus.atomics_obstacle = lambda: None

    torch_symm_mem.torch_symm_mem_available = True
    torch_symm_mem.torch_symm_mem = SimpleNamespace(
        empty=torch.empty, rendezvous=lambda *args: SimpleNamespace(multicast_ptr=0)
    )
    _library.impl("two_shot_all_reduce_", two_shot, "CPU")

    def create_workspace(backend, **sizes):
        enough = lambda **asked: asked["num_tokens"] <= sizes["max_token_num"]  # noqa: E731
        metadata = {"use_fp32_lamport": False}
        return SimpleNamespace(backend=backend, metadata=metadata, is_buffer_size_sufficient=enough)

    flashinfer.comm.allreduce_fusion = fusion_kernel
    fusion._flashinfer_comm, fusion._create_allreduce_fusion_workspace = (
        flashinfer.comm,
        create_workspace,
    )
    fusion.is_flashinfer_available, add_norm._is_flashinfer_available = lambda: True, True
    fusion.get_cuda_driver_bindings = Driver
    fusion._make_flashinfer_workspace_allocation_prop = lambda driver: driver.CUmemAllocationProp()


def gates():
    from sglang.srt.layers import flashinfer_comm_fusion as fusion
    from sglang.srt.layers.layer_boundary.fusions import allreduce

    found = {"backend": None, "preflight": False}
    with contextlib.suppress(ValueError):
        found["backend"] = fusion._resolve_backend("auto")
    with contextlib.suppress(RuntimeError):
        sizes = fusion._flashinfer_trtllm_workspace_allocation_sizes
        found["preflight"] = len(
            sizes(Driver(), Driver().CUmemAllocationProp(), 8, 2048, 7168, None)
        )
    found["fuses"] = [
        n for n in (1, 16, 17, 64, 2048, 2049) if allreduce.flashinfer_ar_fusion_applies(n)
    ]
    return found


def reduce_as_on_a_gpu(group, tokens, width=WIDTH):
    """The end of `GroupCoordinator.all_reduce`, which a CPU tensor never reaches."""
    part = torch.full((tokens, width), group.rank + 1, dtype=torch.bfloat16)
    kernels_run.clear()
    if group._can_use_flashinfer_allreduce(part):
        part = group._flashinfer_allreduce(part)
    elif method := group._resolve_outplace_all_reduce_method(input_=part):
        part = group._all_reduce_out_place(part, method)
    else:
        group._all_reduce_in_place(part)
    assert (part == 3).all()
    return kernels_run[0]


def main(rendezvous, rank):
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{rendezvous}"
    environment.prepare()
    refresh_current_compilation_context()  # it was imported before the card was named
    register_fusion_for_the_cpu()
    import sglang.srt.managers.scheduler  # noqa: F401
    from sglang.srt import plugins, runtime_context, server_args
    from sglang.srt.distributed import bootstrap
    from sglang.srt.layers import flashinfer_comm_fusion as fusion

    plugins.load_plugins()
    flags = (
        f"--model-path {paths.MODELS}/target --device cpu --tp-size 2 --attention-backend ddtree"
    )
    flags += " --enable-torch-symm-mem --flashinfer-allreduce-fusion-backend auto"
    args = server_args.prepare_server_args(flags.split())
    args.resolve_once()
    ranks = runtime_context.SpawnRanks(world_rank=rank, gpu_id=rank)
    runtime_context.publish(args, role="scheduler", ranks=ranks)
    present_sm120()
    seen = {"stock": gates()}

    from sglang_ddtree.allreduce import contest
    from sglang_ddtree.compat import hooks
    from sglang_ddtree.patches import selection, symmetric_memory

    symmetric_memory._BUFFER_BYTES = 2**20
    bootstrap.init_parallel_runtime(server_args=args, device="cpu", dist_port=0)
    group = runtime_context.get_parallel().tp_group
    fusion.pre_initialize_workspaces(2048, WIDTH, torch.bfloat16)
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda *args, **options: (spend("nccl", 100), all_reduce(*args, **options))
    use_our_clock()
    seen["before the contest"] = {**gates(), "reduces with": reduce_as_on_a_gpu(group, 64)}

    dispatch = hooks._shown["allreduce"].__self__
    dispatch.hold(group, contest.Contest(group.cpu_group, group.device, WIDTH, torch.bfloat16))
    applied = len(hooks._applied)
    seen["patches"] = {name: str(status) for name, status in selection.apply_wanted(args).items()}
    seen["repeating added hooks"] = len(hooks._applied) - applied
    seen["after"] = gates()
    seen["kernels"] = {n: reduce_as_on_a_gpu(group, n) for n in (1, 64, 100, 256, 4095, 4096)}
    seen["another width"] = reduce_as_on_a_gpu(group, 64, 2 * WIDTH)
    public = group.torch_symm_mem_comm
    seen["multimem callers see"] = {"disabled": public.disabled, "buffer": public.buffer}
    seen["report"] = dispatch.report()

    def buffers():
        managers = map(fusion._get_workspace_manager, (True, False))
        symmetric = group.torch_symm_mem_comm.two_shot.buffer is not None
        return {"fusion": sum(m.workspace is not None for m in managers), "symmetric": symmetric}

    seen["buffers of winners"] = buffers()
    dist.all_reduce = lambda *args, **options: (spend("nccl", 1), all_reduce(*args, **options))
    few = contest.Contest(group.cpu_group, group.device, WIDTH, torch.bfloat16, sizes=(1, 64))
    dispatch.hold(group, few)
    fusion.pre_initialize_workspaces(2048, WIDTH, torch.bfloat16)  # as SGLang does, later
    seen["buffers of losers"] = buffers()
    seen["after losing"] = {
        "fuses": gates()["fuses"],
        "reduces with": reduce_as_on_a_gpu(group, 64),
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
