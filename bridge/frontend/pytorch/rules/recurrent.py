"""Recurrent layers and cells, float or dynamically quantized."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.frontend.pytorch.loops import RECURRENCE, next_state
from bridge.frontend.pytorch.refusals import DeclinedError
from bridge.frontend.pytorch.rules.registry import record, rule
from bridge.frontend.pytorch.tape import unrecorded
from bridge.frontend.pytorch.unpacking import quantized, unpack


class _Weights(NamedTuple):
    of_input: Callable[[Tensor], Tensor]
    of_hidden: Tensor
    bias: Tensor | None
    scale: Any = 1.0
    zero_point: Any = 0
    high: int = 255


def _layers(
    kind: str, x: Tensor, initial: list[Tensor], weights: list[_Weights], *options: Any
) -> tuple[Tensor, ...]:
    _has_biases, layers, dropout, training, bidirectional, batch_first = options
    if dropout and training and layers > 1:
        raise DeclinedError("draws random numbers; call eval() on the model")
    x, directions, finals = x.transpose(0, 1) if batch_first else x, 2 if bidirectional else 1, []
    steps = x.shape[0]
    for layer in range(layers):
        sequences = []
        for direction in range(directions):
            index = layer * directions + direction
            own, state = weights[index], torch.stack([part[index] for part in initial])
            rows = own.of_hidden.shape[0]
            bias = torch.zeros(rows, dtype=torch.float32) if own.bias is None else own.bias
            parameters = (
                torch.ones(rows, dtype=torch.float32) * own.scale,
                torch.zeros(rows, dtype=torch.int32) + own.zero_point,
            )
            result = record(
                RECURRENCE,
                own.of_input(x),
                state,
                own.of_hidden,
                bias,
                *parameters,
                kind,
                direction == 1,
                own.high,
            )
            sequences.append(result.narrow(0, 0, steps))
            finals.append(result.narrow(0, steps, len(initial)))
        x = torch.cat(sequences, -1)
    return x.transpose(0, 1) if batch_first else x, *torch.stack(finals, 1).unbind()


def _packed_weights(cell: Any) -> _Weights:
    kind, _biases, _scales, flags, (of_input, of_hidden) = cell._get_method("__getstate__")()
    if kind != "quantized_dynamic":
        raise DeclinedError("float16 weights are not supported; quantize to 8 bits")
    layer = unpack(of_hidden)
    # The op's rule checks unpacked weights against their kernel.
    quantized.linear_dynamic(
        torch.zeros(1, layer.weight.shape[1], dtype=torch.float32), of_hidden, any(flags)
    )
    high = 127 if any(flags) and layer.reduces_range else 255
    linear = partial(quantized.linear_dynamic, W_prepack=of_input, reduce_range=any(flags))
    codes, scale, zero_point = _parts(layer.weight)
    return _Weights(linear, codes, layer.bias, scale, zero_point, high)


@unrecorded
def _parts(weights: Tensor) -> tuple[Tensor, Any, Any]:
    if weights.qscheme() == torch.per_tensor_affine:
        return weights.int_repr(), weights.q_scale(), weights.q_zero_point()
    return (
        weights.int_repr(),
        weights.q_per_channel_scales().float(),
        weights.q_per_channel_zero_points().int(),
    )


def _float_weights(parameters: list[Tensor], has_biases: bool) -> list[_Weights]:
    size = 4 if has_biases else 2
    groups = ([*parameters[start : start + size], None, None] for start in range(0, len(parameters), size))
    return [
        _Weights(partial(F.linear, weight=group[0], bias=group[2]), group[1], group[3]) for group in groups
    ]


def _as_list(state: Tensor | list[Tensor]) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else state


def _register_layer(kind: str) -> None:
    def float_layer(x: Tensor, state: Any, parameters: list[Tensor], has_biases: bool, *options: Any) -> Any:
        state = _as_list(state)
        if state[0].shape[-1] != state[-1].shape[-1]:
            raise DeclinedError("proj_size is not supported")
        if x.dtype != torch.float32:
            if kind == "lstm":  # PyTorch unrolls the others, but sends this one to oneDNN.
                raise DeclinedError(f"{x.dtype} is not supported; use float32")
            return NotImplemented
        return _layers(kind, x, state, _float_weights(parameters, has_biases), has_biases, *options)

    def quantized_layer(x: Tensor, state: Any, cells: list[Any], *options: Any, **_: Any) -> Any:
        return _layers(kind, x, _as_list(state), [_packed_weights(cell) for cell in cells], *options)

    @rule(f"quantized_{kind}_cell_dynamic", quantized, on_quantized=True)
    def cell(x: Tensor, state: Any, of_input: Any, of_hidden: Any, *_biases: Any) -> Any:
        state = _as_list(state)
        from_input, from_hidden = (
            quantized.linear_dynamic(*pair, True) for pair in ((x, of_input), (state[0], of_hidden))
        )
        state = next_state(kind, from_input, from_hidden, state)
        return state[0] if len(state) == 1 else tuple(state)

    rule(f"{kind}.input")(float_layer)
    if kind in ("lstm", "gru"):
        rule(f"quantized_{kind}.input")(quantized_layer)


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _register_layer(_kind)
