"""Convolutions of quantized operands become qnn.conv2d and qnn.conv3d."""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.passes.operands import (
    Dynamic,
    Quantized,
    dequantize_accumulators,
    dynamic,
    quantized,
    require_exact,
    uncenter,
    unquantized_operands,
    weights,
)
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder, Declined
from bridge.relay_ops.qnn.accumulation import heaviest_filter
from bridge.relay_ops.quantization import Quantization, along
from bridge.relay_ops.traits import Trait
from bridge.relay_ops.window import Window, window_of

_INTEGER_OPS = {"nn.conv2d": qnn.Conv2d, "nn.conv3d": qnn.Conv3d}


def form_conv(node: Node, builder: Builder) -> relax.Expr | Declined | None:
    if not node.has(Trait.CONVOLUTION) or node.qnn:
        return None
    if node.attrs.groups > 1 and (joined := _joined_channels(node.inputs[0])) is not None:
        return node.on(joined, node.inputs[1].expr)
    if declined := unquantized_operands(node):
        return declined
    if (weight := weights(node.inputs[1])) is None:
        return Declined("its weights are not constant")
    if weight.parameters.axis not in (None, 1 if node.has(Trait.TRANSPOSED) else 0):
        return Declined("its weights have scales on an axis that it sums over")
    if node.op not in _INTEGER_OPS or (node.attrs.data_layout[1], node.attrs.kernel_layout[:2]) != (
        "C",
        "OI",
    ):
        return Declined("there is no integer form for its layout")
    window, given = window_of(node.attrs, weight.codes.shape[2:]), weight.parameters
    conv = _INTEGER_OPS[node.op](
        0, given.zero_point, window.strides, window.padding, window.dilation, int(node.attrs.groups)
    )
    filters = conv.centered_weights(weight.codes.data)

    if (data := quantized(node.inputs[0])) and (found := _by_output(data, conv, filters.shape)):
        require_exact(node, heaviest_filter(filters) * data.parameters.reach)
        scale, zero_point = found
        accumulator = replace(conv, input_zero_point=zero_point)(data.codes.expr, weight.codes.expr)
        return dequantize_accumulators(accumulator, scale * given.scale, 1)
    if chosen := dynamic(node.inputs[0]):
        require_exact(node, heaviest_filter(filters) * 255)
        accumulator = replace(conv, padding=(0,) * len(conv.padding))(
            _padded(chosen, window, builder), weight.codes.expr
        )
        sums = along(filters.reshape(len(filters), -1).sum(1, dtype="int32"), 1, len(node.shape))
        result = dequantize_accumulators(
            uncenter(accumulator, chosen.zero_point.expr, qnn.constant(sums)), given.scale, 1
        )
        return relax.op.multiply(result, chosen.scale.expr)
    return Declined("its input has a scale for each channel")


def _joined_channels(concat: Node) -> relax.Expr | None:
    """Channels of codes that were dequantized apart, as one tensor with a scale for each channel."""
    parts = list(map(quantized, concat.inputs)) if concat.op == "concat" and concat.attrs.axis == 1 else []
    found = [part for part in parts if part and part.parameters.axis in (None, 1)]
    if len(found) != len(parts) or len({part.codes.dtype for part in found}) != 1:
        return None
    scale, zero_point = (
        np.concatenate(
            [np.broadcast_to(getattr(part.parameters, name), part.codes.shape[1]) for part in found]
        )
        for name in ("scale", "zero_point")
    )
    codes = concat.on(*(part.codes.expr for part in found))
    return qnn.Dequantize(Quantization.of(scale, zero_point, found[0].codes.dtype, 1))(codes)


def _by_output(
    data: Quantized, conv: qnn.Conv, filters: tuple[int, ...]
) -> tuple[np.ndarray, int | np.ndarray] | None:
    """The input's scale for each output channel and its zero point, if no sum takes in two scales."""
    given = data.parameters
    if given.per_tensor:
        return given.scale, int(given.zero_point)
    scales = given.scale.reshape(conv.groups, -1) if given.axis == 1 else None
    if scales is None or (scales != scales[:, :1]).any():
        return None
    scale = np.repeat(scales[:, 0], filters[0] // conv.groups)
    if data.zero_point is not None:
        return scale, data.zero_point
    return (scale, given.zero_point) if filters[:2] == (conv.groups, 1) and len(filters) == 4 else None


def _padded(data: Dynamic, window: Window, builder: Builder) -> relax.Expr:
    """The codes, with a border of their zero point."""
    codes, zero = data.codes, builder.emit(relax.op.astype(data.zero_point.expr, data.codes.dtype))
    for axis, widths in enumerate(zip(window.before, window.after, strict=True), 2):
        shapes = [(*codes.shape[:axis], width, *codes.shape[axis + 1 :]) for width in widths]
        before, after = ([relax.op.broadcast_to(zero.expr, shape)] if shape[axis] else [] for shape in shapes)
        if before or after:
            codes = builder.emit(relax.op.concat([*before, codes.expr, *after], axis))
    return codes.expr
