"""Picks the backend class for a model runner, and hooks the places where SGLang needs it."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.triton_backend import TritonMultiStepDraftBackend
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from sglang.srt.speculative.spec_utils import resolve_draft_decode_window

from sglang_ddtree.attention import support
from sglang_ddtree.attention.backend import DDTreeAttnBackend
from sglang_ddtree.attention.draft_steps import DraftStepsBackend
from sglang_ddtree.attention.gqa_drafter import GqaDrafterBackend, drafter_obstacle
from sglang_ddtree.attention.triton_plain import PlainTritonBackend
from sglang_ddtree.attention.triton_tree import TritonTreeBackend
from sglang_ddtree.compat import hooks, requests
from sglang_ddtree.compat.cpu.backend import CpuAttnBackend
from sglang_ddtree.compat.installed import seams
from sglang_ddtree.plugin import BACKEND
from sglang_ddtree.speculation.governor.arguments import is_governed

logger = logging.getLogger(__name__)

# What runs where, for /server_info.
_paths: dict[str, dict[str, str]] = {}


def create_backend(runner: Any) -> DDTreeAttnBackend | PlainTritonBackend:
    _install_hooks(runner)
    backend = _backend_class(runner)(runner)
    role = "drafter" if runner.is_draft_worker else "target"
    if role not in _paths:
        _paths[role] = backend.describe()
        logger.info("ddtree: %s attention: %s", role, _paths[role])
        if role == "target" and is_governed(runner.server_args):
            from sglang_ddtree.speculation.governor import governor

            governor.install_hooks(backend)
    return backend


def _backend_class(runner: Any) -> type[DDTreeAttnBackend | PlainTritonBackend]:
    if runner.device == "cpu":
        return CpuAttnBackend
    if support.kernel_obstacle(runner.model_config) is None:
        return DDTreeAttnBackend
    if not runner.is_draft_worker:  # without DDTREE, the arguments have handed it to Triton
        return TritonTreeBackend
    if obstacle := drafter_obstacle(runner):
        logger.warning("ddtree: the drafter has %s, so its keys are not split.", obstacle)
        return PlainTritonBackend
    return GqaDrafterBackend


def _install_hooks(runner: Any) -> None:
    AttentionBackendRegistry.register(BACKEND, _choose_mla_method)
    if BACKEND not in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(BACKEND)
    hooks.wrap(
        "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend", _add_draft_backend
    )
    hooks.show_in_server_info("attention", lambda: _paths)
    requests.install_hooks()
    seams.free_grammar_masks()


def _choose_mla_method(attention: Any, batch: Any) -> Any:
    return seams.backend_for(batch).choose_mla_method(attention, batch)


def _add_draft_backend(
    original: Callable[..., Any],
    factory: Any,
    field: str,
    creators: dict[str, Callable[[], tuple[str, Any]]],
    error_template: str,
    stamps_children: bool = False,
) -> Any:
    """EAGLE looks its draft backends up in local tables. Only the multi-step one has children."""
    runner, topk, steps = factory.draft_model_runner, factory.topk, factory.speculative_num_steps

    def create() -> tuple[str, Any]:
        backend_class = _backend_class(runner)
        if not stamps_children:
            return BACKEND, backend_class(runner)
        # Only SGLang's own steps keep a few first tokens beside a window.
        streams = backend_class is GqaDrafterBackend and any(resolve_draft_decode_window(runner))
        if issubclass(backend_class, DDTreeAttnBackend) and not streams:
            return BACKEND, DraftStepsBackend(backend_class, runner, topk, steps)
        return "triton", TritonMultiStepDraftBackend(runner, topk, steps)

    return original(factory, field, {**creators, BACKEND: create}, error_template, stamps_children)
