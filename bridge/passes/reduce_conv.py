"""Write 1-D and transposed convolutions as ordinary ones, so that targets need only those."""

import math

import numpy as np
from tvm import relax

from bridge.passes.fold_constants import constant_value
from bridge.passes.operands import weights
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.quantization import Quantization, along
from bridge.relay_ops.ranges import Range, take_ranges
from bridge.relay_ops.window import Window, window_of

_TRANSPOSED = ("nn.conv1d_transpose", "nn.conv2d_transpose", "nn.conv3d_transpose")


def reduce_conv(node: Node, builder: Builder) -> relax.Expr | None:
    if node.op == "nn.conv1d" and (node.attrs.data_layout, node.attrs.kernel_layout) == ("NCW", "OIW"):
        row = window_of(node.attrs, node.inputs[1].shape[2:]).widened(2)
        data, weight = (relax.op.expand_dims(operand.expr, 2) for operand in node.inputs)
        conv = relax.op.nn.conv2d(data, weight, row.strides, row.padding, row.dilation, node.attrs.groups)
        return relax.op.reshape(conv, node.shape)
    if node.op in _TRANSPOSED and (node.attrs.data_layout[1], node.attrs.kernel_layout[:2]) == ("C", "IO"):
        return _interleave_phases(node)
    return None


def _interleave_phases(node: Node) -> relax.Expr | None:
    """With stride s, outputs whose positions agree modulo s use the same taps.

    Each such phase is an ordinary convolution. All phases run as one, with s times the channels on each
    axis, and their results are interleaved and cropped. No product with an inserted zero pixel is made.
    """
    data, groups = node.inputs[0], int(node.attrs.groups)
    window = window_of(node.attrs, node.inputs[1].shape[2:])
    taps = [-(-span // stride) for span, stride in zip(window.spans, window.strides, strict=True)]
    is_depthwise = data.shape[1] == groups == node.shape[1]
    weight = _phase_weights(node.inputs[1], window, taps, groups, is_depthwise)
    if weight is None:
        return None

    before, after, lengths, crops = [], [], [], []
    axes = zip(data.shape[2:], node.shape[2:], window.before, window.strides, taps, strict=True)
    for size, wanted, skipped, stride, count in axes:
        first, last = min(skipped // stride, count - 1), max((skipped + wanted - 1) // stride, size - 1)
        before.append(count - 1 - first)
        after.append(last - (size - 1))
        lengths.append(last - first + 1)
        crops.append(Range(skipped - first * stride, wanted))

    rank, (batch, channels) = len(taps), node.shape[:2]
    source, count = data.expr, groups
    if is_depthwise:
        # With a copy of the input for each phase, it stays so, and a phase's channels stay together.
        count, groups, image = groups * math.prod(window.strides), 1, data.shape[2:]
        copies = relax.op.broadcast_to(
            relax.op.expand_dims(source, 1), (batch, count // channels, channels, *image)
        )
        source = relax.op.reshape(copies, (batch, count, *image))
    conv = getattr(relax.op.nn, f"conv{rank}d")(source, weight, padding=before + after, groups=count)
    phases = relax.op.reshape(conv, (batch, groups, *window.strides, channels // groups, *lengths))
    pixels = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    interleaved = relax.op.permute_dims(phases, [0, 1, 2 + rank, *pixels])
    grown = [length * stride for length, stride in zip(lengths, window.strides, strict=True)]
    whole = relax.op.reshape(interleaved, (batch, channels, *grown))
    return take_ranges(whole, [Range(0, batch), Range(0, channels), *crops])


def _phase_weights(
    node: Node, window: Window, taps: list[int], groups: int, by_phase: bool
) -> relax.Expr | None:
    """Their filters are in the order (group, phase, output), or `by_phase` in (phase, group, output)."""
    outputs = (groups, math.prod(window.strides), node.shape[1])
    order = np.arange(math.prod(outputs)).reshape(outputs).swapaxes(0, int(by_phase)).ravel()
    weight = weights(node)
    # With one input channel in a group, no sum takes in two of that axis's scales.
    if weight is None or weight.parameters.axis not in (None, 1, 0 if node.shape[0] == groups else None):
        values = constant_value(node)
        return None if values is None else qnn.constant(_split_phases(values, window, taps, groups)[order])
    given = weight.parameters
    centered = weight.codes.data.astype("int16") - along(given.zero_point, given.axis, len(node.shape))
    scale, zero = (
        np.broadcast_to(along(array, 0 if given.axis == 0 else 2, 3), outputs).ravel()[order]
        for array in (given.scale, given.zero_point)
    )
    codes = _split_phases(centered, window, taps, groups)[order] + along(zero, 0, len(node.shape))
    return qnn.Dequantize(Quantization.of(scale, zero, given.dtype, 0))(
        qnn.constant(codes.astype(given.dtype))
    )


def _split_phases(weight: np.ndarray, window: Window, taps: list[int], groups: int) -> np.ndarray:
    """(group and input, output, *kernel) to (group and phase and output, input, *taps)."""
    rank, (inputs, outputs) = len(taps), weight.shape[:2]
    pairs = list(zip(taps, window.strides, strict=True))
    spread = np.zeros((inputs, outputs, *map(math.prod, pairs)), weight.dtype)
    gapped = (slice(0, span, gap) for span, gap in zip(window.spans, window.dilation, strict=True))
    spread[(slice(None), slice(None), *gapped)] = weight
    spread = spread.reshape(groups, inputs // groups, outputs, *(extent for pair in pairs for extent in pair))
    tap_axes, phase_axes = (tuple(range(first, 3 + 2 * rank, 2)) for first in (3, 4))
    ordered = np.flip(spread, tap_axes).transpose(0, *phase_axes, 2, 1, *tap_axes)
    return ordered.reshape(-1, inputs // groups, *taps)
