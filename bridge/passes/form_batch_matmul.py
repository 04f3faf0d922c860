"""Matrix products of two quantized operands become qnn.batch_matmul."""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from bridge.passes.operands import (
    Dynamic,
    dequantize_accumulators,
    dynamic,
    quantized,
    require_exact,
    uncenter,
    unquantized_operands,
)
from bridge.relay_ops import qnn
from bridge.relay_ops.conditions import at_least
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder, Declined
from bridge.relay_ops.ir.views import filled
from bridge.relay_ops.qnn.accumulation import INT32_MAX
from bridge.relay_ops.quantization import reach
from bridge.relay_ops.sizes import is_open


@dataclass(frozen=True)
class _Side:
    """An operand, with what is known of it when compiling."""

    codes: Node
    scale: np.ndarray
    zero_point: int
    rest: Dynamic | None = None


def _side(node: Node, free_axis: int) -> _Side | None:
    """Scales may run along the axis that reaches the result, where the epilogue can apply them."""
    if chosen := dynamic(node):
        return _Side(chosen.codes, np.array(1, "float32"), 0, chosen)
    found = quantized(node)
    if (
        found is None
        or found.zero_point is None
        or found.parameters.axis not in (None, len(node.shape) + free_axis)
    ):
        return None
    return _Side(found.codes, found.parameters.scale, found.zero_point)


def form_batch_matmul(node: Node, builder: Builder) -> relax.Expr | Declined | None:
    if node.op != "matmul":
        return None
    lhs, rhs = _side(node.inputs[0], -2), _side(node.inputs[1], -1)
    if lhs is None or rhs is None or (lhs.scale.ndim and rhs.scale.ndim):
        return unquantized_operands(node) or Declined(
            "its per-channel scales or zero points cannot be applied after the sum"
        )
    k = lhs.codes.shape[-1]
    reaches = [255 if side.rest else reach(side.codes.dtype, side.zero_point) for side in (lhs, rhs)]
    if is_open(k):
        builder.require(at_least(INT32_MAX // (reaches[0] * reaches[1]), k))
    else:
        require_exact(node, k * reaches[0] * reaches[1])
    product = qnn.BatchMatmul(lhs.zero_point, rhs.zero_point)

    def times_rhs(left: relax.Expr) -> relax.Expr:
        accumulator = product(left, rhs.codes.expr)
        if rhs.rest is None:
            return accumulator
        return uncenter(accumulator, rhs.rest.zero_point.expr, product(left, filled((k, 1), np.uint8(1))))

    accumulator = times_rhs(lhs.codes.expr)
    if lhs.rest:
        accumulator = uncenter(accumulator, lhs.rest.zero_point.expr, times_rhs(filled((1, k), np.uint8(1))))
    result = dequantize_accumulators(accumulator, lhs.scale * rhs.scale, len(node.shape) - 1 - lhs.scale.ndim)
    for side in (lhs, rhs):
        if side.rest:
            result = relax.op.multiply(result, side.rest.scale.expr)
    return result
