"""Ops that select or place elements. TVM's converters read shapes at run time, or hide the op in TIR."""

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.registry import converts
from bridge.relay_ops.ir.views import take_ranges

op = relax.op
_NO_END = (2**31 - 1, 2**63 - 1)
"""ONNX Runtime reads these as "to the end" in either direction."""


def take_at(ctx: NodeContext, data: relax.Expr, positions: np.ndarray, axis: int) -> relax.Expr:
    """Gather at constant positions that are in range. Mode "clip" only silences TVM's bounds warning."""
    return ctx.emit(op.take(data, ctx.emit(np.asarray(positions, "int64")), axis, mode="clip"))


def _nonnegative_indices(ctx: NodeContext, extents: int | tuple[int, ...]) -> Value:
    """The node's second input, with the extent added to each negative index."""
    indices, counts = ctx[1], np.array(extents, "int64")
    if isinstance(indices, np.ndarray):
        require(((-counts <= indices) & (indices < counts)).all(), "a constant index is out of range")
        return np.asarray(indices % counts)
    wide = ctx.emit(ctx.as_op("CastLike", indices, counts))
    return ctx.emit(op.where(op.less(wide, ctx.emit(np.zeros((), "int64"))), wide + ctx.emit(counts), wide))


def _checked_indices(ctx: NodeContext, extents: int | tuple[int, ...]) -> relax.Expr:
    """Indices for an op that has no bounds check. They pass through a `take`, which has one."""
    indices = _nonnegative_indices(ctx, extents)
    if isinstance(indices, np.ndarray):
        return ctx.emit(indices)
    if isinstance(extents, int):
        return op.take(ctx.emit(np.arange(extents)), indices, 0)
    last = len(ctx.shape(1)) - 1
    columns = [op.strided_slice(indices, [last], [i], [i + 1]) for i in range(len(extents))]
    return op.concat(
        [op.take(ctx.emit(np.arange(n)), column, 0) for n, column in zip(extents, columns, strict=True)], last
    )


def _axis(ctx: NodeContext) -> int:
    return ctx.attrs.get("axis", 0) % len(ctx.shape(0))


@converts("Gather")
def _gather(ctx: NodeContext) -> Value:
    indices = _nonnegative_indices(ctx, ctx.shape(0)[_axis(ctx)])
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
    starts, ends = (ctx.constant(index, "shape").tolist() for index in (1, 2))
    axes = range(len(starts)) if ctx[3] is None else ctx.constant(3, "shape").tolist()
    steps = [1] * len(starts) if ctx[4] is None else ctx.constant(4, "shape").tolist()
    ranges = [range(size) for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if step < 0:
            start = max(start, -size)
            end = None if end in _NO_END else end
        kept = range(size)[start:end:step]
        ranges[axis] = kept if len(kept) > 1 else range(kept.start, kept.start + len(kept))
    if not all(ranges):
        return np.empty(list(map(len, ranges)), ctx.dtype(0))
    return take_ranges(ctx.tensor(0), ranges)


@converts("Tile")
def _tile(ctx: NodeContext) -> Value:
    return op.tile(ctx.tensor(0), ctx.constant(1, "repeats").tolist())


@converts("Pad")
def _pad(ctx: NodeContext) -> Value:
    shape, mode = np.array(ctx.shape(0)), ctx.attrs.text("mode", "constant")
    stated = ctx.attrs.get("pads") or ctx.constant(1, "pads")
    fill = ctx.attrs.get("value", 0) if ctx[2] is None else ctx.constant(2, "value").item()
    pads = np.zeros((2, len(shape)), "int64")
    pads[:, slice(None) if ctx[3] is None else ctx.constant(3, "axes")] = np.reshape(stated, (2, -1))
    result, added, (front, back) = ctx.tensor(0), np.maximum(pads, 0), np.maximum(-pads, 0)
    if mode != "constant":
        for axis in map(int, np.flatnonzero(pads.any(0))):
            kept = np.arange(front[axis], shape[axis] - back[axis])
            result = take_at(ctx, result, np.pad(kept, added[:, axis], mode), axis)  # type: ignore[call-overload]
        return result
    if added.any():
        result = op.nn.pad(result, added.T.ravel().tolist(), pad_value=float(fill))
    ends = (shape + added.sum(0) - back).tolist()
    return (
        op.strided_slice(result, list(range(len(shape))), front.tolist(), ends)
        if (pads < 0).any()
        else result
    )
