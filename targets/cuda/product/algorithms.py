"""Set up the product kernel for each op that uses it."""

from collections.abc import Sequence

import numpy as np

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import centered_weights, input_zero_point, rhs_zero_point
from bridge.relay_ops.traits import Trait
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.product.depthwise import is_depthwise
from bridge.targets.cuda.product.driver import ProductKernel
from bridge.targets.cuda.product.operands import Image, Matrix, Source
from bridge.targets.cuda.product.tiling import ProductShape, Tiling
from bridge.targets.cuda.product.weights import Weights, prepare_weights
from bridge.targets.kernel.problems import Convolution, Matmul, over_batches, problem_of, view_of
from bridge.targets.kernel.terms import Load, Term

_Sides = tuple[Sequence[Source], Weights | Matrix]

_FEW_TILES = 256
"""The rows or columns up to which it is cheaper to compute an operand again for each tile than to store it."""


def product_reads(product: Node, position: int, operand: Term) -> bool:
    if product.has(Trait.CONVOLUTION):
        return isinstance(operand, Load) or not is_depthwise(product)
    return isinstance(operand, Load) or product.shape[-1 - position] <= _FEW_TILES


def write_product(writer: CudaWriter, product: Node, shape: ProductShape, tiling: Tiling) -> str:
    problem = problem_of(product)
    if isinstance(problem, Convolution):
        name, (left, right) = "convolution", _convolution(writer, product, problem)
    elif problem.has_weights:
        name, (left, right) = "dense", _dense(writer, product, problem)
    else:
        name, (left, right) = "matmul", _matmul(writer, product, problem)
    if isinstance(right, Weights):
        ProductKernel(writer, shape, tiling, left, right.packed(writer, tiling.depth), right).write()
    else:
        ProductKernel(writer, shape, tiling, left, [right], None).write()
    return f"{name} by {shape.dot}, {tiling.rows}x{tiling.columns}x{tiling.depth} tiles"


def _dense(writer: CudaWriter, product: Node, dense: Matmul) -> _Sides:
    term = writer.group.operands[0]
    digits = range(2 if term.dtype == "int16" else 1)
    left = [Matrix(writer, term, (1, dense.m, dense.k), digit=digit) for digit in digits]
    return left, prepare_weights(product, centered_weights(product)[None])


def _matmul(writer: CudaWriter, product: Node, matmul: Matmul) -> _Sides:
    (lhs, rhs), (left, right) = product.inputs, writer.group.operands
    rank, batches = len(rhs.shape), matmul.batches
    left = over_batches(product, left, lhs.shape)
    right = view_of(right, lambda layout: layout.permuted(rhs.shape, [*range(rank - 2), rank - 1, rank - 2]))
    if batches > 1:
        right = over_batches(product, right, (*rhs.shape[:-2], matmul.n, matmul.k))
    return (
        [Matrix(writer, left, (batches, matmul.m, matmul.k), input_zero_point(product))],
        Matrix(writer, right, (batches, matmul.n, matmul.k), rhs_zero_point(product)),
    )


def _convolution(writer: CudaWriter, product: Node, conv: Convolution) -> _Sides:
    image = Image(writer, writer.group.operands[0], conv, input_zero_point(product))
    by_tap = np.moveaxis(centered_weights(product), 1, -1)
    by_tap = np.pad(by_tap, [(0, 0)] * (by_tap.ndim - 1) + [(0, image.channels - by_tap.shape[-1])])
    return [image], prepare_weights(product, by_tap.reshape(conv.groups, -1, image.depth))
