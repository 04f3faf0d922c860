"""Ops that read a shape, or that are given one. Its extents may be open."""

import itertools
import math

import numpy as np
from onnx import numpy_helper
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.registry import converts
from bridge.frontend.onnx.open_values import value_of
from bridge.relay_ops import conditions, sizes
from bridge.relay_ops.ir.agreement import common_shape
from bridge.relay_ops.ir.views import counting, filled
from bridge.relay_ops.ranges import Range, take_ranges, whole

op = relax.op


@converts("Shape")
def _shape(ctx: NodeContext) -> Value:
    return value_of(ctx.shape(0)[ctx.attrs.get("start", 0) : ctx.attrs.get("end")])


@converts("Size")
def _size(ctx: NodeContext) -> Value:
    return value_of(math.prod(ctx.shape(0)))


@converts("ConstantOfShape")
def _constant_of_shape(ctx: NodeContext) -> Value:
    value = ctx.attrs.get("value")
    return filled(
        _allowed(ctx, 0), np.float32(0) if value is None else numpy_helper.to_array(value).reshape(())
    )


@converts("Range")
def _range(ctx: NodeContext) -> Value:
    (start,), (end,), step = ctx.extents(0), ctx.extents(1), int(ctx.constant(2, "step"))
    require(step and step == ctx.constant(2, "step"), "a range of open length needs a whole step")
    count = sizes.positive(-((start - end) // step))
    if step == 1:
        return counting(count, ctx.dtype(0), start)
    return counting(count, ctx.dtype(0)) * ctx.tensor(2) + ctx.tensor(0)


def _allowed(ctx: NodeContext, index: int) -> sizes.Shape:
    """An input that is a shape. An open extent in it is never one of ONNX's negative codes."""
    shape = tuple(ctx.extents(index))
    for extent in filter(sizes.is_open, shape):
        ctx.importer.require(conditions.at_least(extent, 0))
    return shape


@converts("Reshape")
def _reshape(ctx: NodeContext) -> Value:
    old, shape = ctx.shape(0), list(_allowed(ctx, 1))
    if not ctx.attrs.get("allowzero"):
        shape = [old[axis] if extent == 0 else extent for axis, extent in enumerate(shape)]
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(old) // -math.prod(shape)
    return op.reshape(ctx.tensor(0), shape)


@converts("Flatten")
def _flatten(ctx: NodeContext) -> Value:
    shape, axis = ctx.shape(0), ctx.attrs.get("axis", 1)
    return op.reshape(ctx.tensor(0), [math.prod(shape[:axis]), math.prod(shape[axis:])])


@converts("Expand")
def _expand(ctx: NodeContext) -> Value:
    return op.broadcast_to(ctx.tensor(0), common_shape(ctx.shape(0), _allowed(ctx, 1)))


def _axes(ctx: NodeContext) -> list[int] | None:
    stated = ctx.attrs.get("axes") if ctx[1] is None else ctx.constant(1, "shape").ravel().tolist()
    return None if stated is None else list(stated)


@converts("Squeeze")
def _squeeze(ctx: NodeContext) -> Value:
    shape, axes = ctx.shape(0), _axes(ctx)
    if axes is None:
        for extent in filter(sizes.is_open, shape):
            ctx.importer.require(conditions.unequal(extent, 1))
        return op.reshape(ctx.tensor(0), [extent for extent in shape if extent != 1])
    for axis in axes:
        ctx.importer.require(conditions.equal(shape[axis], 1))
    dropped = {axis % len(shape) for axis in axes}
    return op.reshape(ctx.tensor(0), [extent for axis, extent in enumerate(shape) if axis not in dropped])


@converts("Unsqueeze")
def _unsqueeze(ctx: NodeContext) -> Value:
    return op.expand_dims(ctx.tensor(0), _axes(ctx))


@converts("Split")
def _split(ctx: NodeContext) -> Value:
    shape, count = ctx.shape(0), len(ctx.outputs)
    axis = ctx.attrs.get("axis", 0) % len(shape)
    lengths = ctx.attrs.get("split") if ctx[1] is None else _allowed(ctx, 1)
    if not lengths:
        most = -(-shape[axis] // count)
        lengths = [*[most] * (count - 1), shape[axis] - most * (count - 1)]
    ctx.importer.require(conditions.equal(sum(lengths), shape[axis]))
    ranges, starts = whole(shape), itertools.accumulate(lengths, initial=0)
    return [
        take_ranges(ctx.tensor(0), [*ranges[:axis], Range(start, length), *ranges[axis + 1 :]])
        for start, length in zip(starts, lengths, strict=False)
    ]


@converts("Tile")
def _tile(ctx: NodeContext) -> Value:
    axes = list(zip(_allowed(ctx, 1), ctx.shape(0), strict=True))
    if not sizes.is_open(*itertools.chain(*axes)):
        return op.tile(ctx.tensor(0), [count for count, _ in axes])
    apart = op.reshape(ctx.tensor(0), [n for _, extent in axes for n in (1, extent)])
    return op.reshape(op.broadcast_to(apart, list(itertools.chain(*axes))), list(map(math.prod, axes)))
