"""Set up the product kernel for each op that uses it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.product.depthwise import is_depthwise, write_depthwise
from bridge.targets.cuda.product.driver import Product
from bridge.targets.cuda.product.operands import Image, Matrix, Source
from bridge.targets.cuda.product.thin import is_thin, write_thin
from bridge.targets.cuda.product.tiling import TENSOR_CORE_ARCH, ChooseTiling, ProductShape
from bridge.targets.cuda.product.weights import Weights, centered_weights, prepare_weights
from bridge.targets.kernel import patterns as anchors
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Load, Term, loads, viewed

_FEW_TILES = 256
"""The rows or columns up to which it is cheaper to compute an operand again for each tile than to store it."""


def is_conv(node: Node) -> bool:
    """Over two axes or three."""
    if node.op == "nn.conv3d":
        layouts = (node.attrs.data_layout, node.attrs.kernel_layout)
        return (
            layouts == ("NDHWC", "OIDHW") and node.inputs[0].dtype == "float32" and node.inputs[1].is_constant
        )
    is_integer = isinstance(node.qnn, qnn.Conv3d) and node.qnn.channels_last and node.inputs[1].is_constant
    return is_integer or anchors.is_conv(node)


def product_reads(anchor: Node, position: int, operand: Term) -> bool:
    if not all(each.layout.split(anchor.inputs[position].shape) is not None for each in loads(operand)):
        return False
    if is_conv(anchor):
        return isinstance(operand, Load) or not is_depthwise(anchor)
    return isinstance(operand, Load) or anchor.shape[-1 - position] <= _FEW_TILES


def _view(term: Term, view: Callable[[Layout], Layout | None]) -> Term:
    found = viewed(term, view)
    assert found is not None, "product_reads admits only operands that split along their axes"
    return found


def write_matmul(writer: CudaWriter, anchor: Node, arch: int, choose: ChooseTiling) -> str:
    (lhs, rhs), (left, right) = anchor.inputs, writer.group.operands
    depth, columns, zero_point = lhs.shape[-1], anchor.shape[-1], anchors.input_zero_point(anchor)
    if anchor.op != "qnn.batch_matmul" and rhs.is_constant and len(rhs.shape) == 2:
        weights = prepare_weights(anchor, centered_weights(anchor)[None])
        shape = (1, anchor.size // columns, depth)
        digits = [
            Matrix(writer, left, shape, digit=digit) for digit in range(2 if lhs.dtype == "int16" else 1)
        ]
        if is_thin(digits[0], weights):
            write_thin(digits[0], weights)
            return f"thin dense by {'fma' if lhs.dtype == 'float32' else 'dp4a'}"
        return "dense " + _write(writer, digits, weights, arch, choose)

    def over_batches(shape: tuple[int, ...], term: Term) -> Term:
        return _view(term, lambda layout: layout.broadcast(shape, (*anchor.shape[:-2], *shape[-2:])))

    batches, rows, rank = math.prod(anchor.shape[:-2]), anchor.shape[-2], len(rhs.shape)
    left = over_batches(lhs.shape, left)
    right = _view(right, lambda layout: layout.permuted(rhs.shape, [*range(rank - 2), rank - 1, rank - 2]))
    if math.prod(rhs.shape[:-2]) == 1:
        batches, rows = 1, batches * rows
    else:
        right = over_batches((*rhs.shape[:-2], columns, depth), right)
    right_zero = anchor.qnn.rhs_zero_point if isinstance(anchor.qnn, qnn.BatchMatmul) else 0
    sides = Matrix(writer, left, (batches, rows, depth), zero_point)
    return "matmul " + _write(
        writer, [sides], Matrix(writer, right, (batches, columns, depth), right_zero), arch, choose
    )


def write_conv(writer: CudaWriter, anchor: Node, arch: int, choose: ChooseTiling) -> str:
    if is_depthwise(anchor):
        return write_depthwise(writer, anchor)
    window, groups = anchors.geometry(anchor)
    term, zero_point = writer.group.operands[0], anchors.input_zero_point(anchor)
    image = Image(writer, term, anchor.inputs[0].shape, window, groups, zero_point)
    by_tap = np.moveaxis(centered_weights(anchor), 1, -1)
    by_tap = np.pad(by_tap, [(0, 0)] * (by_tap.ndim - 1) + [(0, image.channels - by_tap.shape[-1])])
    weights = prepare_weights(anchor, by_tap.reshape(groups, -1, image.depth))
    return "convolution " + _write(writer, [image], weights, arch, choose)


def _write(
    writer: CudaWriter, left: Sequence[Source], right: Weights | Matrix, arch: int, choose: ChooseTiling
) -> str:
    first = left[0]
    batches, columns, _ = right.digits[0].shape if isinstance(right, Weights) else right.shape
    dot = "fma" if first.dtype == "float32" else "mma" if arch >= TENSOR_CORE_ARCH else "dp4a"
    depth = first.depth * size_of(first.dtype)
    shape = ProductShape(arch, dot, batches, first.rows, columns, depth, first.piece)
    tiling = choose(shape)
    if isinstance(right, Weights):
        Product(writer, shape, tiling, left, right.packed(writer, tiling.depth), right).write()
    else:
        Product(writer, shape, tiling, left, [right], None).write()
    return f"by {dot}, {tiling.rows}x{tiling.columns}x{tiling.depth} tiles"
