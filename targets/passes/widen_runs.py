"""Respell the ops that would be done an element or two at a time, in terms of kernels that take whole vectors."""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import geometry
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.views import repeated_pixels, slice_axis
from bridge.relay_ops.sizes import is_open

op = relax.op
_MOST_RUNS = 9
_MOST_MULTIPLIER = 16
"""Outputs for each input channel. With more, those of one group fill a vector."""


def widen_runs(node: Node, builder: Builder) -> relax.Expr | None:
    if node.op == "image.resize2d":
        return repeated_pixels(node)
    if node.op == "take" and node.inputs[1].is_constant:
        return _slices(node)
    if node.op in ("max", "min"):
        return _in_float(node)
    if node.op == "concat":
        return _woven(node)
    if node.op in ("nn.conv2d", "qnn.conv2d") and node.inputs[1].is_constant:
        return _depthwise(node)
    return None


def _in_float(extreme: Node) -> relax.Expr | None:
    """Only reductions of float32 have kernels. It holds truth values and codes exactly."""
    data = extreme.inputs[0]
    narrow = data.inputs[0] if data.op == "astype" and data.inputs[0].dtype == "bool" else data
    if "int" not in data.dtype or size_of(narrow.dtype) > 2 or not data.size:
        return None
    limits = np.iinfo(data.dtype if narrow is data else "int8")  # An open axis may be empty.
    found = op.clip(extreme.on(op.astype(narrow.expr, "float32")), float(limits.min), float(limits.max))
    return op.astype(found, data.dtype)


def _slices(take: Node) -> relax.Expr | None:
    """A few runs along the last axis, as reflection padding takes, are a concatenation."""
    data, keys, last = take.inputs[0], take.inputs[1].data, len(take.shape) - 1
    is_last = take.attrs.axis is not None and keys.ndim == 1 and int(take.attrs.axis) in (-1, last)
    if not is_last or data.op == "permute_dims" or is_open(data.shape[-1]) or not take.size:
        return None
    runs = np.split(keys, np.flatnonzero(np.diff(keys) != 1) + 1)
    if len(runs) > min(_MOST_RUNS, len(keys) // 8) or keys.min() < 0 or keys.max() >= data.shape[-1]:
        return None
    return op.concat([slice_axis(data, last, int(run[0]), int(run[-1]) + 1) for run in runs], last)


def _woven(concat: Node) -> relax.Expr | None:
    """Single elements side by side are whole tensors end to end, transposed."""
    count, rank = len(concat.inputs), len(concat.shape)
    is_narrow = all(each.is_tensor and each.shape[-1] == 1 for each in concat.inputs)
    if (
        not is_narrow
        or int(concat.attrs.axis) % rank != rank - 1
        or is_open(concat.size)
        or concat.size < 64 * count
    ):
        return None
    rows = op.concat([op.reshape(each.expr, (1, each.size)) for each in concat.inputs], 0)
    return op.reshape(op.permute_dims(rows), concat.shape)


def _depthwise(conv: Node) -> relax.Expr | None:
    """Several filters for each channel are one filter for each of as many copies of it."""
    (data, weights), (window, groups), kind = conv.inputs, geometry(conv), conv.qnn
    is_first = not kind.channels_last if isinstance(kind, qnn.Conv) else conv.attrs.data_layout == "NCHW"
    outputs, multiplier = weights.shape[0], weights.shape[0] // groups
    if not is_first or groups == 1 or weights.shape[1] != 1 or not 1 < multiplier <= _MOST_MULTIPLIER:
        return None
    batch, _, *image = data.shape
    copies = op.broadcast_to(
        op.reshape(data.expr, (batch, groups, 1, *image)), (batch, groups, multiplier, *image)
    )
    channels = op.reshape(copies, (batch, outputs, *image))
    if isinstance(kind, qnn.Conv):
        return replace(kind, groups=outputs)(channels, weights.expr)
    return op.nn.conv2d(channels, weights.expr, window.strides, window.padding, window.dilation, outputs)
