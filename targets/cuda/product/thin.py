"""Products with too few rows or columns to fill a tile. A row group shares each accumulator's depth."""

import operator

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import centered_weights, fits_int8
from bridge.targets.cuda.device.formulas import number
from bridge.targets.cuda.device.grid import int32
from bridge.targets.cuda.device.row_groups import row_groups
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.product.microkernel import dot
from bridge.targets.cuda.product.operands import Matrix, stored_piece
from bridge.targets.cuda.product.weights import prepare_weights
from bridge.targets.kernel.code import round_up
from bridge.targets.kernel.problems import Matmul, problem_of
from bridge.targets.kernel.terms import Term
from bridge.targets.kernel.writer import Span

_THIN = 4
_SHORTEST = 64


def is_thin(product: Node, lhs: Term) -> bool:
    dense = problem_of(product)
    if not isinstance(dense, Matmul) or not dense.has_weights or lhs.dtype == "int16" or dense.k < _SHORTEST:
        return False
    # A computed left side would be computed again for each column.
    if min(dense.m if stored_piece(lhs, dense.k) else dense.n, dense.n) > _THIN:
        return False
    return product.qnn is None or fits_int8(centered_weights(product))


def write_thin(writer: CudaWriter, product: Node) -> str:
    dense, weights = problem_of(product), prepare_weights(product, centered_weights(product)[None])
    assert isinstance(dense, Matmul)
    left = Matrix(writer, writer.group.operands[0], (1, dense.m, dense.k))
    code, size = writer.code, size_of(left.dtype)
    (right,) = weights.packed(writer, round_up(left.depth * size, left.piece))
    shape, words = (left.rows, right.rows), left.piece // 4
    with row_groups(code, left.rows * right.rows, right.depth, left.piece // size) as row_group:
        row, column = code.digits(row_group.row, *shape)
        accumulator = code.filled(1, number(0) if left.dtype == "float32" else int32(0), "accumulator")
        with row_group.runs() as (_, k):
            a, b = (code.array(words, "int32", name) for name in ("left", "right"))
            if left.is_stored:
                a.copy_from(left.locate(0, row, k)[0], left.piece)
            else:
                left.compute(a, 0, row, k)
            b.copy_from(right.locate(0, column, k)[0], left.piece)
            with code.unrolled(words) as i:
                accumulator[0] = dot((left.dtype, right.dtype), a[i], b[i], accumulator[0])
        value = row_group.combine(accumulator[0], operator.add)
        if weights.terms is not None:
            value += writer.constant(weights.terms)[column]
        writer.emit(Span(shape, (row, column)), lambda i: value, row_group.is_leader)
    return f"thin dense by {'fma' if left.dtype == 'float32' else 'dp4a'}"
