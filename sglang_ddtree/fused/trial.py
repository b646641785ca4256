"""Runs real layers at start-up, on a made-up step over the KV pool while that is empty."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from sglang.srt.distributed.parallel_state import graph_capture
from sglang.srt.environ import envs
from sglang.srt.layers.layer_boundary.adapters.attention import AttentionInputs, get_attn_tp_context
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode

from sglang_ddtree.attention.backend import DDTreeAttnBackend
from sglang_ddtree.ops import device
from sglang_ddtree.ops.timing import Replay

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.models.deepseek_v2 import DeepseekV2DecoderLayer

PREFIX_ROWS = 32  # of the pool, which the prefix reads over and over. The new tokens' follow.


class Trial:
    """One request's chain of `tokens`, after a prefix that gives every SM a split."""

    def __init__(self, runner: "ModelRunner", backend: DDTreeAttnBackend, tokens: int) -> None:
        self._runner, self._backend, where = runner, backend, backend.req_to_token.device
        self._rng = torch.Generator(where).manual_seed(tokens)
        self._new_rows = 1 + PREFIX_ROWS + torch.arange(tokens, device=where)
        prefix = device.sm_count(where) * device.tuning_of(where).partition_keys
        old_rows = 1 + torch.arange(prefix, device=where) % PREFIX_ROWS
        self._rows = torch.cat([old_rows, self._new_rows])[None].int()
        self._prefix_lens = torch.tensor([prefix], device=where)
        self._positions = 3 * self._new_rows
        slots = self._new_rows * backend.shard.size + backend.shard.rank
        unread = torch.zeros_like(slots)
        self._batch = ForwardBatch(ForwardMode.DECODE, tokens, unread, unread, unread, slots, 0)

    @contextlib.contextmanager
    def running(self, layers: list["DeepseekV2DecoderLayer"]) -> Iterator[None]:
        pools = [self._pool(layer)[: 1 + PREFIX_ROWS + len(self._new_rows)] for layer in layers]
        for pool in pools:
            pool[1:].copy_(self._draw(*pool[1:].shape))
        backend, tokens = self._backend, len(self._new_rows)
        backend.step = backend.plan_step(self._rows, self._prefix_lens, tokens, None)
        try:
            with forward_context(ForwardContext(self._runner.attn_backend)):
                yield
        finally:
            backend.step = None
            for pool in pools:
                pool.view(torch.uint8).zero_()

    def inputs(self) -> torch.Tensor:
        return self._draw(len(self._new_rows), self._runner.model_config.hidden_size)

    def attention(self, layer: "DeepseekV2DecoderLayer", x: torch.Tensor) -> list[torch.Tensor]:
        """The layer's output, and the latents that it has stored."""
        stored = self._pool(layer)[1 + PREFIX_ROWS :][: len(x)]
        stored.view(torch.uint8).zero_()
        return [self._attend(layer, x), stored.to(x.dtype, copy=True)]

    def mlp(self, layer: "DeepseekV2DecoderLayer", x: torch.Tensor) -> list[torch.Tensor]:
        with envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.override(False):  # it draws anew at each call
            return [layer.mlp(x.clone(), self._batch)]

    def microseconds_each(self, layers: list["DeepseekV2DecoderLayer"]) -> float:
        """Of whole layers but for their all-reduces, with SGLang's streams as in its graphs."""
        x = self.inputs()
        calls: list[Callable[[], object]] = [
            functools.partial(self._run_whole, layer, x.clone(), x.clone()) for layer in layers
        ]
        with model_capture_mode(), graph_capture():
            replay = Replay(calls)
        return replay.microseconds_each(min)  # another process on the card can only add

    def _run_whole(
        self, layer: "DeepseekV2DecoderLayer", x: torch.Tensor, residual: torch.Tensor
    ) -> None:
        x, residual = layer.input_layernorm(x, residual)
        layer.mlp(layer.post_attention_layernorm(self._attend(layer, x), residual)[0], self._batch)

    def _attend(self, layer: "DeepseekV2DecoderLayer", x: torch.Tensor) -> torch.Tensor:
        context, attention = get_attn_tp_context(), layer.self_attn
        context.set_attn_inputs(AttentionInputs(x, self._batch, attention.prepare_qkv_latent))
        out = attention(self._positions, x, self._batch, None)
        context.clear_attn_inputs()
        return out

    def _pool(self, layer: "DeepseekV2DecoderLayer") -> torch.Tensor:
        return self._backend.token_to_kv_pool.get_key_buffer(layer.layer_id).squeeze(1)

    def _draw(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._rng, device=self._rng.device).bfloat16()
