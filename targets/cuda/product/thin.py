"""Products with too few rows or columns to fill a tile. A team of threads shares each total's depth."""

import operator

from bridge.relay_ops.dtypes import size_of
from bridge.targets.cuda.device.formulas import number
from bridge.targets.cuda.device.grid import int32
from bridge.targets.cuda.device.row_groups import teams
from bridge.targets.cuda.product.microkernel import dot
from bridge.targets.cuda.product.operands import Matrix
from bridge.targets.cuda.product.weights import Weights
from bridge.targets.kernel.code import round_up
from bridge.targets.kernel.writer import Span

_THIN = 4
_SHORTEST = 64


def is_thin(left: Matrix, weights: Weights) -> bool:
    """A computed left side would be computed again for each column."""
    columns = weights.digits[0].shape[1]
    is_plain = len(weights.digits) == 1 and weights.zero_points is None and left.term.dtype != "int16"
    return (
        is_plain
        and left.depth >= _SHORTEST
        and min(left.rows if left.is_stored else columns, columns) <= _THIN
    )


def write_thin(left: Matrix, weights: Weights) -> None:
    writer, code, size = left.writer, left.writer.code, size_of(left.dtype)
    (right,) = weights.packed(writer, round_up(left.depth * size, left.piece))
    shape, words = (left.rows, right.rows), left.piece // 4
    with teams(code, left.rows * right.rows, right.depth, left.piece // size) as team:
        row, column = code.digits(team.row, *shape)
        total = code.filled(1, number(0) if left.dtype == "float32" else int32(0), "total")
        with team.runs() as (_, k):
            a, b = (code.array(words, "int32", name) for name in ("left", "right"))
            if left.is_stored:
                a.copy_from(left.locate(0, row, k)[0], left.piece)
            else:
                left.compute(a, 0, row, k)
            b.copy_from(right.locate(0, column, k)[0], left.piece)
            with code.unrolled(words) as i:
                total[0] = dot((left.dtype, right.dtype), a[i], b[i], total[0])
        value = team.combine(total[0], operator.add)
        if weights.terms is not None:
            value += writer.constant(weights.terms)[column]
        writer.emit(Span(shape, (row, column)), lambda i: value, team.is_leader)
