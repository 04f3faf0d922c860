"""The positions that a slice takes on one axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import relax

from bridge.relay_ops import sizes
from bridge.relay_ops.conditions import Condition, at_least
from bridge.relay_ops.sizes import Extent, Size

_PAST_ANY_END = 2**31 - 1


class Range(NamedTuple):
    """Like Python's `range`, but its start and its length may be open."""

    start: Extent
    length: Extent
    step: int = 1

    @staticmethod
    def sliced(extent: Extent, start: Extent = None, stop: Extent = None, step: int = 1) -> Range:
        """By Python's rules."""
        if not sizes.is_open(extent, start, stop):
            kept = range(extent)[start:stop:step]
            return Range(kept.start, len(kept), kept.step)
        if step < 0:
            next(each for each in (extent, start, stop) if isinstance(each, Size)).refuse()

        def position(bound: Extent) -> Extent:
            if not isinstance(bound, Size) and abs(bound) >= _PAST_ANY_END:
                return extent if bound > 0 else 0
            # 1 where the bound is negative, else 0.
            is_from_end = sizes.minimum(sizes.positive(-bound), 1)
            return sizes.minimum(sizes.positive(bound + is_from_end * extent), extent)

        first, end = position(start or 0), extent if stop is None else position(stop)
        return Range(first, -(-sizes.positive(end - first) // step), step)

    def settled(self, require: Callable[[Condition], None]) -> Range:
        """A slice of one position, unless the axis is empty, must be known to have one, so that it broadcasts."""
        larger = {name: sizes.axis(name) + _PAST_ANY_END for name in sizes.axes_in(self.length)}
        if not larger or sizes.substitute(self.length, larger) != 1:
            return self
        require(at_least(self.length, 1))
        return Range(self.start, 1)

    @property
    def stop(self) -> Extent:
        return self.start + self.length * self.step

    @property
    def positions(self) -> range:
        return range(self.start, self.stop, self.step)


def whole(shape: sizes.Shape) -> list[Range]:
    return [Range(0, extent) for extent in shape]


def take_ranges(data: relax.Expr, ranges: Sequence[Range], *, is_open: bool = False) -> relax.Expr:
    """Open bounds are not clipped, so the ranges must lie inside the tensor on every call."""
    axes, (starts, _, steps) = list(range(len(ranges))), zip(*ranges, strict=True)
    if is_open or sizes.is_open(*(part for kept in ranges for part in kept)):
        if min(steps) < 0:
            raise sizes.OpenSizeError(
                "a slice cannot run backwards in a tensor with open axes; fix their sizes"
            )
        stops = [kept.stop for kept in ranges]
        return relax.op.strided_slice(data, axes, starts, stops, steps, assume_inbound=True)
    # A descending range that reaches position 0 stops at -1, which a slice would count from the end.
    stops = [kept.stop if kept.stop >= 0 else -(2**62) for kept in ranges]
    return relax.op.strided_slice(data, axes, starts, stops, steps)
