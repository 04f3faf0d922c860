"""A 3-D convolution as a 2-D one: the frames that a window spans become more channels."""

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import geometry, input_zero_point
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ranges import Range, take_ranges, whole
from bridge.relay_ops.window import Window
from bridge.targets.kernel.patterns import is_convolution


def is_conv3d(node: Node) -> bool:
    return is_convolution(node) and len(node.shape) == 5


def flatten_conv3d(node: Node, builder: Builder) -> relax.Expr | None:
    if not is_conv3d(node):
        return None
    op = node.qnn
    window, groups = geometry(node)
    data = _stack_frames(node, window, groups, builder)
    weight = np.swapaxes(node.inputs[1].data, 1, 2)
    kernel = qnn.constant(weight.reshape(len(weight), -1, *window.kernel[1:]))
    plane = (window.strides[1:], window.before[1:] + window.after[1:], window.dilation[1:], groups)
    if isinstance(op, qnn.Conv3d):
        result = qnn.Conv2d(op.input_zero_point, op.kernel_zero_point, *plane, channels_last=True)(
            data, kernel
        )
    else:
        result = relax.op.nn.conv2d(data, kernel, *plane, data_layout="NHWC")
    return relax.op.reshape(result, node.shape)


def _stack_frames(conv: Node, window: Window, groups: int, builder: Builder) -> relax.Expr:
    """(batch and output frame, row, column, group and tap and channel)."""
    video = conv.inputs[0]
    batches, _, height, width, channels = video.shape
    if window.before[0] or window.after[0]:
        widths = [0, 0, window.before[0], window.after[0], *[0] * 6]
        video = builder.emit(relax.op.nn.pad(video.expr, widths, "constant", input_zero_point(conv)))
    grouped = builder.emit(
        relax.op.reshape(video.expr, (batches, video.shape[1], height * width * groups, channels // groups))
    )
    frames, stride = conv.shape[1], window.strides[0]
    batch, _, *rest = whole(grouped.shape)
    taps = [
        take_ranges(grouped.expr, [batch, Range(first, frames, stride), *rest])
        for first in range(0, window.spans[0], window.dilation[0])
    ]
    return relax.op.reshape(relax.op.concat(taps, 3), (batches * frames, height, width, channels * len(taps)))
