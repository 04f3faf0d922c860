"""Linear and cubic resizing of images. A thread takes a run of one pixel's channels."""

import functools

from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device.formulas import fma
from bridge.targets.cuda.device.runs import Run
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.kernel.code import Expr, Index
from bridge.targets.kernel.interpolation import as_real, taps
from bridge.targets.kernel.writer import Span


def write_resize(writer: CudaWriter, anchor: Node) -> str:
    code, term = writer.code, writer.group.operands[0]
    source, result = (
        (a, b, c, d) if anchor.attrs.layout == "NHWC" else (a * b, c, d, 1)
        for a, b, c, d in (anchor.inputs[0].shape, anchor.shape)
    )
    count = vector_count(result[3], "float32")
    with code.parallel(*result[:3], result[3] // count) as (plane, y, x, run):
        (rows, down), (columns, across) = (
            taps(code, anchor, as_real(at), source[axis], result[axis], tirx.floor)
            for axis, at in ((1, y), (2, x))
        )
        # With a source of 2**24 pixels or more, a position in float32 can round past the last.
        rows, columns = (
            [tirx.min(at, source[axis] - 1) for at in line] for axis, line in ((1, rows), (2, columns))
        )
        lines = [
            _blend(
                across,
                [writer.read(term, Span(source, (plane, row, at, run * count), count)) for at in columns],
            )
            for row in rows
        ]
        writer.emit(Span(result, (plane, y, x, run * count), count), _blend(down, lines))
    return f"{anchor.attrs.method} resize"


def _blend(weights: list[Expr], values: list[Run]) -> Run:
    def element(i: Index) -> Expr:
        pairs = zip(weights[1:], values[1:], strict=True)
        return functools.reduce(
            lambda total, pair: fma(pair[0], pair[1](i), total), pairs, weights[0] * values[0](i)
        )

    return element
