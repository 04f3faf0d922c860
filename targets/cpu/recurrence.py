"""A recurrent layer's loop over its steps, as one kernel.

for each step, and each of the cell's products:
    stage the product's source, quantized by its own range if the weights are codes
    for each chunk of units, split among the threads:
        multiply it by those units' weights for every gate
        apply the cell's formulas
"""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.cells import MOST_GATES, VARIABLES, Stage
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import fits_int8
from bridge.relay_ops.qnn.recurrence import QUANTIZE_STATE
from bridge.relay_ops.sizes import is_open
from bridge.targets.cpu.product.lhs.base import Lhs
from bridge.targets.cpu.product.microkernels.base import ByteDot, FloatDot, Microkernel, Run
from bridge.targets.cpu.product.microkernels.exact import for_bytes, for_int16
from bridge.targets.cpu.product.microkernels.long_products import pairs_fit
from bridge.targets.cpu.product.operands import DotWeights, Operand
from bridge.targets.cpu.product.panels import ConstantPanels
from bridge.targets.cpu.vector.chunks import Chunk, Uniform, Words
from bridge.targets.cpu.vector.expressions import cast, filled, fma, library_call, like, nan_to_zero, splat
from bridge.targets.cpu.vector.formulas import lower_formula
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.reduction import MAX_OF_NUMBERS, MIN_OF_NUMBERS, Running
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, index, round_up
from bridge.targets.kernel.terms import Load
from bridge.targets.kernel.writer import Span

_SMALL_CODES = 127
"""Up to this, no pair of bytes can saturate a dot that has no VNNI."""


def write_recurrence(writer: CpuWriter, anchor: Node) -> str:
    kernel = _Recurrence(writer, anchor)
    kernel.write()
    return f"{kernel.op.kind.replace('_', ' ')} loop in {kernel.dot.element}"


