"""Kernels that reduce along the last axis: softmax, layer norm, plain reductions, and dynamic ranges.

Each pass over a row ends in a long chain of dependent steps. Rows are therefore taken in blocks, one pass at
a time, so that the CPU can overlap the chains of neighbouring rows.
"""

import contextlib
import math
from collections.abc import Iterator

from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent, divides, is_open
from bridge.targets.cpu.kernels.elementwise import instructions
from bridge.targets.cpu.vector import functions
from bridge.targets.cpu.vector.chunks import Uniform, Vectors
from bridge.targets.cpu.vector.expressions import fma, intrinsic, library_call, nan_to_zero, splat
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.reduction import (
    BY_NAME,
    MAX_OF_NUMBERS,
    MIN_OF_NUMBERS,
    SUM,
    Reduction,
    Running,
)
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div, index, least, most, round_up
from bridge.targets.kernel.writer import Span

_BLOCK_SIZE = 2**14


def _running(writer: CpuWriter, reduction: Reduction, length: Extent) -> Running:
    return Running(writer.code, reduction, writer.isa.lanes, is_open(length))


def _as_float(length: Extent) -> Expr:
    return index(length).astype("float32")


def _emit_scalar(writer: CpuWriter, span: Span, value: Expr) -> None:
    writer.emit(span, Uniform(writer.lanes(span), "float32", writer.code.let(value)))


