"""A recurrent layer. The host loops over the steps, with two launches for each of the cell's products.

The first copies the product's source, quantized by its own range if the weights are codes. In the second, a row group
multiplies it by one unit's weights for every gate, and applies the cell's formulas.
"""

import operator

from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.cells import MOST_GATES, VARIABLES, Stage
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import fits_int8
from bridge.relay_ops.qnn.recurrence import QUANTIZE_STATE
from bridge.targets.cuda.device import runs
from bridge.targets.cuda.device.formulas import fma, lower_formula, number
from bridge.targets.cuda.device.grid import Pointer, int32
from bridge.targets.cuda.device.row_groups import row_groups
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.cuda.kernels.normalize import range_of
from bridge.targets.kernel.code import Expr, Index
from bridge.targets.kernel.writer import Span


def write_recurrence(writer: CudaWriter, anchor: Node) -> str:
    kernel = _Recurrence(writer, anchor)
    kernel.write()
    return f"{kernel.op.kind.replace('_', ' ')} loop in {kernel.weights.dtype}"


class _Recurrence:
    def __init__(self, writer: CudaWriter, anchor: Node) -> None:
        assert isinstance(anchor.qnn, qnn.Recurrence)
        self.writer, self.code, self.op, self.shape = writer, writer.code, anchor.qnn, anchor.shape
        self.steps, (_, self.rows, self.units) = anchor.inputs[0].shape[0], anchor.shape
        weights, self.bias = self.op.centered_weights(anchor.inputs[2].data), anchor.inputs[3].data
        self.is_quantized, self.size = weights.dtype != "float32", self.rows * self.units
        self.weights = weights.astype("int8") if self.is_quantized and fits_int8(weights) else weights
        self.values = self.code.scratch(len(VARIABLES) * self.size, "float32", "values")
        self.source = self.code.scratch(self.size, "int16" if self.is_quantized else "float32", "source")
        self.scale = self.code.scratch(1, "float32", "scale")

    def write(self) -> None:
        writer, code, shape = self.writer, self.code, (self.op.cell.states, self.rows, self.units)
        with code.parallel(len(VARIABLES), self.rows, self.units) as (at, row, unit):
            first = writer.read(
                writer.group.operands[1], Span(shape, (tirx.min(at, shape[0] - 1), row, unit))
            )
            self._value(at, row, unit)[0] = first(0)
        with code.loop(int32(self.steps).astype("int64"), "turn") as turn:
            count = int32(turn).astype("int32")
            step = code.let(int32(self.steps - 1) - count if self.op.is_reversed else count)
            for stage in self.op.cell.stages:
                self._stage_source(self._value(VARIABLES.index(stage.source), 0, 0))
                self._multiply(stage, step)
        with code.parallel(*shape) as (at, row, unit):
            writer.emit(
                Span(self.shape, (self.steps + at, row, unit)), self._value(at, row, unit).__getitem__
            )

    def _value(self, variable: Index, row: Index, unit: Index) -> Pointer:
        return self.values + ((variable * self.rows + row) * self.units + unit)

    def _stage_source(self, variable: Pointer) -> None:
        """Codes are stored less their zero point."""
        code = self.code
        if not self.is_quantized:
            with code.parallel(self.size) as (at,):
                self.source[at] = variable[at]
            return
        with row_groups(code, 1, self.size, 1, wide=True) as group:
            ends = range_of(group, lambda at: (variable + at).__getitem__)
            scale, zero = map(code.let, qnn.ChooseParams(0, self.op.high).from_range(*ends))
            formula = QUANTIZE_STATE.traced([qnn.Type((), "float32")] * 3)
            with group.runs() as (_, at):
                codes = lower_formula(code, formula, [variable[at], scale, zero], [], self.writer.constant)
                self.source[at] = codes - zero.astype("int32")
            with code.when(group.is_leader):
                self.scale[0] = scale

    def _multiply(self, stage: Stage, step: Expr) -> None:
        writer, code, units, run = self.writer, self.code, self.units, vector_count(self.units, "float32")
        weights = writer.constant(self.weights)
        with row_groups(code, self.size, units, run) as group:
            unit, row = code.digits(group.row, units, self.rows)
            sums = code.filled(MOST_GATES, int32(0) if self.is_quantized else number(0), "sums")
            with group.runs() as (_, k):
                left = runs.load(self.source + (row * units + k), self.source.dtype, run, run)
                for gate in stage.gates:
                    right = runs.load(weights + ((gate * units + unit) * units + k), weights.dtype, run, run)
                    with code.unrolled(run) as i:
                        a, b = (side(i).astype(sums.dtype) for side in (left, right))
                        sums[gate] = a * b + sums[gate] if self.is_quantized else fma(a, b, sums[gate])
            totals = {gate: group.combine(sums[gate], operator.add) for gate in stage.gates}
            with code.when(group.is_leader):
                self._assign(stage, step, row, unit, totals)

    def _assign(self, stage: Stage, step: Expr, row: Index, unit: Index, totals: dict[int, Expr]) -> None:
        writer, code, (gates, _, _, _, *lengths) = self.writer, self.code, self.writer.group.operands
        shape = (self.steps, self.rows, self.op.cell.gates, self.units)
        is_live = not lengths or step < writer.read(lengths[0], Span((self.rows,), (row,)))(0).astype("int64")
        with code.when(is_live):
            parts = [number(0)] * (2 * MOST_GATES)  # The formulas read only their own stage's.
            for gate, total in totals.items():
                column = gate * self.units + unit
                if self.is_quantized:
                    total = total.astype("float32") * writer.constant(self.op.scale)[column] * self.scale[0]
                parts[gate] = writer.read(gates, Span(shape, (step, row, gate, unit)))(0)
                parts[MOST_GATES + gate] = code.let(total + writer.constant(self.bias)[column])
            for name, formula in stage.assignments.items():
                operands = [*parts, *(self._value(at, row, unit)[0] for at in range(len(VARIABLES)))]
                self._value(VARIABLES.index(name), row, unit)[0] = lower_formula(
                    code, formula, operands, [], writer.constant
                )
        if "hidden" in stage.assignments:
            writer.emit(Span(self.shape, (step, row, unit)), self._value(0, row, unit).__getitem__)