class _Recurrence(Lhs):
    """It is its own products' left side. Each row of a variable is padded with zeros to whole chunks."""

    def __init__(self, writer: CpuWriter, anchor: Node) -> None:
        assert isinstance(anchor.qnn, qnn.Recurrence)
        self.writer, self.code, self.isa, self.op = writer, writer.code, writer.isa, anchor.qnn
        self.shape, self.steps, (_, self.rows, self.units) = (
            anchor.shape,
            anchor.inputs[0].shape[0],
            anchor.shape,
        )
        self.weights, self.bias = self.op.centered_weights(anchor.inputs[2].data), anchor.inputs[3].data
        self.is_quantized = self.weights.dtype != "float32"
        self.kind: type[Microkernel] = FloatDot
        if self.is_quantized:
            self.weights = self.weights.astype("int8" if fits_int8(self.weights) else "int16")
            self.kind = for_int16(self.isa)
            if self.weights.dtype == "int8" and self.isa.has_exact_bytes:
                self.kind = for_bytes(self.isa, "uint8", pairs_fit(self.weights))[0]
            elif self.weights.dtype == "int8" and self.op.high <= _SMALL_CODES:
                self.kind = ByteDot
        self.dot, self.padded = self.kind.dot_for(self.isa), round_up(self.units, self.isa.width)
        self.words, self.pitch = ceil_div(self.units, self.dot.k_step), self.padded * self.dot.element_size
        # With few registers, only a narrow tile is tall enough for a batch.
        self.vectors = 2 if self.isa.registers <= 16 and not is_open(self.rows) and self.rows > 2 else 4

    def write(self) -> None:
        writer, code, states = self.writer, self.code, self.op.cell.states
        self.values = writer.scratch(4 * len(VARIABLES) * self.rows * self.padded)
        self.source = writer.scratch(self.rows * self.pitch)
        with code.loop(len(VARIABLES) * self.rows * self.padded // self.isa.lanes, "vector") as number:
            (self.values + number * self.isa.width).store(filled(0, "float32", self.isa.lanes))
        with code.loop(states, "state") as at, code.loop(self.rows, "row") as row:
            for span in writer.spans((states, self.rows, self.units), (at, row)):
                writer.evaluate(writer.group.operands[1], span).store(self._value(at, row, span.position[-1]))
        with code.loop(self.steps, "step") as turn:
            step = code.let(self.steps - 1 - turn if self.op.is_reversed else turn)
            for stage in self.op.cell.stages:
                self._write_stage(stage, step)
        with code.loop(states, "state") as at, code.loop(self.rows, "row") as row:
            for span in writer.spans(self.shape, (self.steps + at, row)):
                writer.emit(span, writer.staged(self._value(at, row, span.position[-1]), "float32", span))

    def _value(self, variable: Index, row: Index, unit: Index) -> Pointer:
        return self.values + 4 * ((variable * self.rows + row) * self.padded + unit)

    def _stage_source(self, variable: int) -> tuple[Expr, Expr]:
        """Returns the scale and the zero point. Codes keep the latter, which the sums of the weights take off."""
        writer, code, size = self.writer, self.code, self.rows * self.padded

        def chunks() -> Iterator[tuple[Index, Chunk]]:
            for span in writer.spans((size,), ()):
                yield (
                    span.position[0],
                    writer.staged(self._value(variable, 0, span.position[0]), "float32", span),
                )

        if not self.is_quantized:
            for at, chunk in chunks():
                chunk.store(self.source + 4 * at)
            return tirx.const(1, "float32"), tirx.const(0, "float32")
        ends = [Running(code, each, self.isa.lanes, False) for each in (MIN_OF_NUMBERS, MAX_OF_NUMBERS)]
        for _, chunk in chunks():
            numbers = chunk.lanes.map(nan_to_zero, chunk.vectors())
            for end in ends:
                end.add(chunk.lanes, numbers)
        least, most = (end.scalar() for end in ends)
        chosen = qnn.ChooseParams(0, self.op.high).from_range(
            tirx.Min(least, like(least, 0)), tirx.Max(most, like(most, 0))
        )
        scale, zero = (code.let(library_call(each)) for each in chosen)
        formula = QUANTIZE_STATE.traced([qnn.Type((), "float32")] * 3)
        as_bytes = Operand(writer, Load.whole(np.zeros(1, "uint8")), 0, self.dot.element)
        for at, chunk in chunks():
            codes = lower_formula(
                formula,
                [chunk, *(Uniform(chunk.lanes, "float32", each) for each in (scale, zero))],
                [],
                writer.constant,
            )
            codes = as_bytes.encode(codes) if self.dot.takes_bytes else Words(chunk.lanes, codes.ints())
            codes.store(self.source + at * self.dot.element_size)
        return scale, zero + float(as_bytes.zero_point) if as_bytes.zero_point else zero

    def _by_chunk(self, array: np.ndarray, stage: Stage) -> np.ndarray:
        """The rows of a stage's gates, in the order (chunk, gate, unit)."""
        gates = array.reshape(-1, self.units, *array.shape[1:])[stage.gates.start : stage.gates.stop]
        gates = np.pad(gates, [(0, 0), (0, self.padded - self.units), *[(0, 0)] * (array.ndim - 1)])
        chunks = gates.reshape(len(gates), -1, self.isa.width, *array.shape[1:]).swapaxes(0, 1)
        return chunks.reshape(-1, *array.shape[1:])

    def _write_stage(self, stage: Stage, step: Index) -> None:
        writer, code, isa, columns = self.writer, self.code, self.isa, len(stage.gates) * self.isa.width
        scale, zero = self._stage_source(VARIABLES.index(stage.source))
        weights = self._by_chunk(self.weights, stage)
        left = Operand(writer, Load.whole(np.zeros(1, self.dot.element)), 0, self.dot.element)
        panels = ConstantPanels(left, DotWeights(self.dot, weights), weights[None, :, None])
        panels.allocate(self.vectors)
        kernel, width = self.kind(self, panels, self.vectors, 2), self.vectors * isa.lanes
        bias, scales = (writer.constant(self._by_chunk(each, stage)) for each in (self.bias, self.op.scale))
        sums = writer.constant(weights.sum(1).astype("int32" if self.is_quantized else "float32"))

        def real(accumulators: Expr, column: Index) -> Expr:
            shift = (bias + 4 * column).load("float32", isa.lanes)
            if not self.is_quantized:
                return accumulators + shift
            term = (sums + 4 * column).load("int32", isa.lanes) * splat(cast("int32", zero), isa.lanes)
            scaled = cast("float32", accumulators - term) * (scales + 4 * column).load("float32", isa.lanes)
            return fma(scaled, splat(scale, isa.lanes), shift)

        with writer.threads(self.rows * len(weights) * self.words // isa.lanes):
            products = writer.scratch(4 * self.rows * columns)
            with writer.tasks(self.padded // isa.width) as (chunk,):
                with code.loop(columns // width, "panel") as panel:
                    column = code.let(chunk * columns + panel * width)
                    start = (panels.start + divide(column, width) * self.words * kernel.word_size).pinned()
                    for first, height in code.pieces(
                        self.rows, self.kind.most_rows(isa, self.vectors), "tile"
                    ):
                        blank = filled(0, self.dot.accumulator, isa.lanes)
                        tile = kernel.begin_tile([[blank] * self.vectors] * height)
                        rows = [(self.source + (first + i) * self.pitch).pinned() for i in range(height)]
                        kernel.multiply(tile, Run(rows, self.words, start, 0, start, 0))
                        results = kernel.end_tile(tile, height)
                        for i, number in np.ndindex(height, self.vectors):
                            place = products + 4 * (
                                (first + i) * columns + panel * width + number * isa.lanes
                            )
                            place.store(real(results[i][number], column + number * isa.lanes))
                with code.loop(self.rows, "row") as row:
                    for span in writer.span(self.shape, (step, row), chunk, isa.width):
                        self._assign(stage, span, products + 4 * row * columns)

    def _assign(self, stage: Stage, span: Span, products: Pointer) -> None:
        writer, (step, row, unit), (gates, _, _, _, *lengths) = (
            self.writer,
            span.position,
            self.writer.group.operands,
        )
        shape = (self.steps, self.rows, self.op.cell.gates, self.units)

        def variable(at: int) -> Chunk:
            return writer.staged(self._value(at, row, unit), "float32", span)

        is_live = lengths and index(step) < cast("int64", writer.element(lengths[0], (self.rows,), row))
        with self.code.when(is_live) if lengths else nullcontext():
            parts = [variable(0)] * (2 * MOST_GATES)  # The formulas read only their own stage's.
            for number, gate in enumerate(stage.gates):
                parts[gate] = writer.evaluate(gates, span.at(shape, step, row, gate, unit))
                parts[MOST_GATES + gate] = writer.staged(
                    products + 4 * number * self.isa.width, "float32", span
                )
            for name, formula in stage.assignments.items():
                operands = [*parts, *map(variable, range(len(VARIABLES)))]
                lower_formula(formula, operands, [], writer.constant).store(
                    self._value(VARIABLES.index(name), row, unit)
                )
        if "hidden" in stage.assignments:
            writer.emit(span, variable(0))
