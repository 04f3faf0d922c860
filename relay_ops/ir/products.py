"""Facts about matrix products and convolutions, whether they are integer ops or float ones."""

import math

import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.traits import Trait
from bridge.relay_ops.window import Window, window_of


def geometry(conv: Node) -> tuple[Window, int]:
    """A convolution's window and its number of groups."""
    weights = conv.inputs[1].shape
    if isinstance(conv.qnn, qnn.Conv):
        return conv.qnn.window(weights), conv.qnn.groups
    return window_of(conv.attrs, weights[2:]), int(conv.attrs.groups)


def input_zero_points(product: Node) -> np.ndarray:
    """A scalar, or for a depthwise convolution perhaps one a channel."""
    op = product.qnn
    if isinstance(op, qnn.BatchMatmul):
        return np.asarray(op.lhs_zero_point)
    return np.asarray(op.input_zero_point if isinstance(op, qnn.Dense | qnn.Conv) else 0)


def input_zero_point(product: Node) -> int:
    return int(input_zero_points(product).item())


def rhs_zero_point(product: Node) -> int:
    """The right side's zero point in a product of two activations, else 0."""
    return product.qnn.rhs_zero_point if isinstance(product.qnn, qnn.BatchMatmul) else 0


def centered_weights(product: Node) -> np.ndarray:
    """Constant weights with output channels first, less their zero points: int16, or float32."""
    op, codes = product.qnn, product.inputs[1].data
    if isinstance(op, qnn.Dense | qnn.Conv):
        return op.centered_weights(codes)
    return codes.T if product.has(Trait.MATMUL) else codes


def multiply_adds(node: Node) -> int:
    """0 for an op that is not a product."""
    if node.has(Trait.MATMUL):
        return node.size * node.inputs[0].shape[-1]
    if node.has(Trait.CONVOLUTION):
        pixels = node.inputs[0] if node.has(Trait.TRANSPOSED) else node
        return pixels.size * math.prod(node.inputs[1].shape[1:])
    return 0


def fits_int8(centered: np.ndarray) -> bool:
    return bool(centered.min() >= -128 and centered.max() <= 127)


def fits_nibbles(codes: np.ndarray, parameters: Quantization) -> bool:
    """Whether each code, less the least of its range, can be stored in 4 bits."""
    return parameters.bits <= 4 and bool(parameters.low <= codes.min() and codes.max() <= parameters.high)


def zero_point_terms(filters: np.ndarray, input_zero_point: int | np.ndarray) -> np.ndarray:
    """-z * sum(w) for each centered filter on the first axis: where its accumulator starts. It may wrap.

    A dot on bytes takes the input's codes as they are, and sum((a - z) * w) = sum(a * w) - z * sum(w).
    """
    return (-input_zero_point * filters.reshape(len(filters), -1).sum(1, dtype="int64")).astype("int32")
