"""Join each quantize with the arithmetic before it: qnn.requantize, qnn.add, qnn.mul and their clamps."""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.passes.fold_constants import constant_value
from bridge.passes.operands import activations
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import MAX_REWRITES, Builder
from bridge.relay_ops.ir.views import with_rank
from bridge.relay_ops.quantization import BYTE_DTYPES, Quantization, along


def byte_output(node: Node, *, by_channel: bool = False) -> Quantization | None:
    """The parameters of a quantize to 8 bits with one scale, or with `by_channel` any number."""
    if isinstance(node.qnn, qnn.Quantize) and (by_channel or node.qnn.uniform) and node.dtype in BYTE_DTYPES:
        return node.qnn.output
    return None


def clamp_bounds(node: Node) -> tuple[float, float] | None:
    if node.op == "clip":
        low, high = (float(argument.value) for argument in node.call.args[1:])
        return (low, high) if low <= high else None
    return (0.0, np.inf) if node.op == "nn.relu" else None


def fold_clamp_before(node: Node, builder: Builder) -> relax.Expr | None:
    """A clamp of the values to be quantized is a narrower range of codes, if that is one for all channels."""
    output = byte_output(node, by_channel=True)
    if output is None or not (bounds := clamp_bounds(node.inputs[0])):
        return None
    by_column = replace(output, axis=None if output.per_tensor else 1)
    with np.errstate(over="ignore"):
        ends = qnn.Quantize(by_column).reference(
            np.array(bounds).astype("float32")[:, None].repeat(output.scale.size, 1)
        )
    if (ends != ends[:, :1]).any():
        return None
    low, high = map(int, ends[:, 0])
    return qnn.Quantize(replace(output, low=low, high=high))(node.inputs[0].inputs[0].expr)


def fold_clamp_after(node: Node, builder: Builder) -> Node | relax.Expr | None:
    """A clamp of codes that nothing else reads narrows the range of the op that made them."""
    if node.op != "clip" or not (bounds := clamp_bounds(node)):
        return None
    source = node.inputs[0]
    if source.op == "reshape" and source.uses == 1 and source.dtype in BYTE_DTYPES:
        return source.on(node.on(source.inputs[0].expr))
    rounding = source.qnn
    if source.uses > 1 or not isinstance(rounding, qnn.Quantize | qnn.Requantize | qnn.Add | qnn.Mul):
        return None
    low, high = np.clip([rounding.output.low, rounding.output.high], *bounds)
    narrowed = replace(rounding, output=replace(rounding.output, low=int(low), high=int(high)))
    return builder.emit(narrowed(*(operand.expr for operand in source.inputs)), source.layer)


def form_requantize(node: Node, builder: Builder) -> Node | None:
    """Accumulators, then any per-channel gains and shifts (a bias, a batch norm), then a quantize."""
    if (output := byte_output(node, by_channel=True)) is None:
        return None
    rank, source = len(node.shape), node.inputs[0]
    gain, shift = np.ones((1,) * rank, "float32"), np.zeros((1,) * rank, "float32")
    for _ in range(MAX_REWRITES):
        if (step := _affine_step(source)) is None:
            break
        source, times, plus = step
        gain, shift = gain * times, shift + gain * plus
    if not isinstance(source.qnn, qnn.Dequantize) or source.qnn.input.dtype != "int32":
        return None
    accumulators = source.qnn.input
    scale = with_rank(gain * along(accumulators.scale, accumulators.axis, rank), rank)
    varying = [
        axis for axis in range(rank) if max(scale.shape[axis], shift.shape[axis]) > 1 or axis == output.axis
    ]
    if len(varying) > 1 or accumulators.zero_point.any() or rank == 0:
        return None
    scale, shift = (array.reshape(() if array.size == 1 else -1) for array in (scale, shift))
    stage = qnn.Requantize(scale, shift, varying[0] if varying else rank - 1, output)
    with np.errstate(all="ignore"):
        if not (np.isfinite(stage.offset).all() and np.isfinite(stage.multiplier).all()):
            return None
    return builder.emit(stage(source.inputs[0].expr), source.layer)


def _affine_step(node: Node) -> tuple[Node, np.ndarray | float, np.ndarray | float] | None:
    """(x, a, b) if the node is a * x + b for constants that run along one axis at most."""
    if node.op not in ("add", "subtract", "multiply", "divide"):
        return None
    for data, other in [node.inputs, node.inputs[::-1]][: 2 if node.op in ("add", "multiply") else 1]:
        value = constant_value(other)
        if value is None or data.shape != node.shape or value.size not in (1, *value.shape):
            continue
        if node.op in ("add", "subtract"):
            return data, 1.0, value if node.op == "add" else -value
        if value.all():
            return data, value if node.op == "multiply" else 1 / value, 0.0
    return None


def form_binary(node: Node, builder: Builder) -> Node | None:
    output, source = byte_output(node), node.inputs[0] if node.inputs else node
    if output is None or source.op not in ("add", "multiply"):
        return None
    lhs, rhs = map(activations, source.inputs)
    if lhs is None or rhs is None:
        return None
    op = (qnn.Add if source.op == "add" else qnn.Mul)(lhs.parameters, rhs.parameters, output)
    with np.errstate(over="ignore"):
        if max(op.multipliers()) > 2**20:
            return None
    return builder.emit(op(lhs.codes.expr, rhs.codes.expr), source.layer)
