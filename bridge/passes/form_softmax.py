"""Put a softmax that is spelled out in elementwise ops and reductions together again."""

from tvm import relax

from bridge.passes.form_layer_norm import reduced_rows
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder


def form_softmax(node: Node, builder: Builder) -> relax.Expr | None:
    """exp(x - max(x)) over its sum. Without the maximum it may overflow, which a softmax would not."""
    if node.op == "nn.softmax" and int(node.attrs.axis) in (-1, len(node.shape) - 1):
        data = _less_its_peak(node.inputs[0])
        return data and node.on(data.expr)
    if node.op != "divide" or node.dtype != "float32":
        return None
    powers, total = node.inputs
    if powers.op != "exp" or reduced_rows(total, "sum") is not powers:
        return None
    data = _less_its_peak(powers.inputs[0])
    return data and relax.op.nn.softmax(data.expr, -1)


def _less_its_peak(node: Node) -> Node | None:
    """x, if the node is each of x's rows less its maximum."""
    is_shifted = node.op == "subtract" and reduced_rows(node.inputs[1], "max") is node.inputs[0]
    return node.inputs[0] if is_shifted else None
