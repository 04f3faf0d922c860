"""Do on codes what can be done on them exactly, so that each dequantize ends up beside its arithmetic."""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.passes.fold_constants import scalar_value
from bridge.passes.operands import transposed_weights
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.views import order_of, ranges_of, reshape_groups
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.sizes import is_open
from bridge.relay_ops.traits import Trait


def only_selects(node: Node) -> bool:
    """Whether every element of the result is an element of the first input, chosen by position or by rank."""
    if node.op in ("image.resize2d", "image.resize3d"):
        return node.attrs.method == "nearest_neighbor"
    return node.has(Trait.SELECTS) or (node.op == "nn.pad" and node.attrs.pad_mode != "constant")


def sink_dequantize(node: Node, builder: Builder) -> relax.Expr | None:
    # qnn.dense takes transposed weights as they lie, so only another reader has them copied.
    copied = [each for each in node.inputs[: 1 if node.op == "matmul" else None] if transposed_weights(each)]
    if copied:
        return node.on(*(_sink(each) if each in copied else each.expr for each in node.inputs))
    if node.op in ("multiply", "divide"):
        return _absorb_gain(node)
    return _sink(node) if node.inputs and not transposed_weights(node) else None


def _sink(node: Node) -> relax.Expr | None:
    source, *others = node.inputs
    if isinstance(source.qnn, qnn.DynamicDequantize) and node.has(Trait.STRIDED):
        codes, scale, zero_point = source.inputs
        scalar = scale.shape == zero_point.shape == ()
        return source.on(node.on(codes.expr), scale.expr, zero_point.expr) if scalar else None
    if isinstance(source.qnn, qnn.BlockDequantize) and node.op == "permute_dims":
        return qnn.BlockDequantize(source.qnn.input.permuted(order_of(node)))(node.on(source.inputs[0].expr))
    if not isinstance(source.qnn, qnn.Dequantize) or source.qnn.input.dtype == "int32":
        return None
    codes, parameters = source.inputs[0], source.qnn.input
    if not parameters.per_tensor:
        return _sink_per_channel(node, codes, parameters)
    zero = int(parameters.zero_point)
    if only_selects(node):
        return source.on(node.on(codes.expr, *(operand.expr for operand in others)))
    if node.op == "nn.relu":
        return source.on(relax.op.clip(codes.expr, zero, int(np.iinfo(codes.dtype).max)))
    if node.op == "nn.pad" and node.attrs.pad_value == 0:
        return source.on(relax.op.nn.pad(codes.expr, list(node.attrs.pad_width), "constant", zero))
    if node.op == "concat" and all(
        isinstance(operand.qnn, qnn.Dequantize) and operand.qnn.input.same_meaning(parameters)
        for operand in others
    ):
        return source.on(node.on(*(operand.inputs[0].expr for operand in node.inputs)))
    return None


def _absorb_gain(node: Node) -> relax.Expr | None:
    """A positive multiple of quantized values is the same codes with another scale."""
    for data, factor in [node.inputs, node.inputs[::-1]][: 2 if node.op == "multiply" else 1]:
        if not isinstance(data.qnn, qnn.Dequantize) or data.shape != node.shape or factor.size != 1:
            continue
        gain, parameters = scalar_value(factor), data.qnn.input
        if gain is not None and 1e-12 < gain < 1e12 and parameters.dtype != "int32":
            scale = parameters.scale * gain if node.op == "multiply" else parameters.scale / gain
            return qnn.Dequantize(replace(parameters, scale=np.asarray(scale)))(data.inputs[0].expr)
    return None


def _sink_per_channel(node: Node, codes: Node, parameters: Quantization) -> relax.Expr | None:
    assert parameters.axis is not None
    if node.op == "permute_dims":
        return qnn.Dequantize(parameters.permuted(order_of(node)))(node.on(codes.expr))
    if node.op == "strided_slice" and not is_open(*(taken := ranges_of(node)[parameters.axis])):
        kept = list(taken.positions)
        sliced = replace(parameters, scale=parameters.scale[kept], zero_point=parameters.zero_point[kept])
        return qnn.Dequantize(sliced)(node.on(codes.expr))
    is_spatial = node.has(Trait.POOL) or node.op.startswith("image.resize")
    if is_spatial and only_selects(node) and node.attrs.layout[parameters.axis] == "C":
        return qnn.Dequantize(parameters)(node.on(codes.expr))
    if node.op == "take" and node.attrs.axis is not None and len(node.inputs[1].shape) == 1:
        is_across = int(node.attrs.axis) % len(node.shape) != parameters.axis and not codes.is_constant
        return qnn.Dequantize(parameters)(node.on(codes.expr, node.inputs[1].expr)) if is_across else None
    if node.op == "reshape":
        for before, after in reshape_groups(codes.shape, node.shape):
            if before == [parameters.axis] and len(after) == 1:
                return qnn.Dequantize(replace(parameters, axis=after[0]))(node.on(codes.expr))
    return None
