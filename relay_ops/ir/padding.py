"""Padding of every kind, by amounts that may be negative or open."""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.conditions import at_least
from bridge.relay_ops.ir.agreement import Require
from bridge.relay_ops.ir.views import counting, filled, scalar_of
from bridge.relay_ops.ranges import Range, take_ranges
from bridge.relay_ops.sizes import Extent

op = relax.op


def padded(
    data: relax.Expr,
    amounts: Sequence[tuple[Extent, Extent]],
    mode: str,
    fill: float,
    emit: Callable[[relax.Expr], relax.Expr],
    require: Require,
) -> relax.Expr:
    """`amounts` has what goes before and after each axis. The modes have the names that NumPy gives them."""
    shape, dtype = qnn.Type.of(data)
    added = [(sizes.positive(before), sizes.positive(after)) for before, after in amounts]
    if mode != "constant":
        data = emit(_cropped(data, shape, amounts, added)) if added != list(amounts) else data
        for axis, (pair, extent) in enumerate(zip(added, qnn.Type.of(data).shape, strict=True)):
            if pair != (0, 0):
                data = emit(op.take(data, _sources(extent, pair, mode, emit, require), axis, mode="clip"))
        return data
    widths = [amount for pair in added for amount in pair]
    if sizes.is_open(*widths):
        for axis, pair in enumerate(added):
            own = qnn.Type.of(data).shape
            before, after = (
                [filled((*own[:axis], amount, *own[axis + 1 :]), np.array(fill, dtype))] if amount else []
                for amount in pair
            )
            data = emit(op.concat([*before, data, *after], axis))
    elif any(widths):
        data = emit(op.nn.pad(data, widths, pad_value=float(fill)))
    return data if added == list(amounts) else _cropped(data, qnn.Type.of(data).shape, amounts, added)


def _cropped(
    data: relax.Expr,
    shape: sizes.Shape,
    amounts: Sequence[tuple[Extent, Extent]],
    added: Sequence[tuple[Extent, Extent]],
) -> relax.Expr:
    cuts = [(more[0] - given[0], more[1] - given[1]) for given, more in zip(amounts, added, strict=True)]
    return take_ranges(data, [Range(a, extent - a - b) for (a, b), extent in zip(cuts, shape, strict=True)])


def _sources(
    extent: Extent,
    pair: tuple[Extent, Extent],
    mode: str,
    emit: Callable[[relax.Expr], relax.Expr],
    require: Require,
) -> relax.Expr:
    """For each position of a padded axis, the one that it repeats."""
    if not sizes.is_open(extent, *pair):
        return qnn.constant(np.pad(np.arange(extent), pair, mode))  # type: ignore[call-overload]
    at = emit(counting(extent + sum(pair), "int64", -pair[0]))
    if mode == "edge":
        return at  # The gather clips them.
    for amount in pair:
        require(at_least(extent, amount + (mode == "reflect")))
    if mode == "reflect":
        last = emit(scalar_of(extent - 1, "int64"))
        return op.subtract(last, op.abs(op.subtract(last, op.abs(at))))
    size = emit(scalar_of(extent, "int64"))
    inside = op.where(op.less(at, size), at, op.subtract(at, size))
    return op.where(op.less(at, scalar_of(0, "int64")), op.add(at, size), inside)
