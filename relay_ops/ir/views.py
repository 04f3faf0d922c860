"""Ops that only rearrange elements, and the rules that keep them few and in four forms.

After `simplify_views`, a view is a reshape, a permute_dims, a strided_slice or a broadcast_to.
"""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ranges import Range, whole
from bridge.relay_ops.sizes import Extent, Shape
from bridge.relay_ops.traits import Trait


def order_of(permute: Node) -> tuple[int, ...]:
    rank, axes = len(permute.shape), permute.attrs.axes
    return tuple(reversed(range(rank))) if axes is None else tuple(int(axis) % rank for axis in axes)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.argsort(order))


def axes_of(reduction: Node) -> tuple[int, ...]:
    rank, axes = len(reduction.inputs[0].shape), reduction.attrs.axis
    return tuple(range(rank)) if axes is None else tuple(sorted(int(axis) % rank for axis in axes))


def ranges_of(strided_slice: Node) -> list[Range]:
    """The source positions that a slice takes, on every axis."""
    shape, is_inside = strided_slice.inputs[0].shape, strided_slice.attrs.assume_inbound
    ranges = whole(shape)
    fields = (map(sizes.from_tir, arg.fields) for arg in strided_slice.call.args[1:])
    for axis, start, stop, *step in zip(*fields, strict=True):
        if is_inside:
            ranges[axis] = Range(start, strided_slice.shape[axis], *step)
        else:
            ranges[axis] = Range.sliced(shape[axis], start, stop, *step)
    return ranges


def picked(array: np.ndarray, ranges: Sequence[Range]) -> np.ndarray:
    return array[np.ix_(*(kept.positions for kept in ranges))]


def counting(count: Extent, dtype: str, start: Extent = 0) -> relax.Expr:
    """`count` whole numbers from `start`. It is a constant unless one of the two is open."""
    if not sizes.is_open(count, start):
        return qnn.constant(np.arange(start, start + count, dtype=dtype))
    numbers = relax.op.arange(start, start + count, 1, "int64")
    return numbers if dtype == "int64" else relax.op.astype(numbers, dtype)


def scalar_of(extent: Extent, dtype: str) -> relax.Expr:
    """An extent as a tensor with no axes."""
    if not sizes.is_open(extent):
        return qnn.constant(np.array(extent, dtype))
    return relax.op.reshape(counting(1, dtype, extent), [])


def filled(shape: Shape, value: np.ndarray | np.generic) -> relax.Expr:
    """A constant, unless the shape is open."""
    if sizes.is_open(*shape):
        return relax.op.broadcast_to(qnn.constant(value), shape)
    return qnn.constant(np.full(shape, value))


def slice_axis(data: Node, axis: int, start: int, stop: int) -> relax.Expr:
    return relax.op.strided_slice(data.expr, [axis], [start], [stop])


def reshape_groups(source: Sequence[Extent], result: Sequence[Extent]) -> list[tuple[list[int], list[int]]]:
    """Pair up the shortest runs of axes that hold the same elements. Axes of extent 1 are left out."""
    ours, theirs = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (source, result))
    groups: list[tuple[list[int], list[int]]] = []
    before = after = 1
    while ours or theirs:
        if before == after:
            groups.append(([], []))
        if ours and (not theirs or sizes.typical(before) <= sizes.typical(after)):
            groups[-1][0].append(ours.pop(0))
            before *= source[groups[-1][0][-1]]
        else:
            groups[-1][1].append(theirs.pop(0))
            after *= result[groups[-1][1][-1]]
    return groups


def with_rank(array: np.ndarray, rank: int) -> np.ndarray:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def simplify_views(node: Node, builder: Builder) -> Node | relax.Expr | np.ndarray | None:
    if node.op == "item" and node.inputs[0].op == "split":
        split = node.inputs[0]
        axis = int(split.attrs.axis) % len(node.shape)
        start = sum(int(part.shape[axis]) for part in list(split.expr.ty.fields)[: node.call.index])
        return slice_axis(split.inputs[0], axis, start, start + node.shape[axis])
    if not node.has(Trait.STRIDED | Trait.RESHAPES):
        return None
    source = node.inputs[0]
    if node.op == "permute_dims":
        return _simplify_permute(node, source)
    if node.op == "strided_slice":
        ranges = ranges_of(node)
        if node.shape == source.shape and all(kept.length in (0, 1) or kept.step == 1 for kept in ranges):
            return source
        is_fixed = not sizes.is_open(*(part for kept in ranges for part in kept))
        return picked(source.data, ranges) if source.is_constant and is_fixed else None
    if node.size != source.size:
        return None
    if node.shape == source.shape:
        return source
    if source.is_constant:
        return source.data.reshape(node.shape)
    if source.op == "reshape":
        return relax.op.reshape(source.inputs[0].expr, node.shape)
    return None if node.op == "reshape" else relax.op.reshape(source.expr, node.shape)


def _simplify_permute(node: Node, source: Node) -> Node | relax.Expr | np.ndarray | None:
    order = order_of(node)
    if list(order) == sorted(order):
        return source
    if source.is_constant:
        return source.data.transpose(order)
    if source.op == "permute_dims":
        return relax.op.permute_dims(source.inputs[0].expr, [order_of(source)[axis] for axis in order])
    return None


def behind_views(node: Node) -> Node:
    """The op that computed the elements which this one shows."""
    while node.has(Trait.STRIDED):
        node = node.inputs[0]
    return node


def repeated_pixels(resize: Node) -> relax.Expr | None:
    """A resize as a view, if it takes the nearest pixel and grows by whole factors."""
    (batch, channels, height, width), attrs = resize.inputs[0].shape, resize.attrs
    kind = (attrs.method, attrs.coordinate_transformation_mode, attrs.rounding_method, attrs.layout)
    down, across = (new // old for new, old in zip(resize.shape[2:], (height, width), strict=True))
    is_whole = not sizes.is_open(down, across) and resize.shape[2:] == (down * height, across * width)
    if not is_whole or kind != ("nearest_neighbor", "asymmetric", "floor", "NCHW"):
        return None
    pixels = relax.op.reshape(resize.inputs[0].expr, (batch, channels, height, 1, width, 1))
    return relax.op.reshape(
        relax.op.broadcast_to(pixels, (batch, channels, height, down, width, across)), resize.shape
    )
