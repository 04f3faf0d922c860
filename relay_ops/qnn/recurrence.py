"""One direction of a recurrent layer, as one op however many steps it has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tvm import te, tirx

from bridge.relay_ops.cells import CELLS, MOST_GATES, VARIABLES, Cell, Stage
from bridge.relay_ops.qnn.accumulation import exact_matmul
from bridge.relay_ops.qnn.base import QnnOp, Type, extents, register
from bridge.relay_ops.qnn.dynamic import ChooseParams, DynamicQuantize
from bridge.relay_ops.qnn.loops import by_loops, in_order, load, repeat, store
from bridge.relay_ops.scalar import in_numpy, step_in_tir

QUANTIZE_STATE = DynamicQuantize("uint8", 0, 255)


@register
@dataclass(frozen=True, eq=False)
class Recurrence(QnnOp):
    """Takes the input's part of the gates as (steps, batch, gates * units), the state as (states, batch, units),
    the weights and the bias of the state's part, and perhaps each sequence's length, past which its state stays.

    The result is (steps + states, batch, units): each step's hidden state, and then the last state.
    """

    name = "bridge.recurrence"
    kind: str
    """A key of `CELLS`."""
    is_reversed: bool
    scale: np.ndarray
    zero_point: np.ndarray
    """These two have an entry for each row of the weights, and apply if those are codes."""
    high: int = 255
    """Beside codes, each step quantizes its state to 0..high by equation (7) of docs/arithmetic.md."""

    @property
    def cell(self) -> Cell:
        return CELLS[self.kind]

    def result_type(self, gates: Type, state: Type, weights: Type, bias: Type, *lengths: Type) -> Type:
        (steps, batch, width), units = gates.shape, weights.shape[1]
        self.require(
            width == self.cell.gates * units == weights.shape[0] == bias.shape[0], "weights for each gate"
        )
        self.require(state.shape == (self.cell.states, batch, units), "a state for each sequence")
        self.require(gates.dtype == state.dtype == bias.dtype == "float32", "float32 values")
        return Type((steps + self.cell.states, batch, units), "float32")

    def centered_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights if weights.dtype == "float32" else (weights - self.zero_point[:, None]).astype("int16")

    def reference(
        self,
        gates: np.ndarray,
        state: np.ndarray,
        weights: np.ndarray,
        bias: np.ndarray,
        *lengths: np.ndarray,
    ) -> np.ndarray:
        (steps, batch, _), units, centered = gates.shape, weights.shape[1], self.centered_weights(weights)
        values, sequence = (
            [*state, *[state[0]] * (len(VARIABLES) - len(state))],
            np.empty((steps, batch, units), "f4"),
        )

        def by_gate(array: np.ndarray) -> list[np.ndarray]:
            return [array[:, gate * units :][:, :units] for gate in range(MOST_GATES)]

        for step in range(steps)[:: -1 if self.is_reversed else 1]:
            is_live = step < lengths[0][:, None] if lengths else True
            for stage in self.cell.stages:
                source = values[VARIABLES.index(stage.source)]
                if weights.dtype == "float32":
                    product = source @ weights.T
                else:
                    scale, zero = ChooseParams(0, self.high).reference(source)
                    codes = QUANTIZE_STATE.reference(source, scale, zero) - zero
                    product = exact_matmul(codes, centered.T).astype("float32") * self.scale * scale
                parts = [*by_gate(gates[step]), *by_gate(product + bias)]
                for name, formula in stage.assignments.items():
                    at = VARIABLES.index(name)
                    values[at] = np.where(is_live, in_numpy(formula, *parts, *values), values[at])
            sequence[step] = values[0]
        return np.concatenate([sequence, values[: len(state)]])

    def constants(self) -> list[np.ndarray]:
        return [self.scale, self.zero_point]

    def lower(self, *tensors: te.Tensor) -> te.Tensor:
        kind = self.result_type(*(Type(extents(each), str(each.dtype)) for each in tensors[:-2]))
        _, batch, units = kind.shape
        shapes = [(len(VARIABLES), batch, units), (MOST_GATES * units,), (batch, units), (2,)]
        spare = [Type(shape, "float32") for shape in shapes]
        return by_loops(lambda *buffers: _Loops(self, kind, *buffers).write(), tensors, kind, *spare)


class _Loops:
    def __init__(self, op: Recurrence, kind: Type, *buffers: tirx.Var) -> None:
        self.op, self.steps, self.batch, self.units = op, kind.shape[0] - op.cell.states, *kind.shape[1:]
        self.gates, self.state, self.weights, self.bias, *self.lengths, self.scale, self.zero_point = buffers[
            :-5
        ]
        self.result, self.values, self.product, self.source, self.range = buffers[-5:]
        self.is_quantized = str(self.weights.dtype) != "float32"

    def write(self) -> tirx.Stmt:
        states = range(self.op.cell.states)
        return in_order(
            [
                *(
                    self._copy(self.values, at, self.state, at if at in states else 0)
                    for at in range(len(VARIABLES))
                ),
                repeat(self.steps, self._step),
                *(self._copy(self.result, self.steps + at, self.values, at) for at in states),
            ]
        )

    def _each(self, body: Callable[[tirx.Var, tirx.Var], tirx.Stmt | list[tirx.Stmt]]) -> tirx.Stmt:
        return repeat(self.batch, lambda row: repeat(self.units, lambda unit: body(row, unit)))

    def _copy(self, target: tirx.Var, to: Any, source: tirx.Var, at: Any) -> tirx.Stmt:
        return self._each(lambda row, unit: store(target, (to, row, unit), load(source, at, row, unit)))

    def _step(self, turn: tirx.Var) -> list[tirx.Stmt]:
        step = (self.steps - 1) - turn if self.op.is_reversed else turn
        statements = []
        for stage in self.op.cell.stages:
            statements += self._stage_source(VARIABLES.index(stage.source))
            statements.append(repeat(self.batch, partial(self._row, stage, step)))
        return [*statements, self._copy(self.result, step, self.values, 0)]

    def _stage_source(self, at: int) -> list[tirx.Stmt]:
        """A copy of a variable: as it is, or as codes less their zero point. `range` has its least and greatest."""
        if not self.is_quantized:
            return [
                self._each(
                    lambda row, unit: store(self.source, (row, unit), load(self.values, at, row, unit))
                )
            ]

        def widen(row: tirx.Var, unit: tirx.Var) -> list[tirx.Stmt]:
            value, least, most = load(self.values, at, row, unit), load(self.range, 0), load(self.range, 1)
            ends = (tirx.Select(value < least, value, least), tirx.Select(value > most, value, most))
            return [store(self.range, (end,), new) for end, new in enumerate(ends)]

        def quantize(row: tirx.Var, unit: tirx.Var) -> tirx.Stmt:
            operands = [load(self.values, at, row, unit), *self._parameters()]
            code = QUANTIZE_STATE.traced([Type((), "float32")] * 3).evaluate(operands, [], step_in_tir)
            return store(self.source, (row, unit), code.astype("float32") - operands[2])

        zeros = [store(self.range, (end,), tirx.const(0, "float32")) for end in (0, 1)]
        return [*zeros, self._each(widen), self._each(quantize)]

    def _parameters(self) -> tuple[tirx.Expr, tirx.Expr]:
        return ChooseParams(0, self.op.high).from_range(load(self.range, 0), load(self.range, 1))

    def _row(self, stage: Stage, step: tirx.Expr, row: tirx.Var) -> tirx.Stmt:
        def multiply(number: tirx.Var) -> list[tirx.Stmt]:
            column = stage.gates.start * self.units + number
            total, zero = load(self.product, column), load(self.zero_point, column).astype("float32")

            def add(k: tirx.Var) -> tirx.Stmt:
                weight = load(self.weights, column, k).astype("float32")
                term = load(self.source, row, k) * (weight - zero if self.is_quantized else weight)
                return store(self.product, (column,), total + term)

            real = total * load(self.scale, column) * self._parameters()[0] if self.is_quantized else total
            start = store(self.product, (column,), tirx.const(0, "float32"))
            return [
                start,
                repeat(self.units, add),
                store(self.product, (column,), real + load(self.bias, column)),
            ]

        def assign(unit: tirx.Var) -> list[tirx.Stmt]:
            columns = [gate * self.units + unit for gate in range(MOST_GATES)]
            operands = [
                *(load(self.gates, step, row, column) for column in columns),
                *(load(self.product, column) for column in columns),
                *(load(self.values, at, row, unit) for at in range(len(VARIABLES))),
            ]
            return [
                store(
                    self.values,
                    (VARIABLES.index(name), row, unit),
                    formula.evaluate(operands, [], step_in_tir),
                )
                for name, formula in stage.assignments.items()
            ]

        body = in_order([repeat(len(stage.gates) * self.units, multiply), repeat(self.units, assign)])
        return (
            tirx.IfThenElse(step < load(self.lengths[0], row).astype("int64"), body, None)
            if self.lengths
            else body
        )
