"""Pools and reductions in the one form that every backend's kernel takes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.views import axes_of
from bridge.relay_ops.sizes import Extent, Shape, typical
from bridge.relay_ops.traits import Trait
from bridge.relay_ops.window import window_of
from bridge.targets.kernel.code import Index, ceil_div, least, most


@dataclass(frozen=True)
class PoolAxis:
    size: Extent
    outputs: Extent
    window: Callable[[Index], tuple[Index, Index, Index]]
    """For an output position: the first source position, how many there are, and an average's divisor."""
    taps: int
    """About how many there are."""
    step: int = 1

    @functools.cached_property
    def windows(self) -> np.ndarray:
        """Every `window` of an axis that is not open."""
        return np.array(list(map(self.window, range(self.outputs))), "int32")


@dataclass(frozen=True)
class Pooling:
    """A "sum", "mean", "max" or "min" over windows of (batch, *axes, channel)."""

    kind: str
    batches: Extent
    axes: list[PoolAxis]
    channels: Extent

    @property
    def source(self) -> Shape:
        return (self.batches, *(axis.size for axis in self.axes), self.channels)

    @property
    def result(self) -> Shape:
        return (self.batches, *(axis.outputs for axis in self.axes), self.channels)


def pooling_of(anchor: Node) -> Pooling:
    """A pool, or a reduction as a pool with one window."""
    shape = anchor.inputs[0].shape
    if anchor.has(Trait.POOL):
        axes = [_pool_axis(anchor, number, size) for number, size in enumerate(shape[1:-1])]
        return Pooling("max" if anchor.has(Trait.SELECTS) else "mean", shape[0], axes, shape[-1])
    reduced, length = axes_of(anchor), anchor.inputs[0].size // anchor.size
    whole = PoolAxis(length, 1, lambda _: (0, length, length), typical(length))
    return Pooling(anchor.op, math.prod(shape[: reduced[0]]), [whole], math.prod(shape[reduced[-1] + 1 :]))


def _pool_axis(pool: Node, number: int, size: Extent) -> PoolAxis:
    outputs = pool.shape[1 + number]

    def adaptive(at: Index) -> tuple[Index, Index, Index]:
        start = at * size // outputs
        length = ceil_div((at + 1) * size, outputs) - start
        return start, length, length

    if "adaptive" in pool.op:
        return PoolAxis(size, outputs, adaptive, ceil_div(typical(size), typical(outputs)))
    window = window_of(pool.attrs, pool.attrs.pool_size)
    taps, gap = window.kernel[number], window.dilation[number]

    def sliding(at: Index) -> tuple[Index, Index, Index]:
        start = at * window.strides[number] - window.before[number]

        def taps_before(end: Extent) -> Index:
            return least(ceil_div(most(end - start, 0), gap), taps)

        skipped = taps_before(0)
        inside = taps_before(size) - skipped
        counted = taps_before(size + window.after[number]) if pool.attrs.count_include_pad else inside
        return start + skipped * gap, inside, most(counted, 1)

    return PoolAxis(size, outputs, sliding, taps, gap)
