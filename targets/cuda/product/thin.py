"""Products with too few rows or columns to fill a tile. A row group shares each accumulator's depth."""

import operator

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import centered_weights, fits_int8
from bridge.relay_ops.sizes import Extent, is_open
from bridge.targets.cuda.device.row_groups import row_groups
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.product.microkernel import dot, zero_for
from bridge.targets.cuda.product.operands import Matrix, stored_piece
from bridge.targets.cuda.product.weights import Weights
from bridge.targets.kernel.code import round_up
from bridge.targets.kernel.patterns import half_of
from bridge.targets.kernel.problems import BlockMatmul, Matmul, problem_of
from bridge.targets.kernel.terms import Term
from bridge.targets.kernel.writer import Span

THIN = 4
_SHORTEST = 64


def thin_side(product: Node, lhs: Term) -> Extent | None:
    """An extent such that the product is thin if that is at most THIN. None if it never is."""
    dense = problem_of(product)
    if not isinstance(dense, Matmul) or not dense.has_weights or lhs.dtype == "int16":
        return None
    if isinstance(dense, BlockMatmul):
        found = dense.m
    elif dense.k < _SHORTEST or not (product.qnn is None or fits_int8(centered_weights(product))):
        return None
    else:  # A computed left side would be computed again for each column.
        found = dense.m if stored_piece(lhs, dense.k) and dense.n > THIN else dense.n
    return found if is_open(found) or found <= THIN else None


def write_thin(writer: CudaWriter, product: Node, left: Matrix, weights: Weights) -> None:
    code, size, (right,) = writer.code, size_of(left.dtype), weights.packed(writer)
    dtypes = (half, half) if (half := half_of(product)) else (left.dtype, right.dtype)
    (_, rows, depth), columns, words = left.shape, right.shape[1], left.piece // 4
    with row_groups(
        code, rows * columns, round_up(depth, left.piece // size), left.piece // size
    ) as row_group:
        # Neighbouring groups share the longer side's row, which is then read from memory once.
        if columns <= THIN:
            row, column = code.digits(row_group.row, rows, columns)
        else:
            column, row = code.digits(row_group.row, columns, rows)
        accumulator = code.filled(1, zero_for(dtypes), "accumulator")
        with row_group.runs() as (_, k):
            a, b = (code.array(words, "int32", name) for name in ("left", "right"))
            left.fetch(a, 0, row, k, depth)
            b.copy_from(right.locate(0, column, k)[0], left.piece)
            with code.unrolled(words) as i:
                accumulator[0] = dot(dtypes, a[i], b[i], accumulator[0])
        value = row_group.combine(accumulator[0], operator.add)
        if weights.terms is not None:
            value += writer.constant(weights.terms)[column]
        writer.emit(Span((rows, columns), (row, column)), lambda i: value, row_group.is_leader)
