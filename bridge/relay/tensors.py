"""Ops that move, pool, reduce or normalize elements."""

import math

import numpy as np

from bridge.relay.program import Expr, call, cast, constant, reshape, take, transpose
from bridge.relay.writing import NoRelayFormError, RelayWriter, writes
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.views import axes_of, order_of, ranges_of
from bridge.relay_ops.window import window_of


def _axis(node: Node) -> int:
    return int(node.attrs.axis or 0) % len(node.inputs[0].shape)


def _data(node: Node, writer: RelayWriter) -> Expr:
    return writer[node.inputs[0]]


def _flat_unless_axis(node: Node, writer: RelayWriter) -> Expr:
    return reshape(_data(node, writer), [-1]) if node.attrs.axis is None else _data(node, writer)


@writes("reshape")
def _reshape(node: Node, writer: RelayWriter) -> Expr:
    return reshape(_data(node, writer), node.shape)


@writes("permute_dims")
def _permute(node: Node, writer: RelayWriter) -> Expr:
    return transpose(_data(node, writer), order_of(node))


@writes("broadcast_to")
def _broadcast(node: Node, writer: RelayWriter) -> Expr:
    return call("broadcast_to", _data(node, writer), shape=node.shape)


def _sliced(data: Expr, ranges: list[range]) -> Expr:
    ascending = [span if span.step > 0 else span[::-1] for span in ranges]
    begin, end, strides = zip(*((span[0], span[-1] + 1, span.step) for span in ascending), strict=True)
    data = call("strided_slice", data, begin=begin, end=end, strides=strides, axes=range(len(ranges)))
    for axis in (axis for axis, span in enumerate(ranges) if span.step < 0):
        data = call("reverse", data, axis=axis)
    return data


@writes("strided_slice")
def _slice(node: Node, writer: RelayWriter) -> Expr:
    if not node.size:
        raise NoRelayFormError("its result is empty")
    return _sliced(_data(node, writer), [kept.positions for kept in ranges_of(node)])


@writes("flip")
def _flip(node: Node, writer: RelayWriter) -> Expr:
    return call("reverse", _data(node, writer), axis=_axis(node))


@writes("concat")
def _concat(node: Node, writer: RelayWriter) -> Expr:
    return call("concatenate", call("tuple", *writer.operands(node)), axis=_axis(node))


@writes("tile")
def _tile(node: Node, writer: RelayWriter) -> Expr:
    return call("tile", _data(node, writer), reps=[int(count) for count in node.attrs.repeats])


@writes("take")
def _take(node: Node, writer: RelayWriter) -> Expr:
    """Relay cannot raise an error for an index out of range, so it clamps."""
    mode = "wrap" if node.attrs.mode == "wrap" else "clip"
    return call("take", *writer.operands(node), axis=_axis(node), mode=mode)


@writes("gather_elements")
def _gather(node: Node, writer: RelayWriter) -> Expr:
    return call("gather", *writer.operands(node), axis=_axis(node))


@writes("nn.pad")
def _pad(node: Node, writer: RelayWriter) -> Expr:
    data, widths = _data(node, writer), np.reshape([int(width) for width in node.attrs.pad_width], (-1, 2))
    if node.attrs.pad_mode == "constant":
        return call("nn.pad", data, constant(node.attrs.pad_value, node.dtype), pad_width=widths.tolist())
    mode = {"replicate": "edge", "circular": "wrap"}.get(node.attrs.pad_mode, "reflect")
    for axis in map(int, np.flatnonzero(widths.any(1))):
        data = take(data, np.pad(np.arange(node.inputs[0].shape[axis]), widths[axis], mode), axis)  # type: ignore[call-overload]
    return data


@writes(*(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)))
def _pool(node: Node, writer: RelayWriter) -> Expr:
    window = window_of(node.attrs, node.attrs.pool_size)
    attrs = {
        "pool_size": window.kernel,
        "strides": window.strides,
        "padding": window.padding,
        "dilation": window.dilation,
    }
    if "avg" in node.op:
        attrs["count_include_pad"] = bool(node.attrs.count_include_pad)  # type: ignore[assignment]
    if not node.attrs.ceil_mode:
        return call(node.op, _data(node, writer), **attrs)
    # Relay keeps a last window that begins in the padding.
    return _sliced(call(node.op, _data(node, writer), **attrs, ceil_mode=True), list(map(range, node.shape)))


