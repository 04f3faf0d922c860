"""Pooling in any number of dimensions, and reductions over middle axes. A thread takes a run of channels."""

import contextlib
import math

import numpy as np

from relay_ops.graph import Node
from relay_ops.views import axes_of
from targets.anchors import PoolAxis, pool_axis
from targets.code import Expr, Index
from targets.cuda.arithmetic import exactly, number
from targets.cuda.grid import int32
from targets.cuda.normalize import COMBINE, write_row_reduction
from targets.cuda.writer import Place, Writer, vector_count


def write_reduction(writer: Writer, anchor: Node) -> str:
    shape, axes = anchor.inputs[0].shape, axes_of(anchor)
    outer, inner = math.prod(shape[: axes[0]]), math.prod(shape[axes[-1] + 1 :])
    if inner == 1:
        return write_row_reduction(writer, anchor)
    length = anchor.inputs[0].size // anchor.size
    _write(writer, anchor.op, outer, [PoolAxis(length, np.array([[0, length, length]], "int32"))], inner)
    return "column reduction"


def write_pool(writer: Writer, anchor: Node) -> str:
    batches, *image, channels = anchor.inputs[0].shape
    axes = [pool_axis(anchor, axis, size) for axis, size in enumerate(image)]
    _write(writer, "max" if "max" in anchor.op else "mean", batches, axes, channels)
    return "pool"


def _write(writer: Writer, kind: str, batches: int, axes: list[PoolAxis], channels: int) -> None:
    code, term, (combine, start) = writer.code, writer.group.operands[0], COMBINE[kind]
    source = (batches, *(axis.size for axis in axes), channels)
    result = (batches, *(len(axis.windows) for axis in axes), channels)
    count = vector_count(channels, term.dtype)
    with code.each(*result[:-1], channels // count) as (batch, *pixel, run):
        entries = [writer.constant(axis.windows) + 3 * at for axis, at in zip(axes, pixel, strict=True)]
        windows = [[code.let(entry[i]) for i in range(3)] for entry in entries]
        initial = number(start) if term.dtype == "float32" else int32(int(np.iinfo(term.dtype).min))
        running = code.filled(count, initial, "running")
        with contextlib.ExitStack() as loops:
            taps = []
            for axis, (first, length, _) in zip(axes, windows, strict=True):
                # Along the last axis, several loads are in flight at once.
                longest = int(axis.windows[:, 1].max())
                unroll = min(longest, 8) if axis is axes[-1] else 1
                tap = loops.enter_context(code.repeat(max(longest, 1), "tap", unroll=max(unroll, 1)))
                if axis.windows[:, 1].min() < max(longest, 1):
                    loops.enter_context(code.when(tap < length))
                taps.append(first + tap * axis.step)
            values = writer.read(term, Place(source, (batch, *taps, run * count), count))
            with code.unrolled(count) as i:
                running[i] = combine(running[i], values(i))

        def value(i: Index) -> Expr:
            if kind != "mean":
                return running[i]
            return exactly(running[i] / int32(math.prod(each[2] for each in windows)).astype("float32"))

        writer.emit(Place(result, (batch, *pixel, run * count), count), value)
