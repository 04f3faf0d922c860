"""Pooling in any number of dimensions, and reductions over middle axes. A thread takes a run of channels."""

import contextlib
import math

import numpy as np

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.traits import Trait
from bridge.targets.cuda.device.formulas import exactly, number
from bridge.targets.cuda.device.grid import int32
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.cuda.kernels.normalize import COMBINE
from bridge.targets.kernel.code import Expr, Index
from bridge.targets.kernel.pooling import Pooling, pooling_of
from bridge.targets.kernel.writer import Span


def write_pool(writer: CudaWriter, anchor: Node) -> str:
    _write(writer, pooling_of(anchor))
    return "pool" if anchor.has(Trait.POOL) else "column reduction"


def _write(writer: CudaWriter, pooling: Pooling) -> None:
    kind, axes, channels = pooling.kind, pooling.axes, pooling.channels
    code, term, (combine, start) = writer.code, writer.group.operands[0], COMBINE[kind]
    source, result = pooling.source, pooling.result
    count = vector_count(channels, term.dtype)
    with code.parallel(*result[:-1], channels // count) as (batch, *pixel, run):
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
            values = writer.read(term, Span(source, (batch, *taps, run * count), count))
            with code.unrolled(count) as i:
                running[i] = combine(running[i], values(i))

        def value(i: Index) -> Expr:
            if kind != "mean":
                return running[i]
            return exactly(running[i] / int32(math.prod(window[2] for window in windows)).astype("float32"))

        writer.emit(Span(result, (batch, *pixel, run * count), count), value)
