"""Pools and reductions in the one form that every backend's kernel takes."""

import math
from dataclasses import dataclass

import numpy as np

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.views import axes_of
from bridge.relay_ops.traits import Trait
from bridge.relay_ops.window import window_of
from bridge.targets.kernel.code import ceil_div


@dataclass(frozen=True)
class PoolAxis:
    size: int
    windows: np.ndarray
    """For each output position: the first source position, how many there are, and an average's divisor."""
    step: int = 1


@dataclass(frozen=True)
class Pooling:
    """A "sum", "mean", "max" or "min" over windows of (batch, *axes, channel)."""

    kind: str
    batches: int
    axes: list[PoolAxis]
    channels: int

    @property
    def source(self) -> tuple[int, ...]:
        return (self.batches, *(axis.size for axis in self.axes), self.channels)

    @property
    def result(self) -> tuple[int, ...]:
        return (self.batches, *(len(axis.windows) for axis in self.axes), self.channels)


def pooling_of(anchor: Node) -> Pooling:
    """A pool, or a reduction as a pool with one window."""
    shape = anchor.inputs[0].shape
    if anchor.has(Trait.POOL):
        axes = [_pool_axis(anchor, number, size) for number, size in enumerate(shape[1:-1])]
        return Pooling("max" if anchor.has(Trait.SELECTS) else "mean", shape[0], axes, shape[-1])
    reduced, length = axes_of(anchor), anchor.inputs[0].size // anchor.size
    whole = PoolAxis(length, np.array([[0, length, length]], "int32"))
    return Pooling(anchor.op, math.prod(shape[: reduced[0]]), [whole], math.prod(shape[reduced[-1] + 1 :]))


def _pool_axis(pool: Node, number: int, size: int) -> PoolAxis:
    outputs, windows = pool.shape[1 + number], []
    if "adaptive" in pool.op:
        bounds = [(i * size // outputs, ceil_div((i + 1) * size, outputs)) for i in range(outputs)]
        return PoolAxis(size, np.array([(start, end - start, end - start) for start, end in bounds], "int32"))
    window = window_of(pool.attrs, pool.attrs.pool_size)
    for i in range(outputs):
        start = i * window.strides[number] - window.before[number]
        taps = range(start, start + window.spans[number], window.dilation[number])
        inside = [tap for tap in taps if 0 <= tap < size]
        counted = (
            [tap for tap in taps if tap < size + window.after[number]]
            if pool.attrs.count_include_pad
            else inside
        )
        windows.append((inside[0] if inside else 0, len(inside), max(len(counted), 1)))
    return PoolAxis(size, np.array(windows, "int32"), window.dilation[number])
