"""Ops that select or place elements. TVM's converters read shapes at run time, or hide the op in TIR."""

import numpy as np
from tvm import relax

from bridge.frontend.onnx.site import Site, Value, converts, require
from bridge.relay_ops.ir.views import take_ranges

op = relax.op
_NO_END = (2**31 - 1, 2**63 - 1)
"""ONNX Runtime reads these as "to the end" in either direction."""


def take_at(site: Site, data: relax.Expr, positions: np.ndarray, axis: int) -> relax.Expr:
    """The positions are in range. Any mode but the default keeps TVM from warning that they may not be."""
    return site.emit(op.take(data, site.emit(np.asarray(positions, "int64")), axis, mode="clip"))


def _from_front(site: Site, extents: int | tuple[int, ...]) -> Value:
    """The indices, which are the second input, with negative ones counted from the front."""
    indices, counts = site[1], np.array(extents, "int64")
    if isinstance(indices, np.ndarray):
        require(((-counts <= indices) & (indices < counts)).all(), "a constant index is out of range")
        return np.asarray(indices % counts)
    wide = site.emit(site.as_op("CastLike", indices, counts))
    return site.emit(
        op.where(op.less(wide, site.emit(np.zeros((), "int64"))), wide + site.emit(counts), wide)
    )


def _checked(site: Site, extents: int | tuple[int, ...]) -> relax.Expr:
    """For ops that would reach outside the tensor. The indices pass through a `take`, which checks them."""
    indices = _from_front(site, extents)
    if isinstance(indices, np.ndarray):
        return site.emit(indices)
    if isinstance(extents, int):
        return op.take(site.emit(np.arange(extents)), indices, 0)
    last = len(site.shape(1)) - 1
    columns = [op.strided_slice(indices, [last], [i], [i + 1]) for i in range(len(extents))]
    return op.concat(
        [op.take(site.emit(np.arange(n)), each, 0) for n, each in zip(extents, columns, strict=True)], last
    )


def _axis(site: Site) -> int:
    return site.attrs.get("axis", 0) % len(site.shape(0))


@converts("Gather")
def _gather(site: Site) -> Value:
    indices = _from_front(site, site.shape(0)[_axis(site)])
    if isinstance(indices, np.ndarray):
        return take_at(site, site.tensor(0), indices, _axis(site))
    return op.take(site.tensor(0), indices, _axis(site))


@converts("GatherElements")
def _gather_elements(site: Site) -> Value:
    return op.gather_elements(site.tensor(0), _checked(site, site.shape(0)[_axis(site)]), _axis(site))


@converts("GatherND")
def _gather_nd(site: Site) -> Value:
    first = site.attrs.get("batch_dims", 0)
    return op.gather_nd(site.tensor(0), _checked(site, site.shape(0)[first:][: site.shape(1)[-1]]), first)


@converts("ScatterElements")
def _scatter_elements(site: Site) -> Value:
    indices, reduction = _checked(site, site.shape(0)[_axis(site)]), _reduction(site)
    if 0 in site.shape(2):
        return site[0]
    return op.scatter_elements(site.tensor(0), indices, site.tensor(2), _axis(site), reduction)


@converts("ScatterND")
def _scatter_nd(site: Site) -> Value:
    indices, reduction = _checked(site, site.shape(0)[: site.shape(1)[-1]]), _reduction(site)
    return (
        site[0] if 0 in site.shape(2) else op.scatter_nd(site.tensor(0), indices, site.tensor(2), reduction)
    )


def _reduction(site: Site) -> str:
    name = site.attrs.text("reduction", "none")
    require(name in ("none", "add", "mul", "min", "max"), f"its reduction {name!r} is not supported")
    return name.replace("none", "update")


@converts("OneHot")
def _one_hot(site: Site) -> Value:
    depth, (off, on) = int(site.constant(1, "depth").item()), site.constant(2, "values")
    rank = len(site.shape(0)) + 1
    axis = site.attrs.get("axis", -1) % rank
    indices = site.emit(op.expand_dims(op.astype(site.tensor(0), "int64"), axis))
    classes = np.arange(depth).reshape((-1,) + (1,) * (rank - axis - 1))
    is_hot = op.logical_or(*(op.equal(indices, site.emit(each)) for each in (classes, classes - depth)))
    return op.where(is_hot, site.emit(np.array(on)), site.emit(np.array(off)))


@converts("Slice")
def _slice(site: Site) -> Value:
    shape = site.shape(0)
    starts, ends = (site.constant(index, "shape").tolist() for index in (1, 2))
    axes = range(len(starts)) if site[3] is None else site.constant(3, "shape").tolist()
    steps = [1] * len(starts) if site[4] is None else site.constant(4, "shape").tolist()
    ranges = [range(size) for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if step < 0:
            start = max(start, -size)
            end = None if end in _NO_END else end
        kept = range(size)[start:end:step]
        ranges[axis] = kept if len(kept) > 1 else range(kept.start, kept.start + len(kept))
    if not all(ranges):
        return np.empty(list(map(len, ranges)), site.dtype(0))
    return take_ranges(site.tensor(0), ranges)


@converts("Tile")
def _tile(site: Site) -> Value:
    return op.tile(site.tensor(0), site.constant(1, "repeats").tolist())


@converts("Pad")
def _pad(site: Site) -> Value:
    shape, mode = np.array(site.shape(0)), site.attrs.text("mode", "constant")
    stated = site.attrs.get("pads") or site.constant(1, "pads")
    fill = site.attrs.get("value", 0) if site[2] is None else site.constant(2, "value").item()
    pads = np.zeros((2, len(shape)), "int64")
    pads[:, slice(None) if site[3] is None else site.constant(3, "axes")] = np.reshape(stated, (2, -1))
    result, added, (front, back) = site.tensor(0), np.maximum(pads, 0), np.maximum(-pads, 0)
    if mode != "constant":
        for axis in map(int, np.flatnonzero(pads.any(0))):
            kept = np.arange(front[axis], shape[axis] - back[axis])
            result = take_at(site, result, np.pad(kept, added[:, axis], mode), axis)  # type: ignore[call-overload]
        return result
    if added.any():
        result = op.nn.pad(result, added.T.ravel().tolist(), pad_value=float(fill))
    ends = (shape + added.sum(0) - back).tolist()
    return (
        op.strided_slice(result, list(range(len(shape))), front.tolist(), ends)
        if (pads < 0).any()
        else result
    )