class _Block:
    """Some rows of the first operand, copied to scratch memory as floats, and two scalars for each."""

    def __init__(self, writer: CpuWriter, shape: tuple[Extent, Extent]) -> None:
        self.writer, self.shape = writer, shape
        self.pitch = 4 * round_up(shape[1], writer.isa.lanes)
        self.height = writer.code.let(most(least(least(_BLOCK_SIZE // self.pitch, 8), shape[0] // 2), 1))

    @contextlib.contextmanager
    def tasks(self, passes: int) -> Iterator[None]:
        """A parallel loop over the blocks, for code that reads each value `passes` times."""
        writer, rows = self.writer, self.shape[0]
        with writer.threads(instructions(writer, passes * math.prod(self.shape))):
            self._values, self._scalars = (
                writer.scratch(self.height * self.pitch),
                writer.scratch(8 * self.height),
            )
            with writer.tasks(ceil_div(rows, self.height)) as (block,):
                self._first = writer.code.let(block * self.height)
                is_even = isinstance(self.height, int) and divides(self.height, rows)
                self._count = self.height if is_even else least(rows - self._first, self.height)
                yield

    @contextlib.contextmanager
    def rows(self) -> Iterator[None]:
        with self.writer.code.loop(self._count, "row") as row:
            self._row: Index = row
            yield

    def spans(self) -> Iterator[Span]:
        return self.writer.spans(self.shape, (self._first + self._row,))

    def running(self, reduction: Reduction) -> Running:
        return _running(self.writer, reduction, self.shape[1])

    def scalar(self, number: int) -> Pointer:
        return self._scalars + (8 * self._row + 4 * number)

    def spread(self, number: int) -> Expr:
        return self.writer.code.let(splat(self.scalar(number).load("float32"), self.writer.isa.lanes))

    def _vector(self, span: Span, number: int) -> Pointer:
        return self._values + (
            self._row * self.pitch + 4 * span.position[-1] + number * self.writer.isa.width
        )

    def load(self, span: Span) -> list[Expr]:
        lanes = self.writer.isa.lanes
        return [self._vector(span, i).load("float32", lanes) for i in range(ceil_div(span.count, lanes))]

    def store(self, span: Span, vectors: list[Expr]) -> None:
        for number, vector in enumerate(vectors):
            self._vector(span, number).store(vector)

    def fill(self, reduction: Reduction) -> Expr:
        """Copy in the current row, and reduce it on the way."""
        running = self.running(reduction)
        for span in self.spans():
            chunk = self.writer.evaluate(self.writer.group.operands[0], span)
            vectors = chunk.vectors()
            self.store(span, vectors)
            running.add(chunk.lanes, vectors)
        return running.scalar()

    def emit(self, span: Span, vectors: list[Expr]) -> None:
        lanes = self.writer.lanes(span)
        self.writer.emit(span, Vectors(lanes, "float32", [lanes.code.let(vector) for vector in vectors]))


def write_softmax(writer: CpuWriter, anchor: Node) -> str:
    block = _Block(writer, (anchor.size // anchor.shape[-1], anchor.shape[-1]))
    is_log = anchor.op == "nn.log_softmax"
    with block.tasks(passes=4):
        with block.rows():
            block.scalar(0).store(block.fill(MAX_OF_NUMBERS))
        with block.rows():
            peak, total = block.spread(0), block.running(SUM)
            for span in block.spans():
                shifted = [writer.code.let(x - peak) for x in block.load(span)]
                powers = writer.lanes(span).at_once(functions.exp_of_negative, shifted)
                block.store(span, shifted if is_log else powers)
                total.add(writer.lanes(span), powers)
            block.scalar(1).store(library_call(tirx.log(total.scalar())) if is_log else 1.0 / total.scalar())
        with block.rows():
            norm = block.spread(1)
            for span in block.spans():
                block.emit(span, [x - norm if is_log else x * norm for x in block.load(span)])
    return "softmax"


def write_layer_norm(writer: CpuWriter, anchor: Node) -> str:
    length = anchor.inputs[1].size
    block = _Block(writer, (anchor.size // length, length))
    with block.tasks(passes=2):
        with block.rows():
            block.scalar(0).store(block.fill(SUM) / _as_float(length))
        with block.rows():
            mean, squares = block.spread(0), block.running(SUM)
            for span in block.spans():
                deviations = [writer.code.let(x - mean) for x in block.load(span)]
                squares.add(writer.lanes(span), [writer.code.let(x * x) for x in deviations])
            epsilon = writer.scalar(anchor.attrs.epsilon, "float32").load("float32")
            block.scalar(1).store(
                1.0 / intrinsic("float32", "sqrt", squares.scalar() / _as_float(length) + epsilon)
            )
        with block.rows():
            mean, inverse = block.spread(0), block.spread(1)
            for span in block.spans():
                channels = span.at((length,), span.position[-1])
                affine = (writer.evaluate(term, channels).vectors() for term in writer.group.operands[1:])
                columns = zip(block.load(span), *affine, strict=True)
                block.emit(span, [fma((x - mean) * inverse, gain, shift) for x, gain, shift in columns])
    return "layer norm"


def write_row_reduction(writer: CpuWriter, anchor: Node) -> str:
    shape = (anchor.size, anchor.inputs[0].size // anchor.size)
    with writer.threads(instructions(writer, math.prod(shape))), writer.tasks(shape[0]) as row:
        running = _running(writer, BY_NAME[anchor.op], shape[1])
        for span in writer.spans(shape, row):
            chunk = writer.evaluate(writer.group.operands[0], span)
            running.add(chunk.lanes, chunk.vectors())
        value = running.scalar() / _as_float(shape[1]) if anchor.op == "mean" else running.scalar()
        _emit_scalar(writer, Span(shape[:1], tuple(row)), value)
    return "row reduction"


def write_choose_params(writer: CpuWriter, anchor: Node) -> str:
    assert isinstance(anchor.qnn, qnn.ChooseParams)
    term, size = writer.group.operands[0], anchor.inputs[0].size
    extremes = [_running(writer, reducer, size) for reducer in (MIN_OF_NUMBERS, MAX_OF_NUMBERS)]
    for span in writer.spans((size,), ()):
        chunk = writer.evaluate(term, span)
        numbers = chunk.lanes.map(nan_to_zero, chunk.vectors())
        for running in extremes:
            running.add(chunk.lanes, numbers)
    zero = tirx.const(0, "float32")
    lowest, highest = tirx.Min(extremes[0].scalar(), zero), tirx.Max(extremes[1].scalar(), zero)
    for number, value in enumerate(anchor.qnn.from_range(lowest, highest)):
        _emit_scalar(writer, Span((2,), (number,)), library_call(value))
    return "range"
