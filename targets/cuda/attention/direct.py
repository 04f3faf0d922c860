"""A few queries, as in a decoder's step. The time is that of reading the keys and values, so all threads share that."""

import math
import operator

from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.formulas import exp_of_negative, fma, number
from bridge.targets.cuda.device.grid import int32
from bridge.targets.cuda.device.row_groups import row_groups
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.cuda.product.algorithms import left_matrix, right_matrix
from bridge.targets.kernel.code import Expr
from bridge.targets.kernel.patterns import half_of
from bridge.targets.kernel.writer import Span

_SECTOR = 8
"""The float32 columns that make one access of the card's memory."""


class _Sum:
    """Sums of one product's elements, taken one by one."""

    def __init__(self, writer: CudaWriter, product: Node, count: int) -> None:
        self.half, self.is_integer = half_of(product), product.dtype == "int32"
        self.totals = writer.code.filled(count, int32(0) if self.is_integer else number(0), "totals")
        names = ("lhs_zero_point", "rhs_zero_point") if self.is_integer else ()
        self.zeros = [writer.scalar(getattr(product.qnn, name), "int32") for name in names]

    def add(self, at: Expr, left: Expr, right: Expr) -> None:
        if self.is_integer:
            self.totals[at] = self.totals[at] + (left - self.zeros[0]) * (right - self.zeros[1])
        else:
            left, right = (ptx.widen(self.half, side) if self.half else side for side in (left, right))
            self.totals[at] = fma(left, right, self.totals[at])


def write_direct(writer: CudaWriter) -> None:
    code, (first, softmax, last) = writer.code, writer.group.chain
    assert first.anchor and last.anchor
    queries, keys = (
        left_matrix(writer, first.anchor, first.operands[0]),
        right_matrix(writer, first.anchor, first.operands[1]),
    )
    values = right_matrix(writer, last.anchor, last.operands[1], is_turned=False)
    (batches, rows, depth), (_, length, width) = queries.shape, values.shape
    shape = (batches, rows, length)
    scores = code.scratch(math.prod(shape), "float32", "scores")

    with row_groups(code, math.prod(shape), depth, vector_count(depth, queries.dtype)) as group:
        batch, row, key = code.digits(group.row, *shape)
        score = _Sum(writer, first.anchor, 1)
        with group.runs() as (_, k):
            left = writer.read(queries.term, Span(queries.shape, (batch, row, k), group.run))
            right = writer.read(keys.term, Span(keys.shape, (batch, key, k), group.run))
            with code.unrolled(group.run) as i:
                score.add(0, left(i), right(i))
        total = group.combine(score.totals[0], operator.add)
        with code.when(group.is_leader):
            scores[group.row] = writer.read(
                softmax.operands[0], Span(shape, (batch, row, key)), lambda i: total
            )(0)

    count = min(vector_count(width, "uint8"), _SECTOR)
    with row_groups(code, batches * rows * (width // count), length, 1, wide=True) as group:
        batch, row, run = code.digits(group.row, batches, rows, width // count)
        own, running = (
            scores + code.let((batch * rows + row) * length),
            code.filled(1, number(-math.inf), "running"),
        )
        with group.runs() as (_, key):
            running[0] = tirx.Max(running[0], own[key])
        peak = group.combine(running[0], tirx.Max)
        running[0] = number(0)
        with group.runs() as (_, key):
            running[0] = running[0] + exp_of_negative(own[key] - peak)
        inverse, mixed = (
            code.let(number(1) / group.combine(running[0], operator.add)),
            _Sum(writer, last.anchor, count),
        )
        with group.runs() as (_, key):
            share = code.let(exp_of_negative(own[key] - peak) * inverse)
            weight = writer.read(last.operands[0], Span(shape, (batch, row, key)), lambda i: share)(0)
            right = writer.read(values.term, Span(values.shape, (batch, key, run * count), count))
            with code.unrolled(count) as i:
                mixed.add(i, weight, right(i))
        for i in range(count):
            mixed.totals[i] = group.combine(mixed.totals[i], operator.add)
        writer.emit(
            Span((batches, rows, width), (batch, row, run * count), count),
            mixed.totals.__getitem__,
            group.is_leader,
        )
