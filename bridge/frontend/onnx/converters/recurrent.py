"""LSTM, GRU and RNN, and ONNX Runtime's dynamically quantized LSTM."""

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.integer import dynamic_matmul
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.views import counting, filled
from bridge.relay_ops.ranges import Range, take_ranges
from bridge.relay_ops.sizes import Extent

op = relax.op
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
"""Where ONNX has each of our gates."""
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@converts("LSTM", "GRU", "RNN", f"{MICROSOFT}.DynamicQuantizeLSTM")
def _recurrent(ctx: NodeContext) -> Value:
    require(ctx[7] is None, "peepholes are not supported")
    require(ctx.dtype(0) == "float32", "it must compute in float32")
    layer = _Layer(ctx)
    directions = enumerate(_REVERSALS[ctx.attrs.text("direction", "forward")])
    results = [layer.one_direction(direction, is_reversed) for direction, is_reversed in directions]
    sequence, *states = (
        op.concat(list(parts), 0 if at else 1) for at, parts in enumerate(zip(*results, strict=True))
    )
    if layer.is_batch_first:
        return [
            op.permute_dims(sequence, [2, 0, 1, 3]),
            *(op.permute_dims(state, [1, 0, 2]) for state in states),
        ]
    return [sequence, *states]


class _Layer:
    def __init__(self, ctx: NodeContext) -> None:
        self.ctx, self.is_quantized = ctx, ctx.op_type not in _GATES
        self.name, self.is_batch_first = (
            "LSTM" if self.is_quantized else ctx.op_type,
            bool(ctx.attrs.get("layout")),
        )
        self.steps, self.batch, self.width = qnn.Type.of(self._time_first(0)).shape
        self.units = ctx.shape(2)[1 if self.is_quantized else 2]
        require(
            ctx.attrs.get("hidden_size", self.units) == self.units,
            "its hidden_size is not that of its weights",
        )
        self.order = (
            np.arange(len(_GATES[self.name]) * self.units)
            .reshape(-1, self.units)[[*_GATES[self.name]]]
            .ravel()
        )
        is_full = ctx[4] is None or (
            (known := ctx.known(4)) is not None and all(n == self.steps for n in known.tolist())
        )
        self.lengths = [] if is_full else [ctx.tensor(4)]

    def one_direction(self, direction: int, is_reversed: bool) -> list[relax.Expr]:
        """All the hidden states, and then each part of the last state, with an axis for the direction."""
        ctx, steps, batch, units = self.ctx, self.steps, self.batch, self.units
        biases = np.zeros((2, len(self.order)), "float32")
        if ctx[3] is not None:
            biases = ctx.constant(3, "bias")[direction].reshape(2, -1)[:, self.order]
        rows = ctx.emit(op.reshape(self._time_first(0), (steps * batch, self.width)))
        weights, scale, zero = self._weights(1, direction)
        if self.is_quantized:
            gates = dynamic_matmul(ctx, rows, weights.T, scale, zero.astype(weights.dtype), biases[0])
        else:
            gates = op.matmul(rows, ctx.emit(weights.T)) + ctx.emit(biases[0])
        weights, scale, zero = self._weights(2, direction)
        layer = qnn.Recurrence(self._kind(direction), is_reversed, scale, zero)
        initial = [
            filled((1, batch, units), np.float32(0))
            if ctx[at] is None
            else self._rows(self._time_first(at), direction, 1)
            for at in range(5, 5 + layer.cell.states)
        ]
        operands = (
            op.reshape(gates, (steps, batch, len(self.order))),
            op.concat(initial),
            weights,
            biases[1],
        )
        result = ctx.emit(layer(*map(ctx.emit, operands), *self.lengths))
        sequence, states = (
            self._rows(result, 0, steps),
            [self._rows(result, steps + at, 1) for at in range(len(initial))],
        )
        for lengths in self.lengths:  # As in ONNX Runtime, a sequence of no steps leaves a state of zeros.
            ends, zeros = ctx.emit(op.reshape(lengths, (1, batch, 1))), ctx.scalar(0)
            sequence = op.where(
                op.less(op.reshape(counting(steps, "int32"), (steps, 1, 1)), ends), sequence, zeros
            )
            states = [op.where(op.greater(ends, ctx.scalar(0, like=4)), state, zeros) for state in states]
        return [op.reshape(sequence, (steps, 1, batch, units)), *states]

    def _time_first(self, at: int) -> relax.Expr:
        tensor = self.ctx.tensor(at)
        return self.ctx.emit(op.permute_dims(tensor, [1, 0, 2])) if self.is_batch_first else tensor

    def _rows(self, tensor: relax.Expr, start: Extent, count: Extent) -> relax.Expr:
        return take_ranges(
            tensor, [Range(start, count), Range(0, self.batch), Range(0, self.units)], is_open=True
        )

    def _weights(self, at: int, direction: int) -> list[np.ndarray]:
        """With a row for each of our gates' units; and each row's scale and zero point."""
        weights, parameters = self.ctx.constant(at, "weights")[direction], [np.float32(1), np.int32(0)]
        if self.is_quantized:
            weights, parameters = (
                weights.T,
                [self.ctx.constant(6 + 2 * at + i, "scales")[direction] for i in (0, 1)],
            )
        scale, zero = (np.broadcast_to(each, len(self.order))[self.order] for each in parameters)
        return [weights[self.order], scale, zero.astype("int32")]

    def _kind(self, direction: int) -> str:
        usual = _ACTIVATIONS[self.name]
        names = [name.decode().lower() for name in self.ctx.attrs.get("activations", [])]
        names = names[direction * len(usual) :][: len(usual)] or usual
        is_known = names == usual or (self.name, names) == ("RNN", ["relu"])
        require(
            is_known,
            f"its activations are {', '.join(names)}; only the default ones and an RNN's Relu are supported",
        )
        if self.name == "GRU":
            return "gru" if self.ctx.attrs.get("linear_before_reset") else "gru_reset_first"
        return "lstm" if self.name == "LSTM" else f"rnn_{names[0]}"
