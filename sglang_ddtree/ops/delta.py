"""Verifies trees in gated delta nets, with no state for each node. It is not public.

A pass leaves the states alone and notes its `Steps`; `commit` replays those of the accepted path.
Tokens come by request, as many for each. On a GPU nothing here waits for the device.
"""

import torch

from sglang_ddtree.ops import checks, delta_reference, device
from sglang_ddtree.ops.delta_reference import DeltaLayer, Paths, Steps

MAX_NODES = 65
KEY_DIM = 128
VALUE_TILE = 32


def allocate_steps(
    states: torch.Tensor, windows: torch.Tensor, tokens: int, dtype: torch.dtype
) -> Steps:
    """For states and windows by layer, and inputs of this dtype."""
    (layers, _, heads, dim, key_dim), channels = states.shape, windows.shape[2]
    key_heads = (channels - heads * dim) // (2 * key_dim)
    precise = torch.promote_types(dtype, torch.float32)
    shapes = (key_heads, key_dim), (heads, dim), (heads,)
    return Steps(
        states.new_zeros(layers, tokens, channels, dtype=dtype),
        *(states.new_zeros(layers, tokens, *shape, dtype=precise) for shape in shapes),
    )


def _check(inputs: torch.Tensor, slots: torch.Tensor, mask: torch.Tensor | None, room: int) -> None:
    nodes, rest = divmod(len(inputs), len(slots))
    if rest or not 1 <= nodes <= MAX_NODES or len(inputs) > room:
        raise ValueError(
            f"need 1 to {MAX_NODES} tokens for each request, and at most {room} in all; "
            f"got {len(inputs)} for {len(slots)}"
        )
    checks.expect_activations("inputs", inputs)
    checks.check_mask(mask, len(slots), nodes)


def convolve(
    layer: DeltaLayer,
    inputs: torch.Tensor,
    slots: torch.Tensor,
    mask: torch.Tensor | None,
    kept: torch.Tensor,
) -> torch.Tensor:
    """The short convolution and its SiLU of [tokens, C] inputs, along each node's ancestors.

    It copies the inputs to `kept`, for `shift`.
    """
    _check(inputs, slots, mask, len(kept))
    if not device.has_kernels(inputs):
        kept[: len(inputs)] = inputs
        return delta_reference.convolve(layer, inputs, slots, mask)
    out, bias = inputs.new_empty(inputs.shape), None if layer.bias is None else layer.bias.detach()
    model = layer.weights.detach().contiguous(), bias, layer.windows
    arguments = _by_row(inputs), *model, slots, mask, out, kept
    device.launch(inputs.device, device.DELTA, "convolve", *arguments)
    return out


def recur(
    layer: DeltaLayer,
    inputs: torch.Tensor,
    gates: tuple[torch.Tensor, torch.Tensor],
    slots: torch.Tensor,
    mask: torch.Tensor | None,
    steps: Steps,
) -> torch.Tensor:
    """The [tokens, H, V] outputs, from `convolve`'s result and the [tokens, H] gates a and b.

    A node whose row of the mask and whose inputs repeat the root's gets the root's outputs.
    """
    _check(inputs, slots, mask, len(steps.inputs))
    if not device.has_kernels(inputs):
        own = steps.at(slice(len(inputs)))
        return delta_reference.recur(layer, inputs, gates, slots, mask, own)
    _, heads, dim, key_dim = layer.states.shape
    if key_dim != KEY_DIM or dim % VALUE_TILE:
        raise ValueError(
            f"need keys of {KEY_DIM} and values in {VALUE_TILE}s, not {key_dim}, {dim}"
        )
    if not layer.states[0].is_contiguous():
        raise ValueError("each slot of states must be contiguous")
    out = inputs.new_empty(len(inputs), heads, dim)
    model = layer.a_log.detach(), layer.dt_bias.detach(), layer.states
    arguments = inputs.contiguous(), *map(_by_row, gates), *model, slots, mask, *steps[1:], out
    device.launch(inputs.device, device.DELTA, "recur", *arguments)
    return out


def _by_row(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def commit(states: torch.Tensor, windows: torch.Tensor, steps: Steps, paths: Paths) -> None:
    """Advances [layers, slots, H, V, K] states, and their windows, along the accepted paths."""
    if device.has_kernels(states):
        device.launch(states.device, device.DELTA, "commit", states, *steps[1:], *paths)
    else:
        delta_reference.commit(states, steps, paths)
    shift(windows, steps.inputs, paths)


def shift(windows: torch.Tensor, inputs: torch.Tensor, paths: Paths) -> None:
    """Advances [layers, slots, C, taps - 1] windows, by the inputs that `convolve` kept."""
    if device.has_kernels(windows):
        device.launch(windows.device, device.DELTA, "shift", windows, inputs, *paths)
    else:
        delta_reference.shift(windows, inputs, paths)
