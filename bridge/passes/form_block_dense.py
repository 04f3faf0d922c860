"""Matrix products become qnn.block_dense if their weights are in blocks, or their input is float.

So do those of narrow weights and an input that is quantized on the call, since qnn.dense holds a byte for each.
"""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.passes.operands import Rows, activations, dynamic_rows, matrix_weights
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import fits_nibbles
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.qnn.blocks import LONGEST_BLOCK
from bridge.relay_ops.quantization import Quantization

_GRANULE = 64
"""Blocks of our own choosing are a multiple of this, which every dot instruction divides."""


def form_block_dense(node: Node, builder: Builder) -> relax.Expr | None:
    weight = matrix_weights(node, builder)
    if weight is None or not node.inputs[1].size:
        return None
    data, codes, parameters = node.inputs[0], weight.codes, weight.parameters
    if (parameters.axis == 1) != bool(parameters.block_size):  # The scales change at each step of the sum.
        return None
    if parameters.bits <= 4 and not fits_nibbles(codes.data, parameters):  # The stated range is not kept to.
        parameters = replace(
            parameters, low=int(np.iinfo(codes.dtype).min), high=int(np.iinfo(codes.dtype).max)
        )
    static, given = activations(data), dynamic_rows(data)
    if not parameters.block_size and (static or (given and not given.block_size and parameters.bits > 4)):
        return None
    if static:
        rows = relax.op.reshape(static.codes.expr, (data.size // data.shape[-1], data.shape[-1]))
        scale, zero_point = static.parameters.scale, static.parameters.zero_point.astype("float32")
        given = Rows(rows, static.codes.dtype, qnn.constant(scale), qnn.constant(zero_point))
    if given and (size := _shared_block_size(parameters, given, codes.shape[1])):
        result = _on_codes(qnn.BlockDense(parameters.in_blocks(codes.shape, 1, size)), given, codes)
    else:
        kernel = parameters.in_blocks(codes.shape, 1, _block_size(parameters, codes.shape[1]))
        rows = relax.op.reshape(data.expr, (data.size // data.shape[-1], data.shape[-1]))
        result = qnn.BlockDense(kernel)(rows, codes.expr)
    return relax.op.reshape(result, node.shape)


def _block_size(parameters: Quantization, depth: int) -> int:
    """The weights' own, unless that is too long."""
    own = parameters.block_size or depth
    if own < depth:
        return next(size for size in range(LONGEST_BLOCK, 0, -1) if own % size == 0)
    if depth <= LONGEST_BLOCK:
        return depth
    count = -(-depth // LONGEST_BLOCK)
    return -(-depth // (count * _GRANULE)) * _GRANULE


def _shared_block_size(parameters: Quantization, given: Rows, depth: int) -> int | None:
    """A length within which both sides have one scale, so that the sum can be in integers."""
    if parameters.zero_point.dtype != "int32":
        return None
    if not given.block_size:
        return _block_size(parameters, depth)
    own = parameters.block_size or depth
    fits = given.block_size <= LONGEST_BLOCK and (own >= depth or own % given.block_size == 0)
    return given.block_size if fits else None


def _on_codes(dense: qnn.BlockDense, given: Rows, weight: Node) -> relax.Expr:
    if given.block_size:
        return dense(given.codes, weight.expr, given.scale)
    rows, zero_point = given.codes, given.zero_point
    if given.dtype == "uint8":
        rows = relax.op.astype(relax.op.bitwise_xor(rows, qnn.constant(np.uint8(128))), "int8")
        middle = qnn.constant(np.float32(128))
        zero_point = (
            relax.op.negative(middle) if zero_point is None else relax.op.subtract(zero_point, middle)
        )
    result = dense(rows, weight.expr)
    if zero_point is not None:
        # sum((a - z) * w) = sum(a * w) - z * sum(w), and the last is the product of a row of ones.
        sums = dense.reference(np.ones((1, weight.shape[1]), "int8"), weight.data)
        result = relax.op.subtract(result, relax.op.multiply(zero_point, qnn.constant(sums)))
    return relax.op.multiply(result, given.scale)
