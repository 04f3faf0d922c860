"""Kernels that reduce along the last axis: softmax, layer norm, plain reductions, and dynamic ranges."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent, is_open
from bridge.targets.cuda.device import runs
from bridge.targets.cuda.device.formulas import exp_of_negative, extreme, fma, held_as, number
from bridge.targets.cuda.device.grid import int32
from bridge.targets.cuda.device.row_groups import Combine, RowGroup, row_groups
from bridge.targets.cuda.device.runs import Run
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.kernel.code import Expr, Index, ceil_div
from bridge.targets.kernel.pooling import pooling_of
from bridge.targets.kernel.writer import Span

COMBINE: dict[str, tuple[Combine, float]] = {
    "sum": (operator.add, 0),
    "mean": (operator.add, 0),
    "max": (functools.partial(extreme, "Max"), -math.inf),
    "min": (functools.partial(extreme, "Min"), math.inf),
}
"""How each reduction takes in a value, and where it starts."""
_RANGE_SHARE = 2**14
"""The elements whose range one block finds."""


def starting(value: float, dtype: str) -> Expr:
    """An infinity stands for an integer type's extreme."""
    if "int" in dtype and value:
        value = int(np.iinfo(dtype).max if value > 0 else np.iinfo(dtype).min)
    return tirx.const(value, held_as(dtype))


class _Row:
    """A row group's row of the first operand. It stays in registers if it fits, else each pass reads it."""

    def __init__(self, writer: CudaWriter, row_group: RowGroup, rows: Extent) -> None:
        self.writer, self.code, self.row_group, self.shape = (
            writer,
            writer.code,
            row_group,
            (rows, row_group.length),
        )
        self._changes: list[Callable[[Expr], Expr]] = []
        self._held, self.dtype = None, writer.group.operands[0].dtype
        if row_group.is_unrolled:
            held = self.code.array(row_group.turns * row_group.run, held_as(self.dtype), "row")
            with self.runs() as (turn, _, values), self.code.unrolled(row_group.run) as i:
                held[turn * row_group.run + i] = values(i)
            self._held = held

    @contextmanager
    def runs(self) -> Iterator[tuple[Index, Span, Run]]:
        with self.row_group.runs() as (turn, start):
            span = Span(self.shape, (self.row_group.row, start), self.row_group.run)
            if self._held is not None:
                yield turn, span, (self._held + turn * self.row_group.run).__getitem__
            else:
                given = self.writer.read(self.writer.group.operands[0], span)
                yield (
                    turn,
                    span,
                    lambda i: functools.reduce(lambda x, change: change(x), self._changes, given(i)),
                )

    def change(self, function: Callable[[Expr], Expr]) -> None:
        self._changes.append(function)
        if self._held is not None:
            with self.runs() as (turn, _, values), self.code.unrolled(self.row_group.run) as i:
                self._held[turn * self.row_group.run + i] = function(values(i))

    def reduce(self, how: Combine, start: float = 0, of: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        running = self.code.filled(1, starting(start, self.dtype), "running")
        with self.runs() as (_, _, values), self.code.unrolled(self.row_group.run) as i:
            running[0] = how(running[0], of(self.code.let(values(i))))
        return self.row_group.combine(running[0], how)

    def mean(self, of: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        return self.code.let(
            self.reduce(operator.add, of=of) / int32(self.row_group.length).astype(self.dtype)
        )


@contextmanager
def _rows(writer: CudaWriter, rows: Extent, length: Extent) -> Iterator[_Row]:
    run = min(vector_count(length, writer.group.root.dtype), 8)
    with row_groups(writer.code, rows, length, run) as row_group:
        yield _Row(writer, row_group, rows)


def write_softmax(writer: CudaWriter, anchor: Node) -> str:
    with _rows(writer, anchor.size // anchor.shape[-1], anchor.shape[-1]) as row:
        peak = row.reduce(tirx.Max, -math.inf)
        row.change(lambda x: x - peak)
        if anchor.op == "nn.log_softmax":
            norm = writer.code.let(tirx.log(row.reduce(operator.add, of=exp_of_negative)))
            row.change(lambda x: x - norm)
        else:
            row.change(exp_of_negative)
            inverse = writer.code.let(number(1) / row.reduce(operator.add))
            row.change(lambda x: x * inverse)
        with row.runs() as (_, span, values):
            writer.emit(span, values, row.row_group.is_real)
    return "softmax"


def write_layer_norm(writer: CudaWriter, anchor: Node) -> str:
    length = anchor.inputs[1].size
    with _rows(writer, anchor.size // length, length) as row:
        mean = row.mean()
        row.change(lambda x: x - mean)
        variance = row.mean(of=lambda x: x * x) + writer.scalar(anchor.attrs.epsilon, "float32")
        inverse = writer.code.let(number(1) / tirx.sqrt(variance))
        with row.runs() as (_, span, values):
            channels = Span((length,), span.position[1:], span.count)
            gain, shift = (writer.read(term, channels) for term in writer.group.operands[1:])
            writer.emit(span, lambda i: fma(values(i) * inverse, gain(i), shift(i)), row.row_group.is_real)
    return "layer norm"


def write_row_reduction(writer: CudaWriter, anchor: Node) -> str:
    with _rows(writer, anchor.size, pooling_of(anchor).axes[0].size) as row:
        value = row.mean() if anchor.op == "mean" else row.reduce(*COMBINE[anchor.op])
        writer.emit(
            Span((anchor.size,), (row.row_group.row,)),
            lambda i: value.astype(anchor.dtype),
            row.row_group.is_leader,
        )
    return "row reduction"


def range_of(row_group: RowGroup, read: Callable[[Index], Run]) -> list[Expr]:
    """The least and the greatest of the row and 0. CUDA's min and max pass over NaN."""
    code = row_group.code
    ends = code.filled(2, number(0), "ends")
    with row_group.runs() as (_, start):
        values = read(start)
        with code.unrolled(row_group.run) as i:
            value = code.let(values(i))
            ends[0], ends[1] = tirx.Min(ends[0], value), tirx.Max(ends[1], value)
    return [row_group.combine(ends[0], tirx.Min), row_group.combine(ends[1], tirx.Max)]


def write_choose_params(writer: CudaWriter, anchor: Node) -> str:
    """Each block finds the range of its share, and one more launch joins them."""
    assert isinstance(anchor.qnn, qnn.ChooseParams)
    code, size = writer.code, anchor.inputs[0].size
    shares, run = ceil_div(size, _RANGE_SHARE), vector_count(size, "float32")
    ranges = code.scratch(2 * shares, "float32", "ranges")

    with row_groups(
        code, shares, _RANGE_SHARE if is_open(size) else min(size, _RANGE_SHARE), run
    ) as row_group:

        def share(start: Index) -> Run:
            position = tirx.min(int32(row_group.row * _RANGE_SHARE + start), int32(size - run))
            return writer.read(writer.group.operands[0], Span((size,), (position,), run))

        ends = range_of(row_group, share)
        runs.store(
            ranges + 2 * row_group.row,
            lambda i: tirx.Select(int32(i) < 1, *ends),
            "float32",
            2,
            row_group.is_leader,
        )
    with row_groups(code, 1, 2 * shares, 2) as row_group:
        ends = range_of(row_group, lambda start: (ranges + start).__getitem__)
        chosen = [code.let(value) for value in anchor.qnn.from_range(*ends)]
        writer.emit(Span((2,), (0,), 2), lambda i: tirx.Select(int32(i) < 1, *chosen), row_group.is_leader)
    return "range"
