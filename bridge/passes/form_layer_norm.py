"""Before opset 17, exporters spell a layer norm out in nine ops. Put them together again."""

from tvm import relax

from bridge.passes.fold_constants import scalar_value
from bridge.relay_ops.ir.graph import Builder, Node
from bridge.relay_ops.ir.views import axes_of


def form_layer_norm(node: Node, builder: Builder) -> relax.Expr | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon) * gamma + beta, over the last axis."""
    if node.op != "add" or node.inputs[0].op != "multiply":
        return None
    (normalized, gamma), beta = node.inputs[0].inputs, node.inputs[1]
    if normalized.op != "divide" or normalized.inputs[1].op != "sqrt":
        return None
    centered, padded = normalized.inputs[0], normalized.inputs[1].inputs[0]
    if centered.op != "subtract" or padded.op != "add":
        return None
    (data, mean), (variance, epsilon) = centered.inputs, padded.inputs
    if not (_is_row_mean(mean) and _is_row_mean(variance) and mean.inputs[0] is data):
        return None
    fits = gamma.shape == beta.shape == data.shape[-1:] and node.shape == data.shape
    if not fits or not _is_square(variance.inputs[0], centered) or (value := scalar_value(epsilon)) is None:
        return None
    return relax.op.nn.layer_norm(data.expr, gamma.expr, beta.expr, [-1], float(value))


def _is_row_mean(node: Node) -> bool:
    return node.op == "mean" and bool(node.attrs.keepdims) and axes_of(node) == (len(node.shape) - 1,)


def _is_square(node: Node, base: Node) -> bool:
    if node.op == "power":
        return node.inputs[0] is base and scalar_value(node.inputs[1]) == 2
    return node.op == "multiply" and node.inputs == [base, base]
