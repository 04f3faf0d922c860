"""Pooling in any number of dimensions, and reductions over middle axes. A thread takes a run of channels."""

import contextlib
import math

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import is_open
from bridge.relay_ops.traits import Trait
from bridge.targets.cuda.device.grid import int32
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.cuda.kernels.normalize import COMBINE, starting
from bridge.targets.kernel.code import Expr, Index, index
from bridge.targets.kernel.pooling import PoolAxis, Pooling, pooling_of
from bridge.targets.kernel.writer import Span


def write_pool(writer: CudaWriter, anchor: Node) -> str:
    _write(writer, pooling_of(anchor))
    return "pool" if anchor.has(Trait.POOL) else "column reduction"


def _window(writer: CudaWriter, axis: PoolAxis, at: Index) -> list[Expr]:
    if is_open(axis.size):  # An adaptive pool multiplies two extents.
        return [
            writer.code.let(index(part).astype("int32")) for part in axis.window(index(at).astype("int64"))
        ]
    entry = writer.constant(axis.windows) + 3 * at
    return [writer.code.let(entry[i]) for i in range(3)]


def _write(writer: CudaWriter, pooling: Pooling) -> None:
    kind, axes, channels = pooling.kind, pooling.axes, pooling.channels
    code, term, (combine, start) = writer.code, writer.group.operands[0], COMBINE[kind]
    source, result = pooling.source, pooling.result
    count = vector_count(channels, term.dtype)
    with code.parallel(*result[:-1], channels // count) as (batch, *pixel, run):
        windows = [_window(writer, axis, at) for axis, at in zip(axes, pixel, strict=True)]
        running = code.filled(count, starting(start, term.dtype), "running")
        with contextlib.ExitStack() as loops:
            taps = []
            for axis, (first, length, _) in zip(axes, windows, strict=True):
                # Along the last axis, several loads are in flight at once.
                longest = length if is_open(axis.size) else max(int(axis.windows[:, 1].max()), 1)
                unroll = (
                    max(min(axis.taps if is_open(axis.size) else longest, 8), 1) if axis is axes[-1] else 1
                )
                tap = loops.enter_context(code.repeat(longest, "tap", unroll=unroll))
                if not is_open(axis.size) and axis.windows[:, 1].min() < longest:
                    loops.enter_context(code.when(tap < length))
                taps.append(first + tap * axis.step)
            values = writer.read(term, Span(source, (batch, *taps, run * count), count))
            with code.unrolled(count) as i:
                running[i] = combine(running[i], values(i))

        def value(i: Index) -> Expr:
            if kind != "mean":
                return running[i].astype(term.dtype)
            return running[i] / int32(math.prod(window[2] for window in windows)).astype(term.dtype)

        writer.emit(Span(result, (batch, *pixel, run * count), count), value)
