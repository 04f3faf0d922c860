"""LSTM, float or dynamically quantized, unrolled over its steps."""

from collections.abc import Callable

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.integer import dynamic_matmul
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts

op = relax.op
MAX_STEPS = 1024
Product = Callable[[relax.Expr], relax.Expr]


def _product(ctx: NodeContext, weights_at: int, direction: int) -> Product:
    weights = ctx.constant(weights_at, "weights")[direction]
    if ctx.op_type == "LSTM":
        matrix = ctx.emit(weights.T)
        return lambda rows: op.matmul(rows, matrix)
    scale, zero = (np.asarray(ctx.constant(6 + 2 * weights_at + i, "scales")[direction]) for i in (0, 1))
    return lambda rows: dynamic_matmul(ctx, rows, weights, scale, zero, None)


def _part(ctx: NodeContext, data: relax.Expr, axis: int, start: int, length: int) -> relax.Expr:
    return ctx.emit(op.strided_slice(data, [axis], [start], [start + length]))


def _one_direction(ctx: NodeContext, direction: int, is_reversed: bool) -> list[relax.Expr]:
    """All the hidden states, the last one and the last cell, each with an axis for the direction."""
    (steps, batch, width), size = ctx.shape(0), ctx.attrs["hidden_size"]
    from_input = _product(ctx, 1, direction)(ctx.emit(op.reshape(ctx.tensor(0), (steps * batch, width))))
    if ctx[3] is not None:
        from_input = from_input + ctx.emit(ctx.constant(3, "bias")[direction].reshape(2, -1).sum(0))
    from_input, recurrence = ctx.emit(from_input), _product(ctx, 2, direction)
    hidden, cell = (
        ctx.emit(np.zeros((batch, size), ctx.dtype(0)))
        if ctx[at] is None
        else ctx.emit(op.reshape(_part(ctx, ctx.tensor(at), 0, direction, 1), (batch, size)))
        for at in (5, 6)
    )
    states = {}
    for step in range(steps)[:: -1 if is_reversed else 1]:
        gates = ctx.emit(_part(ctx, from_input, 0, step * batch, batch) + recurrence(hidden))
        input_gate, output_gate, forget_gate, candidate = (
            _part(ctx, gates, 1, i * size, size) for i in range(4)
        )
        cell = ctx.emit(op.sigmoid(forget_gate) * cell + op.sigmoid(input_gate) * op.tanh(candidate))
        hidden = states[step] = ctx.emit(op.sigmoid(output_gate) * op.tanh(cell))
    sequence = op.reshape(op.concat([states[step] for step in range(steps)]), (steps, 1, batch, size))
    return [sequence, op.expand_dims(hidden, 0), op.expand_dims(cell, 0)]


@converts("LSTM", f"{MICROSOFT}.DynamicQuantizeLSTM")
def _lstm(ctx: NodeContext) -> Value:
    steps = ctx.shape(0)[0]
    require(
        steps <= MAX_STEPS, f"it has {steps} steps, and at most {MAX_STEPS} are unrolled; feed it in pieces"
    )
    is_full = ctx[4] is None or (ctx.constant(4, "sequence lengths") == steps).all()
    require(is_full and ctx[7] is None, "shorter sequences and peepholes are not supported")
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions = enumerate(reversals[ctx.attrs.text("direction", "forward")])
    results = [_one_direction(ctx, direction, is_reversed) for direction, is_reversed in directions]
    return [op.concat(list(parts), axis) for axis, *parts in zip((1, 0, 0), *results, strict=True)]
