"""Move elementwise ops above the views before them, so that chains of arithmetic are unbroken."""

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.elementwise import relax_formula
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import MAX_REWRITES, Builder
from bridge.relay_ops.ir.views import inverse, order_of, ranges_of, reshape_groups, with_rank
from bridge.relay_ops.ranges import Range
from bridge.relay_ops.sizes import is_open, typical


def hoist_pointwise(node: Node, builder: Builder) -> relax.Expr | None:
    is_quantize = isinstance(node.qnn, qnn.Quantize) and node.qnn.uniform
    variables = [operand for operand in node.inputs if not operand.is_constant]
    if len(variables) != 1 or not (is_quantize or relax_formula(node)):
        return None
    view = variables[0]
    if view.uses > 1 or view.shape != node.shape or view.dtype != "float32":
        return None
    if view.op == "concat" and is_quantize:
        return view.on(*(node.on(operand.expr) for operand in view.inputs))
    if view.op not in ("reshape", "permute_dims", "strided_slice"):
        return None
    # Before a slice there are more elements, which costs little only if a product's epilogue does them.
    if view.op == "strided_slice" and not _ends_product(view.inputs[0]):
        return None
    inputs = []
    for operand in node.inputs:
        moved = view.inputs[0].expr if operand is view else _before(view, operand.data)
        if moved is None:
            return None
        inputs.append(moved)
    return view.on(builder.emit(node.on(*inputs)).expr)


def _ends_product(node: Node) -> bool:
    for _ in range(MAX_REWRITES):
        if node.uses == 1 and (node.op in ("reshape", "permute_dims") or relax_formula(node)):
            node = next((operand for operand in node.inputs if not operand.is_constant), node)
    return node.uses == 1 and isinstance(node.qnn, qnn.Dequantize) and node.qnn.input.dtype == "int32"


def _before(view: Node, values: np.ndarray) -> relax.Expr | None:
    """A constant operand of a view's result, rearranged for the view's source. None if that would enlarge it much."""
    source, values = view.inputs[0].shape, with_rank(values, len(view.shape))
    if values.size == 1:
        return qnn.constant(values.reshape(()))
    if view.op == "permute_dims":
        return qnn.constant(values.transpose(inverse(order_of(view))))
    if view.op == "strided_slice":
        axes = zip(values.shape, ranges_of(view), source, strict=True)
        return (
            qnn.constant(values) if all(n == 1 or kept == Range(0, size) for n, kept, size in axes) else None
        )
    spread, shape = list(values.shape), [1] * len(source)
    for before, after in reshape_groups(source, view.shape):
        if any(values.shape[axis] > 1 for axis in after):
            for axis in before:
                shape[axis] = source[axis]
            for axis in after:
                spread[axis] = view.shape[axis]
    if is_open(*shape, *spread) or np.prod(shape) > max(*map(typical, source), values.size):
        return None
    return qnn.constant(np.broadcast_to(values, spread).reshape(shape))
