"""Where each element of a view lies in the tensor behind it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bridge.relay_ops.ranges import Range
from bridge.relay_ops.sizes import Extent, Shape, divides
from bridge.targets.kernel.code import Index, divide, modulo

Mode = tuple[Extent, Extent]
"""An extent and a stride."""


@dataclass(frozen=True)
class Layout:
    """A map from row-major position to offset: the position's digits, in the modes' extents, times their strides.

    It knows no shape, so a reshape leaves it as it is. Methods give None for a view that it cannot express.
    """

    modes: tuple[Mode, ...]
    """Outermost first, with none of extent 1, and no two that could be one."""
    start: Extent = 0

    @staticmethod
    def of(modes: Iterable[Mode], start: Extent = 0) -> Layout:
        merged: list[Mode] = []
        for extent, stride in modes:
            if merged and extent != 1 and merged[-1][1] == extent * stride:
                merged[-1] = (merged[-1][0] * extent, stride)
            elif extent != 1:
                merged.append((extent, stride))
        return Layout(tuple(merged), start)

    @staticmethod
    def contiguous(size: Extent) -> Layout:
        return Layout.of([(size, 1)])

    @property
    def size(self) -> Extent:
        return math.prod(extent for extent, _ in self.modes)

    @property
    def innermost(self) -> Mode:
        return self.modes[-1] if self.modes else (1, 0)

    @property
    def weave(self) -> tuple[Extent, int, Extent] | None:
        """The length, number and spacing of a few runs, if its last two modes take an element from each in turn."""
        if len(self.modes) < 2 or self.modes[-2][1] != 1 or self.modes[-1][0] not in (2, 4, 8):
            return None
        return self.modes[-2][0], *self.modes[-1]

    def split(self, shape: Shape) -> list[Layout] | None:
        """A layout for each axis, whose offsets add up to this one's, less `start`."""
        modes, axes = list(self.modes), []
        for wanted in reversed(shape):
            taken: list[Mode] = []
            while wanted not in (0, 1):
                extent, stride = modes.pop()
                part = extent if divides(extent, wanted) else wanted
                if not divides(part, extent):
                    return None
                if extent != part:
                    modes.append((extent // part, stride * part))
                taken.insert(0, (part, stride))
                wanted //= part
            axes.append(Layout(tuple(taken)))
        return axes[::-1]

    def permuted(self, shape: Shape, order: Sequence[int]) -> Layout | None:
        axes = self.split(shape)
        return (
            None if axes is None else Layout.of((m for axis in order for m in axes[axis].modes), self.start)
        )

    def broadcast(self, shape: Shape, result: Shape) -> Layout | None:
        if self.size == math.prod(result):
            return self
        if (axes := self.split((1,) * (len(result) - len(shape)) + tuple(shape))) is None:
            return None
        pairs = zip(axes, result, strict=True)
        return Layout.of((m for axis, extent in pairs for m in axis.modes or [(extent, 0)]), self.start)

    def sliced(self, shape: Shape, ranges: Sequence[Range]) -> Layout | None:
        if (axes := self.split(shape)) is None:
            return None
        modes: list[Mode] = []
        start = self.start
        for axis, kept in zip(axes, ranges, strict=True):
            start += axis.offset(kept.start)
            if kept.length == 1:
                continue
            stride, inner = axis.modes[0][1] if axis.modes else 0, axis.modes[1:]
            block = Layout(inner).size
            if inner and (kept.step != 1 or kept.start % block or kept.length % block):
                return None
            modes += [(kept.length // block, stride * kept.step), *inner]
        return Layout.of(modes, start)

    def offset(self, position: Index) -> Index:
        total: Index = self.start
        below = self.size
        for number, (extent, stride) in enumerate(self.modes):
            below //= extent
            if stride:
                digit = divide(position, below)
                total = total + (modulo(digit, extent) if number else digit) * stride
        return total
