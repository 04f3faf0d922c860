"""What a fused product should compute, by NumPy."""

from collections.abc import Sequence

import numpy as np

from bridge.relay_ops.ir import elementwise as formula
from bridge.relay_ops.ir import views
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.products import geometry


def evaluate(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs of a graph of QNN ops, float products, elementwise ops and views."""
    values = dict(zip(graph.parameters, inputs, strict=True))
    for node in graph.nodes:
        values[node] = _apply(
            node, *(operand.data if operand.is_constant else values[operand] for operand in node.inputs)
        )
    return [values[output] for output in graph.outputs]


def _apply(node: Node, *arrays: np.ndarray) -> np.ndarray:
    match node.op:
        case "reshape":
            return arrays[0].reshape(node.shape)
        case "permute_dims":
            return arrays[0].transpose(views.order_of(node))
        case "strided_slice":
            return views.picked(arrays[0], views.ranges_of(node))
        case "broadcast_to":
            return np.broadcast_to(arrays[0], node.shape)
        case "concat":
            return np.concatenate(arrays, int(node.attrs.axis))
        case "matmul":
            return np.matmul(*(array.astype("float64") for array in arrays)).astype(node.dtype)
        case "nn.conv2d":
            return _convolve(node, *arrays)
    return formula.evaluate(node, *arrays)


def _convolve(node: Node, image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """In float, with channels last."""
    window, groups = geometry(node)
    padded = np.pad(image.astype("float64"), [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)])
    seen = np.lib.stride_tricks.sliding_window_view(padded, window.spans, axis=(1, 2))
    seen = seen[
        :, :: window.strides[0], :: window.strides[1], :, :: window.dilation[0], :: window.dilation[1]
    ]
    seen = seen.reshape(-1, groups, weights[0].size).transpose(1, 0, 2)
    sums = seen @ weights.reshape(groups, -1, weights[0].size).transpose(0, 2, 1)
    return sums.transpose(1, 0, 2).reshape(node.shape).astype(node.dtype)
