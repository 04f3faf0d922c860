"""LSTM and GRU layers, float or dynamically quantized, unrolled over their sequence."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.frontend.pytorch.refusals import DeclinedError
from bridge.frontend.pytorch.rules.registry import rule
from bridge.frontend.pytorch.unpacking import quantized

MAX_STEPS = 4096
"""Counted over all layers and directions. There is a limit because each step is compiled separately."""

Linear = Callable[[Tensor], Tensor]
Step = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]
"""Takes the gates computed from the input and from the hidden state, and the state. Returns the next state."""


class _Weights(NamedTuple):
    of_input: Linear
    of_hidden: Linear


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    input_parts, hidden_parts = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, update = (input_parts[0] + hidden_parts[0]).sigmoid(), (input_parts[1] + hidden_parts[1]).sigmoid()
    candidate = (input_parts[2] + reset * hidden_parts[2]).tanh()
    return [(state[0] - candidate) * update + candidate]


def _unroll(
    step: Step, x: Tensor, initial: list[Tensor], weights: list[_Weights], *options: Any
) -> tuple[Tensor, ...]:
    _has_biases, layers, _dropout, _training, bidirectional, batch_first = options
    x, directions, finals = x.transpose(0, 1) if batch_first else x, 2 if bidirectional else 1, []
    if len(x) * len(weights) > MAX_STEPS:
        raise DeclinedError(
            f"it unrolls to more than {MAX_STEPS} steps; import it for a part of the sequence"
        )
    for layer in range(layers):
        sequences = []
        for direction in range(directions):
            index, order = layer * directions + direction, slice(None, None, -1 if direction else 1)
            state, hidden = [tensor[index] for tensor in initial], []
            for gates in weights[index].of_input(x).unbind()[order]:
                state = step(gates, weights[index].of_hidden(state[0]), state)
                hidden.append(state[0])
            sequences.append(torch.stack(hidden[order]))
            finals.append(state)
        x = torch.cat(sequences, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _packed_weights(cell: Any) -> _Weights:
    kind, _biases, _scales, flags, packed = cell._get_method("__getstate__")()
    if kind != "quantized_dynamic":
        raise DeclinedError("float16 weights are not supported; quantize to 8 bits")
    return _Weights(
        *(partial(quantized.linear_dynamic, W_prepack=weights, reduce_range=any(flags)) for weights in packed)
    )


@rule("quantized_lstm.input")
def _quantized_lstm(x: Tensor, state: list[Tensor], cells: list[Any], *options: Any, **_: Any) -> Any:
    return _unroll(_lstm_step, x, state, [_packed_weights(cell) for cell in cells], *options)


@rule("quantized_gru.input")
def _quantized_gru(x: Tensor, hidden: Tensor, cells: list[Any], *options: Any) -> Any:
    return _unroll(_gru_step, x, [hidden], [_packed_weights(cell) for cell in cells], *options)


@rule("lstm.input")
def _lstm(x: Tensor, state: list[Tensor], parameters: list[Tensor], has_biases: bool, *options: Any) -> Any:
    """PyTorch decomposes the other float recurrent layers itself, but sends an LSTM to oneDNN."""
    if state[0].shape != state[1].shape:
        raise DeclinedError("proj_size is not supported")
    size, weights = 4 if has_biases else 2, []
    for start in range(0, len(parameters), size):
        group = [*parameters[start : start + size], None, None]
        weights.append(_Weights(*(partial(F.linear, weight=group[n], bias=group[n + 2]) for n in (0, 1))))
    return _unroll(_lstm_step, x, state, weights, has_biases, *options)


def _register_cell(kind: str, step: Step) -> None:
    @rule(f"quantized_{kind}_cell_dynamic", quantized, on_quantized=True)
    def cell(x: Tensor, state: Any, of_input: Any, of_hidden: Any, *_biases: Any) -> Any:
        state = [state] if isinstance(state, Tensor) else state
        state = step(
            quantized.linear_dynamic(x, of_input, True),
            quantized.linear_dynamic(state[0], of_hidden, True),
            state,
        )
        return state[0] if len(state) == 1 else tuple(state)


_register_cell("lstm", _lstm_step)
_register_cell("gru", _gru_step)
_register_cell("rnn_tanh", lambda a, b, _: [(a + b).tanh()])
_register_cell("rnn_relu", lambda a, b, _: [(a + b).relu()])
