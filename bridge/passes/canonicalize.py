"""Give one spelling to things that sources write in several ways."""

import numpy as np
from tvm import relax

from bridge.passes.fold_constants import constant_value, scalar_value
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.views import repeated_pixels, slice_axis
from bridge.relay_ops.quantization import along
from bridge.relay_ops.sizes import is_open


def canonicalize(node: Node, builder: Builder) -> Node | relax.Expr | None:
    match node.op:
        case "astype" if node.dtype == node.inputs[0].dtype:
            return node.inputs[0]
        case "concat" if len(node.inputs) == 1 and node.inputs[0].is_tensor:
            return node.inputs[0]
        case "item" if node.inputs[0].op == "nn.batch_norm" and node.call.index == 0:
            return _batch_norm(node.inputs[0], builder)
        case "take" if node.inputs[1].is_constant and node.inputs[1].size == 1:
            return _take_one(node)
        case "stack" if node.inputs[0].is_tensor:
            axis = int(node.attrs.axis or 0) % len(node.shape)
            return relax.op.concat(
                [relax.op.expand_dims(operand.expr, axis) for operand in node.inputs], axis
            )
        case "power" if node.inputs[0].shape == node.shape:
            return _power(node.inputs[0].expr, scalar_value(node.inputs[1]))
        case "image.resize2d" if is_open(*node.shape):
            return repeated_pixels(node)  # TVM's loops would divide open sizes for each element.
        case "matmul":
            return _matmul(node)
    return None


def _batch_norm(norm: Node, builder: Builder) -> Node | None:
    data, attrs = norm.inputs[0], norm.attrs
    gamma, beta, mean, variance = map(constant_value, norm.inputs[1:])
    if attrs.training or gamma is None or beta is None or mean is None or variance is None:
        return None
    gain = (gamma if attrs.scale else 1) / np.sqrt(variance + np.float32(attrs.epsilon))
    shift = (beta if attrs.center else 0) - mean * gain
    rank = len(data.shape)
    times, plus = (
        qnn.constant(along(array.astype(data.dtype), attrs.axis % rank, rank)) for array in (gain, shift)
    )
    return builder.emit(relax.op.add(relax.op.multiply(data.expr, times), plus), norm.layer)


def _power(base: relax.Expr, exponent: np.ndarray | None) -> relax.Expr | None:
    if exponent == 2:
        return relax.op.multiply(base, base)
    if exponent == 3:
        return relax.op.multiply(relax.op.multiply(base, base), base)
    return relax.op.sqrt(base) if exponent == 0.5 else None


def _take_one(node: Node) -> relax.Expr | None:
    data, index = node.inputs[0], int(node.inputs[1].data.item())
    axis = int(node.attrs.axis or 0)
    if is_open(data.shape[axis]) or not -data.shape[axis] <= index < data.shape[axis]:
        return None
    index %= data.shape[axis]
    return relax.op.reshape(slice_axis(data, axis % len(data.shape), index, index + 1), node.shape)


def _matmul(node: Node) -> relax.Expr | None:
    """Vectors become matrices, and one matrix repeated for a whole batch becomes that matrix."""
    lhs, rhs = node.inputs
    if len(lhs.shape) == 1 or len(rhs.shape) == 1:
        left = relax.op.reshape(lhs.expr, (1, lhs.size)) if len(lhs.shape) == 1 else lhs.expr
        right = relax.op.reshape(rhs.expr, (rhs.size, 1)) if len(rhs.shape) == 1 else rhs.expr
        return relax.op.reshape(node.on(left, right), node.shape)
    matrix = rhs
    while matrix.op in ("reshape", "broadcast_to") and matrix.inputs[0].shape[-2:] == rhs.shape[-2:]:
        matrix = matrix.inputs[0]
    if matrix is not rhs and len(matrix.shape) == 2 and lhs.shape[:-1] == node.shape[:-1]:
        return node.on(lhs.expr, matrix.expr)
    return None
