"""Depthwise convolution. A thread takes a few channels of a few pixels in a line, whose windows overlap."""

import contextlib
import math

import numpy as np

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import centered_weights, geometry, input_zero_points
from bridge.relay_ops.sizes import typical
from bridge.targets.cuda.device import runs
from bridge.targets.cuda.device.formulas import fma, number
from bridge.targets.cuda.device.grid import below, clamped, int32, within
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.kernel.code import Index, ceil_div
from bridge.targets.kernel.problems import Convolution, problem_of
from bridge.targets.kernel.writer import Span

_CHANNELS = 4
_MOST_COLUMNS = 16
"""The pixels of one line that a thread may hold."""


def is_depthwise(product: Node) -> bool:
    conv = problem_of(product)
    return isinstance(conv, Convolution) and conv.is_depthwise and conv.window.kernel[-1] <= _MOST_COLUMNS


def write_depthwise(writer: CudaWriter, anchor: Node) -> str:
    code, (window, channels), image = writer.code, geometry(anchor), anchor.inputs[0].shape
    is_float, count, width = anchor.dtype == "float32", math.gcd(channels, _CHANNELS), anchor.shape[-2]
    taps, stride, gap = window.kernel[-1], window.strides[-1], window.dilation[-1]

    def columns_under(pixels: int) -> list[int]:
        return sorted({pixel * stride + tap * gap for pixel in range(pixels) for tap in range(taps)})

    pixels = next(
        size for size in (4, 2, 1) if size <= typical(width) and len(columns_under(size)) <= _MOST_COLUMNS
    )
    columns, pieces = columns_under(pixels), ceil_div(width, pixels)
    by_tap = np.ascontiguousarray(centered_weights(anchor).reshape(channels, -1).T, anchor.dtype)
    nothing = number(0) if is_float else int32(0)

    with code.parallel(*anchor.shape[:-2], pieces, channels // count) as (batch, *line, piece, run):
        channel, zeros = code.let(run * count), np.broadcast_to(input_zero_points(anchor), channels)
        zero_point = runs.load(
            writer.constant(zeros.astype(anchor.dtype)) + channel, anchor.dtype, count, count
        )
        accumulators = code.filled(pixels * count, nothing, "accumulators")
        with contextlib.ExitStack() as loops:
            first_tap: Index = 0
            source = []
            for axis, at in enumerate(line):
                extent = window.kernel[axis]
                tap = loops.enter_context(code.repeat(extent, "tap", unroll=extent if extent <= 3 else 1))
                source.append(
                    int32(at * window.strides[axis] + tap * window.dilation[axis] - window.before[axis])
                )
                loops.enter_context(code.when(within(source[-1], image[1 + axis])))
                first_tap = first_tap * extent + tap

            seen = code.filled(len(columns) * count, nothing, "seen")
            for slot, column in enumerate(columns):
                x = code.let(int32(piece * pixels * stride + column - window.before[-1]))
                with code.when(within(x, image[-2])):
                    values = writer.read(
                        writer.group.operands[0], Span(image, (batch, *source, x, channel), count)
                    )
                    with code.unrolled(count) as i:
                        seen[slot * count + i] = values(i) if is_float else values(i) - zero_point(i)
            for tap in range(taps):
                start = writer.constant(by_tap) + ((first_tap * taps + tap) * channels + channel)
                weights = runs.load(start, anchor.dtype, count, count)
                with code.unrolled(count) as i:
                    for pixel in range(pixels):
                        value = seen[columns.index(pixel * stride + tap * gap) * count + i]
                        accumulator = accumulators + (pixel * count + i)
                        accumulator[0] = (
                            fma(value, weights(i), accumulator[0])
                            if is_float
                            else value * weights(i) + accumulator[0]
                        )

        with code.unrolled(pixels, "pixel") as pixel:
            x = code.let(piece * pixels + pixel)
            span = Span(anchor.shape, (batch, *line, clamped(x, width, pieces * pixels), channel), count)
            writer.emit(span, lambda i: accumulators[pixel * count + i], below(x, width, pieces * pixels))
    return f"depthwise, {pixels} pixels of {count} channels a thread"
