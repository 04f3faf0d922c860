"""Compute at import what depends on no input. Quantized weights stay codes while a product may want them."""

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.elementwise import evaluate, is_pointwise
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.views import filled
from bridge.relay_ops.sizes import from_tir, is_open


def constant_value(node: Node) -> np.ndarray | None:
    """The elements of a constant or of a dequantized constant."""
    if isinstance(node.qnn, qnn.Dequantize | qnn.BlockDequantize) and node.inputs[0].is_constant:
        return node.qnn.reference(node.inputs[0].data)
    return node.data if node.is_constant else None


def scalar_value(node: Node) -> np.ndarray | None:
    """The one value of a constant whose elements are all the same."""
    value = constant_value(node)
    if value is None or value.size == 0 or (value != value.flat[0]).any():
        return None
    return np.asarray(value.flat[0])


def fold_constants(node: Node, builder: Builder) -> np.ndarray | relax.Expr | None:
    if node.op == "full" and node.inputs[0].is_constant:
        return filled(node.shape, node.inputs[0].data.astype(node.dtype))
    if node.op in ("zeros", "ones", "zeros_like", "ones_like"):
        return filled(node.shape, np.array(node.op.startswith("ones"), node.dtype))
    if node.op == "arange" and not is_open(*(bounds := list(map(from_tir, node.call.args)))):
        return np.arange(*bounds, dtype=node.dtype)
    if isinstance(node.qnn, qnn.Quantize) and (weights := constant_value(node.inputs[0])) is not None:
        return node.qnn.reference(weights)  # NNCF quantizes shared weights again for each layer.
    if not node.inputs or not all(operand.is_constant for operand in node.inputs):
        return None
    if node.op == "concat":
        return np.concatenate([operand.data for operand in node.inputs], int(node.attrs.axis))
    keeps_codes = isinstance(node.qnn, qnn.Dequantize) and node.qnn.input.dtype != "int32"
    if keeps_codes or not is_pointwise(node):
        return None
    return np.broadcast_to(evaluate(node, *(operand.data for operand in node.inputs)), node.shape)


def fold_weights(node: Node, builder: Builder) -> np.ndarray | None:
    """Dequantize the constants that no integer op took."""
    return constant_value(node)
