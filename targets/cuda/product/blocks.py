"""A product whose weights are in blocks: equation (8) of docs/arithmetic.md, with a thread for each result."""

import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.formulas import fma, number
from bridge.targets.cuda.device.grid import int32
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.kernel.code import Expr, Index, divide, least, modulo
from bridge.targets.kernel.problems import BlockMatmul, problem_of
from bridge.targets.kernel.writer import Span


def write_blocks(writer: CudaWriter, product: Node) -> str:
    """Everything is stored with its columns last, so that neighbouring threads read neighbours."""
    problem, dense, code = problem_of(product), product.qnn, writer.code
    assert isinstance(problem, BlockMatmul) and isinstance(dense, qnn.BlockDense)
    (left, _, *own_scales), kernel, length = writer.group.operands, dense.kernel, problem.block_size
    codes, blocks = product.inputs[1].data.T, kernel.scale.shape[1]
    if problem.bits == 4:
        nibbles = np.pad((codes - codes.dtype.type(kernel.low)).view("uint8"), ((0, problem.k % 2), (0, 0)))
        codes = nibbles[::2] | nibbles[1::2] << 4
    weights, scales, zeros = map(
        writer.constant, (codes, kernel.scale.T, kernel.zero_point.T.astype("float32"))
    )

    def weight(k: Index, column: Index) -> Expr:
        if problem.bits == 8:
            return weights[k * problem.n + column].astype("float32")
        pair = weights[divide(k, 2) * problem.n + column].astype("int32")
        return ((pair >> int32(modulo(k, 2) * 4) & 15) + kernel.low).astype("float32")

    with code.parallel(problem.m, problem.n) as (row, column):
        result = code.filled(1, number(0), "result")
        with code.repeat(blocks, "block") as block:
            total, at = code.filled(1, number(0), "total"), code.let(block * problem.n + column)
            zero = code.let(zeros[at if kernel.zero_point.ndim else 0])
            count = (
                length if problem.k % length == 0 else least(int32(problem.k - block * length), int32(length))
            )
            with code.repeat(count, "k", unroll=4) as within:
                k = code.let(block * length + within)
                value = writer.read(left, Span((problem.m, problem.k), (row, k)))(0).astype("float32")
                total[0] = fma(value, ptx.scalar("sub.rn.f32", weight(k, column), zero), total[0])
            scale = scales[at]
            for term in own_scales:
                scale = ptx.scalar(
                    "mul.rn.f32", writer.read(term, Span((problem.m, blocks), (row, block)))(0), scale
                )
            result[0] = fma(total[0], scale, result[0])
        writer.emit(Span((problem.m, problem.n), (row, column)), lambda i: result[0])
    return f"dense by fma, {problem.bits}-bit weights in blocks of {length}"
