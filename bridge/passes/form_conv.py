"""Convolutions of quantized operands become qnn.conv2d and qnn.conv3d."""

from tvm import relax

from bridge.passes.operands import activations, dequantize_totals, require_exact, weights
from relay_ops import qnn
from relay_ops.graph import Builder, Node
from relay_ops.qnn.accumulation import heaviest_filter
from relay_ops.window import window_of

_INTEGER_OPS = {"nn.conv2d": qnn.Conv2d, "nn.conv3d": qnn.Conv3d}


def form_conv(node: Node, builder: Builder) -> relax.Expr | None:
    if (
        node.op not in _INTEGER_OPS
        or node.attrs.data_layout[1] != "C"
        or node.attrs.kernel_layout[:2] != "OI"
    ):
        return None
    data, weight = activations(node.inputs[0]), weights(node.inputs[1])
    if data is None or weight is None or weight.parameters.axis not in (None, 0):
        return None
    window = window_of(node.attrs, weight.codes.shape[2:])
    conv = _INTEGER_OPS[node.op](
        int(data.parameters.zero_point),
        weight.parameters.zero_point,
        window.strides,
        window.padding,
        window.dilation,
        int(node.attrs.groups),
    )
    require_exact(node, heaviest_filter(conv.centered_weights(weight.codes.data)) * data.parameters.reach)
    total = conv(data.codes.expr, weight.codes.expr)
    return dequantize_totals(total, data.parameters.scale * weight.parameters.scale, 1)
