"""Ops that select or place elements. TVM's converters read shapes at run time, or hide the op in TIR."""

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.registry import converts
from bridge.frontend.onnx.open_values import value_of
from bridge.relay_ops.conditions import at_least
from bridge.relay_ops.ir.padding import padded
from bridge.relay_ops.ir.views import counting
from bridge.relay_ops.ranges import Range, take_ranges, whole
from bridge.relay_ops.sizes import Extent, Shape, is_open, minimum

op = relax.op
_NO_END = (2**31 - 1, 2**63 - 1)
"""ONNX Runtime reads these as "to the end" in either direction."""


def take_at(ctx: NodeContext, data: relax.Expr, positions: np.ndarray, axis: int) -> relax.Expr:
    """Gather at constant positions that are in range. Mode "clip" only silences TVM's bounds warning."""
    return ctx.emit(op.take(data, ctx.emit(np.asarray(positions, "int64")), axis, mode="clip"))


def _nonnegative_indices(ctx: NodeContext, extents: Extent | Shape) -> Value:
    """The node's second input, with the extent added to each negative index."""
    indices, counts = ctx[1], value_of(extents)
    if isinstance(indices, np.ndarray) and isinstance(counts, np.ndarray):
        require(((-counts <= indices) & (indices < counts)).all(), "a constant index is out of range")
        return np.asarray(indices % counts)
    wide = ctx.tensor(1) if ctx.dtype(1) == "int64" else ctx.emit(op.astype(ctx.tensor(1), "int64"))
    return ctx.emit(op.where(op.less(wide, ctx.emit(np.zeros((), "int64"))), wide + ctx.emit(counts), wide))


def _checked_indices(ctx: NodeContext, extents: Extent | Shape) -> relax.Expr:
    """Indices for an op that has no bounds check. They pass through a `take`, which has one."""
    indices = _nonnegative_indices(ctx, extents)
    if isinstance(indices, np.ndarray):
        return ctx.emit(indices)
    if not isinstance(extents, tuple):
        return op.take(counting(extents, "int64"), indices, 0)
    last = len(ctx.shape(1)) - 1
    columns = [op.strided_slice(indices, [last], [i], [i + 1]) for i in range(len(extents))]
    return op.concat(
        [op.take(counting(n, "int64"), column, 0) for n, column in zip(extents, columns, strict=True)], last
    )


def _axis(ctx: NodeContext) -> int:
    return ctx.attrs.get("axis", 0) % len(ctx.shape(0))


@converts("Gather")
def _gather(ctx: NodeContext) -> Value:
    shape, axis = ctx.shape(0), _axis(ctx)
    if is_open(shape[axis]) and isinstance(ctx[1], np.ndarray) and ctx[1].size == 1:
        index, ranges = ctx[1].item(), whole(shape)
        ctx.importer.require(at_least(shape[axis], index + 1 if index >= 0 else -index))
        ranges[axis] = Range(index if index >= 0 else shape[axis] + index, 1)
        return op.reshape(
            take_ranges(ctx.tensor(0), ranges), (*shape[:axis], *ctx.shape(1), *shape[axis + 1 :])
        )
    indices = _nonnegative_indices(ctx, shape[axis])
    if isinstance(indices, np.ndarray):
        return take_at(ctx, ctx.tensor(0), indices, _axis(ctx))
    return op.take(ctx.tensor(0), indices, _axis(ctx))


@converts("GatherElements")
def _gather_elements(ctx: NodeContext) -> Value:
    return op.gather_elements(ctx.tensor(0), _checked_indices(ctx, ctx.shape(0)[_axis(ctx)]), _axis(ctx))


@converts("GatherND")
def _gather_nd(ctx: NodeContext) -> Value:
    first = ctx.attrs.get("batch_dims", 0)
    return op.gather_nd(ctx.tensor(0), _checked_indices(ctx, ctx.shape(0)[first:][: ctx.shape(1)[-1]]), first)


@converts("ScatterElements")
def _scatter_elements(ctx: NodeContext) -> Value:
    indices, reduction = _checked_indices(ctx, ctx.shape(0)[_axis(ctx)]), _reduction(ctx)
    if 0 in ctx.shape(2):
        return ctx[0]
    return op.scatter_elements(ctx.tensor(0), indices, ctx.tensor(2), _axis(ctx), reduction)


@converts("ScatterND")
def _scatter_nd(ctx: NodeContext) -> Value:
    indices, reduction = _checked_indices(ctx, ctx.shape(0)[: ctx.shape(1)[-1]]), _reduction(ctx)
    return ctx[0] if 0 in ctx.shape(2) else op.scatter_nd(ctx.tensor(0), indices, ctx.tensor(2), reduction)


def _reduction(ctx: NodeContext) -> str:
    name = ctx.attrs.text("reduction", "none")
    require(name in ("none", "add", "mul", "min", "max"), f"its reduction {name!r} is not supported")
    return name.replace("none", "update")


@converts("OneHot")
def _one_hot(ctx: NodeContext) -> Value:
    depth, (off, on) = int(ctx.constant(1, "depth").item()), ctx.constant(2, "values")
    rank = len(ctx.shape(0)) + 1
    axis = ctx.attrs.get("axis", -1) % rank
    indices = ctx.emit(op.expand_dims(op.astype(ctx.tensor(0), "int64"), axis))
    classes = np.arange(depth).reshape((-1,) + (1,) * (rank - axis - 1))
    is_hot = op.logical_or(*(op.equal(indices, ctx.emit(labels)) for labels in (classes, classes - depth)))
    return op.where(is_hot, ctx.emit(np.array(on)), ctx.emit(np.array(off)))


@converts("Slice")
def _slice(ctx: NodeContext) -> Value:
    shape = ctx.shape(0)
    starts, ends, data = ctx.extents(1), ctx.extents(2), ctx.tensor(0)
    axes = range(len(starts)) if ctx[3] is None else ctx.constant(3, "shape").tolist()
    steps = [1] * len(starts) if ctx[4] is None else ctx.constant(4, "shape").tolist()
    ranges = whole(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if step < 0:
            start = start if is_open(size) else max(start, -size)
            end = None if end in _NO_END else end
        if step < 0 and is_open(*shape):  # The same positions, counted from the other end.
            data, start, end, step = op.flip(data, axis), -1 - start, None if end is None else -1 - end, -step
            start = minimum(start, size - 1) if start >= 0 else start
        kept = Range.sliced(size, start, end, step).settled(ctx.importer.require)
        ranges[axis] = Range(kept.start, kept.length) if kept.length in (0, 1) else kept
    if 0 in (lengths := [kept.length for kept in ranges]) and not is_open(*lengths):
        return np.empty(lengths, ctx.dtype(0))
    return take_ranges(data, ranges)


@converts("Pad")
def _pad(ctx: NodeContext) -> Value:
    shape, mode = ctx.shape(0), ctx.attrs.text("mode", "constant")
    stated = ctx.attrs.get("pads") or ctx.extents(1)
    fill = ctx.attrs.get("value", 0) if ctx[2] is None else ctx.constant(2, "value").item()
    axes = range(len(shape)) if ctx[3] is None else ctx.constant(3, "axes").tolist()
    amounts = [(0, 0)] * len(shape)
    for axis, before, after in zip(axes, stated[: len(axes)], stated[len(axes) :], strict=True):
        amounts[axis] = (before, after)
    return padded(ctx.tensor(0), amounts, mode, fill, ctx.emit, ctx.importer.require)
