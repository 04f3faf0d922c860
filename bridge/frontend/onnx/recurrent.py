"""LSTM, float or dynamically quantized, unrolled over its steps."""

from collections.abc import Callable

import numpy as np
from tvm import relax

from bridge.frontend.onnx.integer import dynamic_matmul
from bridge.frontend.onnx.site import MICROSOFT, Site, Value, converts, require

op = relax.op
MAX_STEPS = 1024
Product = Callable[[relax.Expr], relax.Expr]


def _product(site: Site, weights_at: int, direction: int) -> Product:
    weights = site.constant(weights_at, "weights")[direction]
    if site.op_type == "LSTM":
        matrix = site.emit(weights.T)
        return lambda rows: op.matmul(rows, matrix)
    scale, zero = (np.asarray(site.constant(6 + 2 * weights_at + i, "scales")[direction]) for i in (0, 1))
    return lambda rows: dynamic_matmul(site, rows, weights, scale, zero, None)


def _part(site: Site, data: relax.Expr, axis: int, start: int, length: int) -> relax.Expr:
    return site.emit(op.strided_slice(data, [axis], [start], [start + length]))


def _one_direction(site: Site, direction: int, is_reversed: bool) -> list[relax.Expr]:
    """All the hidden states, the last one and the last cell, each with an axis for the direction."""
    (steps, batch, width), size = site.shape(0), site.attrs["hidden_size"]
    from_input = _product(site, 1, direction)(site.emit(op.reshape(site.tensor(0), (steps * batch, width))))
    if site[3] is not None:
        from_input = from_input + site.emit(site.constant(3, "bias")[direction].reshape(2, -1).sum(0))
    from_input, recurrence = site.emit(from_input), _product(site, 2, direction)
    hidden, cell = (
        site.emit(np.zeros((batch, size), site.dtype(0)))
        if site[at] is None
        else site.emit(op.reshape(_part(site, site.tensor(at), 0, direction, 1), (batch, size)))
        for at in (5, 6)
    )
    states = {}
    for step in range(steps)[:: -1 if is_reversed else 1]:
        gates = site.emit(_part(site, from_input, 0, step * batch, batch) + recurrence(hidden))
        enter, leave, keep, update = (_part(site, gates, 1, i * size, size) for i in range(4))
        cell = site.emit(op.sigmoid(keep) * cell + op.sigmoid(enter) * op.tanh(update))
        hidden = states[step] = site.emit(op.sigmoid(leave) * op.tanh(cell))
    sequence = op.reshape(op.concat([states[step] for step in range(steps)]), (steps, 1, batch, size))
    return [sequence, op.expand_dims(hidden, 0), op.expand_dims(cell, 0)]


@converts("LSTM", f"{MICROSOFT}.DynamicQuantizeLSTM")
def _lstm(site: Site) -> Value:
    steps = site.shape(0)[0]
    require(
        steps <= MAX_STEPS, f"it has {steps} steps, and at most {MAX_STEPS} are unrolled; feed it in pieces"
    )
    is_full = site[4] is None or (site.constant(4, "sequence lengths") == steps).all()
    require(is_full and site[7] is None, "shorter sequences and peepholes are not supported")
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    results = [
        _one_direction(site, *each) for each in enumerate(ways[site.attrs.text("direction", "forward")])
    ]
    return [op.concat(list(parts), axis) for axis, *parts in zip((1, 0, 0), *results, strict=True)]
