"""Products with one column or one element of K, for which the usual tile would be mostly padding."""

import numpy as np

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import centered_weights, fits_int8, input_zero_point, zero_point_terms
from bridge.relay_ops.sizes import typical
from bridge.targets.cpu.product.algorithms import as_matrix, matrix_sizes
from bridge.targets.cpu.product.lhs.matrix import MatrixRows
from bridge.targets.cpu.product.operands import Operand
from bridge.targets.cpu.vector.chunks import Vectors
from bridge.targets.cpu.vector.expressions import cast, filled, splat, sum_each, widen
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, ceil_div, divide, least
from bridge.targets.kernel.problems import BlockMatmul, Matmul, problem_of
from bridge.targets.kernel.terms import Term
from bridge.targets.kernel.writer import Span

_FEWEST_ROWS = 32


def is_thin(product: Node, lhs: Term) -> bool:
    problem = problem_of(product)
    if isinstance(problem, BlockMatmul) or (isinstance(problem, Matmul) and not problem.has_weights):
        return False
    _, m, n, k = matrix_sizes(problem)
    return 1 in (n, k) and typical(m) >= _FEWEST_ROWS and as_matrix(problem, lhs) is not None


def write_thin(writer: CpuWriter, product: Node) -> str:
    problem = problem_of(product)
    (_, _, n, k), term = matrix_sizes(problem), as_matrix(problem, writer.group.operands[0])
    assert term is not None
    return (_write_outer if k == 1 else _write_column)(
        writer, product, term, centered_weights(product).reshape(n, k)
    )


def _write_outer(writer: CpuWriter, product: Node, term: Term, weights: np.ndarray) -> str:
    """Each result is one multiplication. Centered codes and weights are small enough to be exact in float32."""
    code, isa, columns = writer.code, writer.isa, len(weights)
    rows, is_wide = product.size // columns, product.inputs[0].dtype == "int16"
    dtype = "int32" if is_wide else "float32"
    factors, zero = writer.constant(weights.astype(dtype)), writer.scalar(input_zero_point(product), dtype)

    def centered(span: Span) -> list[Expr]:
        chunk, offset = writer.evaluate(term, span), splat(zero.load(dtype), isa.lanes)
        return chunk.lanes.map(
            lambda x: cast(dtype, x) - offset, chunk.ints() if product.qnn else chunk.vectors()
        )

    def emit(span: Span, left: list[Expr], right: list[Expr]) -> None:
        lanes = writer.lanes(span)
        writer.emit(
            span,
            Vectors(lanes, product.dtype, lanes.map(lambda a, b: cast(product.dtype, a * b), left, right)),
        )

    with writer.threads(4 * product.size // isa.lanes):
        values = writer.scratch(4 * isa.width)
        with writer.tasks(ceil_div(rows, isa.width)) as (block,):
            for span in writer.span((rows,), (), block, isa.width):
                left = centered(span)
                if columns == 1:
                    emit(span, left, [splat(factors.load(dtype), isa.lanes)] * len(left))
                    continue
                for number, vector in enumerate(left):
                    (values + number * isa.width).store(vector)
                with code.loop(
                    span.tail.live if span.tail else writer.opaque_count(span.count), "row"
                ) as row:
                    spread = code.let(splat((values + 4 * row).load(dtype), isa.lanes))
                    for piece in writer.spans((rows, columns), (span.position[0] + row,)):
                        right = writer.staged(factors + 4 * piece.position[1], dtype, piece).vectors()
                        emit(piece, [spread] * len(right), right)
    return "outer product"


def _write_column(writer: CpuWriter, product: Node, term: Term, weights: np.ndarray) -> str:
    """K lies along the lanes. The sums of a vector's worth of rows are then added across, all at once."""
    code, isa, count = writer.code, writer.isa, product.size
    is_bytes = isa.has_exact_bytes and product.inputs[0].dtype != "int16" and fits_int8(weights)
    dot = Dot(isa, "float32" if not product.qnn else isa.byte_element if is_bytes else "int16")
    left = Operand(writer, term, input_zero_point(product), dot.element)
    rows = MatrixRows(left, dot, (1, count, weights.shape[1]), None, must_copy=False)
    padded = np.pad(weights[0], (0, -weights.shape[1] % (isa.lanes * dot.k_step)))
    packed = writer.constant(padded.astype(dot.element.removeprefix("u")))
    start = writer.constant(
        zero_point_terms(weights, left.zero_point) if product.qnn else np.zeros(1, "float32")
    )
    with writer.threads(count * (ceil_div(rows.words, isa.lanes) + 2)):
        rows.reserve(isa.width)
        sums = writer.scratch(4 * isa.width)
        with writer.tasks(ceil_div(count, isa.width)) as (block,):
            first = code.let(block * isa.width)
            height = code.let(least(count - first, isa.width))
            rows.stage_rows(0, first, height)
            with code.loop(divide(height + (isa.lanes - 1), isa.lanes), "vector") as number:
                taken = [code.let(least(first + number * isa.lanes + i, count - 1)) for i in range(isa.lanes)]
                starts = rows.tile(0, first, number, taken).starts
                totals = [code.register(filled(0, dot.accumulator, isa.lanes)) for _ in starts]
                for word, words in code.pieces(rows.words, isa.lanes, "word"):
                    right = (packed + 4 * word).load(dot.accumulator, isa.lanes)
                    for total, row in zip(totals, starts, strict=True):
                        vector = widen((row + 4 * word).load(dot.accumulator, words), isa.lanes)
                        total.set(dot.accumulate(total.value, vector, right))
                across = sum_each(code, [code.let(total.value) for total in totals])
                (sums + number * isa.width).store(across + splat(start.load(dot.accumulator), isa.lanes))
            for span in writer.span((count,), (), block, isa.width):
                writer.emit(span, writer.staged(sums + 4 * (span.position[0] - first), dot.accumulator, span))
    return f"one column in {dot.element}"
