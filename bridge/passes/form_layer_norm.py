"""Put a layer norm that is spelled out in elementwise ops and reductions together again.

Older ONNX exporters write it so, and so do many models' own classes.
"""

from collections.abc import Iterator

import numpy as np
from tvm import relax

from bridge.passes.fold_constants import scalar_value
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.views import axes_of, filled


def form_layer_norm(node: Node, builder: Builder) -> relax.Expr | None:
    if found := normalization(node):
        data, epsilon = found
        gamma, beta = (filled(data.shape[-1:], np.float32(value)) for value in (1, 0))
        return relax.op.nn.layer_norm(data.expr, gamma, beta, [-1], epsilon)
    return _absorb_affine(node)


def normalization(node: Node) -> tuple[Node, float] | None:
    """x and epsilon, if the node is (x - mean(x)) / sqrt(variance(x) + epsilon) over the last axis."""
    for centered, root in _quotients(node):
        if (data := _centered_data(centered)) is None or data.shape != node.shape or data.dtype != "float32":
            continue
        for variance, epsilon in _operands(root.inputs[0], "add"):
            if (value := scalar_value(epsilon)) is not None and _is_variance(variance, data):
                return data, float(value)
    return None


def _absorb_affine(node: Node) -> relax.Expr | None:
    """A gain or a shift along the last axis joins a norm that has none."""
    for norm, vector in (*_operands(node, "multiply"), *_operands(node, "add")):
        if norm.op != "nn.layer_norm" or norm.uses > 1 or norm.shape != node.shape:
            continue
        data, gamma, beta = norm.inputs
        if not gamma.shape == vector.shape[-1:] == (vector.size,) or scalar_value(beta) != 0:
            continue
        flat = relax.op.reshape(vector.expr, gamma.shape)
        if node.op == "add" and norm.attrs.center:
            return norm.on(data.expr, gamma.expr, flat)
        if node.op == "multiply" and norm.attrs.scale and scalar_value(gamma) == 1:
            return norm.on(data.expr, flat, beta.expr)
    return None


def _operands(node: Node, commutative_op: str) -> list[list[Node]]:
    return [node.inputs, node.inputs[::-1]] if node.op == commutative_op else []


def _quotients(node: Node) -> Iterator[tuple[Node, Node]]:
    """a, and the op that takes b's root, for each way in which the node is a / sqrt(b)."""
    if node.op == "divide" and node.inputs[1].op == "sqrt":
        yield node.inputs[0], node.inputs[1]
    for value, factor in _operands(node, "multiply"):
        if factor.op == "multiply" and scalar_value(factor.inputs[1]) == 1:  # PyTorch's spelling of 1 / x.
            factor = factor.inputs[0]
        if factor.op == "rsqrt" or (factor.op == "power" and scalar_value(factor.inputs[1]) == -0.5):
            yield value, factor
        elif factor.op == "divide" and factor.inputs[1].op == "sqrt" and scalar_value(factor.inputs[0]) == 1:
            yield value, factor.inputs[1]


def _centered_data(node: Node) -> Node | None:
    if node.op == "subtract" and _averaged(node.inputs[1]) is node.inputs[0]:
        return node.inputs[0]
    return None


def _is_variance(node: Node, data: Node) -> bool:
    """Whether the node is the biased variance of each of the data's rows."""
    if reduced_rows(node, "variance") is data:
        return True
    square = _averaged(node)
    if square is None or square.op not in ("multiply", "square"):
        return False
    return all(_centered_data(factor) is data for factor in square.inputs)


def _averaged(node: Node) -> Node | None:
    """x, if the node is the mean of each of x's rows."""
    if node.op == "divide":
        data = reduced_rows(node.inputs[0], "sum")
        is_mean = (
            data and node.shape == node.inputs[0].shape and scalar_value(node.inputs[1]) == data.shape[-1]
        )
        return data if is_mean else None
    return reduced_rows(node, "mean")


def reduced_rows(node: Node, op: str) -> Node | None:
    """x, if the node is this reduction of x's last axis, which it keeps."""
    reduction = node.inputs[0] if node.op == "reshape" else node
    if reduction.op != op:
        return None
    data = reduction.inputs[0]
    return (
        data if axes_of(reduction) == (len(data.shape) - 1,) and node.shape == (*data.shape[:-1], 1) else None
    )