@writes(*(f"nn.adaptive_avg_pool{rank}d" for rank in (1, 2, 3)))
def _adaptive_pool(node: Node, writer: RelayWriter) -> Expr:
    return call(node.op, _data(node, writer), output_size=node.shape[2:])


@writes("image.resize2d")
def _resize(node: Node, writer: RelayWriter) -> Expr:
    attrs = node.attrs
    return call(
        node.op,
        _data(node, writer),
        size=node.shape[2:],
        roi=[0.0] * 4,
        method=str(attrs.method),
        coordinate_transformation_mode=str(attrs.coordinate_transformation_mode),
        rounding_method=str(attrs.rounding_method),
        cubic_alpha=float(attrs.cubic_alpha),
        cubic_exclude=int(attrs.cubic_exclude),
    )


@writes("image.grid_sample")
def _grid_sample(node: Node, writer: RelayWriter) -> Expr:
    options = {name: str(getattr(node.attrs, name)) for name in ("method", "layout", "padding_mode")}
    return call(node.op, *writer.operands(node), **options, align_corners=bool(node.attrs.align_corners))


@writes("sum", "mean", "max", "min", "prod", "variance")
def _reduce(node: Node, writer: RelayWriter) -> Expr:
    data, axes, keepdims = _data(node, writer), axes_of(node), bool(node.attrs.keepdims)
    if not axes:
        return constant(np.zeros(node.shape, node.dtype)) if node.op == "variance" else data
    means = [call("mean", data, axis=axes, keepdims=True)] if node.op == "variance" else []
    return call(node.op, data, *means, axis=axes, keepdims=keepdims)


@writes("argmax", "argmin")
def _position_of_extreme(node: Node, writer: RelayWriter) -> Expr:
    return cast(
        reshape(call(node.op, _flat_unless_axis(node, writer), axis=[_axis(node)]), node.shape), node.dtype
    )


@writes("cumsum")
def _cumsum(node: Node, writer: RelayWriter) -> Expr:
    options = {"axis": _axis(node), "dtype": node.dtype, "exclusive": bool(node.attrs.exclusive)}
    # Relay's parser does not know this op's attribute type by itself.
    return call(
        "cumsum", _flat_unless_axis(node, writer), **options, attrs_type_key="relay.attrs.ScanopAttrs"
    )


@writes("topk")
def _topk(node: Node, writer: RelayWriter) -> Expr:
    attrs = node.attrs
    options = {"ret_type": str(attrs.ret_type), "is_ascend": not attrs.largest, "dtype": str(attrs.dtype)}
    return call("topk", _data(node, writer), k=int(attrs.k), axis=_axis(node), **options)


@writes("item")
def _item(node: Node, writer: RelayWriter) -> Expr:
    return call("item", _data(node, writer), index=node.call.index)


@writes("nn.softmax", "nn.log_softmax")
def _softmax(node: Node, writer: RelayWriter) -> Expr:
    return call(node.op, _data(node, writer), axis=_axis(node))


@writes("nn.layer_norm")
def _layer_norm(node: Node, writer: RelayWriter) -> Expr:
    """Relay normalizes over one axis."""
    rank, (data, gamma, beta) = len(node.shape), writer.operands(node)
    axes = [int(axis) % rank for axis in node.attrs.axes]
    options = {
        "epsilon": float(node.attrs.epsilon),
        "center": bool(node.attrs.center),
        "scale": bool(node.attrs.scale),
    }
    if len(axes) == 1:
        return call(node.op, data, gamma, beta, axis=axes[0], **options)
    if axes != list(range(axes[0], rank)):
        raise NoRelayFormError("its axes are not the last ones")
    rows = reshape(data, (-1, math.prod(node.shape[axes[0] :])))
    return reshape(
        call(node.op, rows, reshape(gamma, [-1]), reshape(beta, [-1]), axis=1, **options), node.shape
    )
