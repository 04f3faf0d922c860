"""The left side of a convolution: a band of the input image, padded, in which windows are read in place.

All images of the batch count as one tall padded image, so a tile's rows may be any run of output pixels.
"""

import itertools
import math

import numpy as np
from tvm import tirx

from bridge.relay_ops.sizes import Extent, Shape, divides, is_open
from bridge.relay_ops.window import Window
from bridge.targets.cpu.product.lhs.base import ConsecutiveRows, RegisterTile, Taps
from bridge.targets.cpu.product.operands import Operand
from bridge.targets.cpu.vector.expressions import interleave, part
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Index, ceil_div, divide, index, least, modulo
from bridge.targets.kernel.terms import Term, is_gathered, loads, permuted

_MOST_PLANES = 4


def as_planes(term: Term, shape: Shape) -> Term | None:
    """The image as (batch, row, channel, column), if it has few channels and lies in memory that way."""
    planes = permuted(term, shape, (0, 1, 3, 2)) if shape[3] <= _MOST_PLANES and is_gathered(term) else None
    return None if planes is None or is_gathered(planes) else planes


def _rows_are_runs(window: Window, groups: int) -> bool:
    return groups == 1 and window.dilation[1] == 1


def run_length(window: Window, channels: int, groups: int) -> int:
    """The elements of a window that lie unbroken. Taking a whole row of it wastes least with few channels."""
    return channels * window.kernel[1] if _rows_are_runs(window, groups) else channels


class Band:
    def __init__(self, operand: Operand, dot: Dot, shape: Shape, window: Window) -> None:
        self.operand, self.dot, self.shape, self.window = operand, dot, shape, window
        self.writer, self.given_window = operand.writer, window
        _, height, width, channels = shape
        self.output = window.output((height, width))
        self.padded_height = height + window.before[0] + window.after[0]
        self.pixel_size = channels * dot.element_size
        self.pitch = (width + window.before[1] + window.after[1]) * self.pixel_size

    def top(self, line: Index) -> Index:
        """The first padded row under a line of output."""
        if self.shape[0] == 1:
            return line * self.window.strides[0]
        image, y = divide(line, self.output[0]), modulo(line, self.output[0])
        return image * self.padded_height + y * self.window.strides[0]

    def allocate(self, lines: Index, within_image: bool = False) -> tuple[Pointer, Index]:
        height, stride, span = self.output[0], self.window.strides[0], self.window.spans[0]
        if isinstance(lines, int) and not is_open(height):
            starts = range(1 if within_image or self.shape[0] == 1 else height)
            most = max(self.top(start + lines - 1) - self.top(start) for start in starts) + span
        else:  # From one image's last line to the next one's first is less than a stride and a span.
            crossings = least(ceil_div(index(lines) - 1, height), self.shape[0] - 1)
            most = self.writer.code.let((lines - 1) * stride + crossings * (span - 1) + span)
        self.start = self.writer.scratch(most * self.pitch)
        return self.start, most * self.pitch

    def stage(self, first_line: Index, last_line: Index) -> Index:
        """Returns how many bytes it wrote."""
        code, (batches, height, width, _) = self.writer.code, self.shape
        top, left = self.window.before
        first = code.let(self.top(first_line))
        count = code.let(self.top(last_line) - first + self.window.spans[0])
        with code.loop(count, "row") as row:
            to = (self.start + row * self.pitch).pinned()
            image, padded_y = code.digits(first + row, batches, self.padded_height)
            inside = (
                tirx.all(padded_y >= top, padded_y < top + height) if self.padded_height != height else True
            )
            with code.when(inside):
                self._pad(to, left * self.pixel_size)
                self._copy_row(image, code.let(padded_y - top), to + left * self.pixel_size)
                self._pad(to + (left + width) * self.pixel_size, self.window.after[1] * self.pixel_size)
            if inside is not True:
                with code.when(tirx.Not(inside)):
                    self._pad(to, self.pitch)
        return count * self.pitch

    def _pad(self, to: Pointer, size: Extent) -> None:
        code, run = self.writer.code, self.pixel_size if np.ndim(self.operand.zero_point) else size
        with code.loop(1 if run is size else size // run, "pixel") as pixel:
            for start, count in code.pieces(run, self.writer.isa.width):
                (to + (pixel * run + start)).store(self.operand.zeros(count // self.dot.element_size, start))

    def _copy_row(self, image: Index, y: Index, to: Pointer) -> None:
        writer, (batches, height, width, channels) = self.writer, self.shape
        if (planes := as_planes(self.operand.term, self.shape)) is not None:
            self._copy_planes(planes, image, y, to)
        elif channels % writer.isa.width == 0 or not self._is_flat():
            with writer.code.loop(width, "x") as x:
                for span in writer.spans(self.shape, (image, y, x)):
                    self.operand.read(span).store(
                        to + (x * channels + span.position[-1]) * self.dot.element_size
                    )
        else:
            for span in writer.spans((batches, height, width * channels), (image, y)):
                self.operand.read(span).store(to + span.position[-1] * self.dot.element_size)

    def _is_flat(self) -> bool:
        """Whether a whole row can be read without regard to where its pixels begin."""
        row = self.shape[2] * self.shape[3]
        return all(
            divides(row, load.layout.innermost[0]) or not load.layout.modes
            for load in loads(self.operand.term)
        )

    def _copy_planes(self, planes: Term, image: Index, y: Index, to: Pointer) -> None:
        writer, (batches, height, width, channels) = self.writer, self.shape
        shape = (batches, height, channels, width)
        for span in writer.spans(
            shape, (image, y, 0)
        ):  # A tail writes past the row, where later stores follow.
            start, count = span.position[-1], span.count
            chunks = [
                self.operand.read(span.at(shape, image, y, at, start), planes) for at in range(channels)
            ]
            is_bytes = self.dot.takes_bytes
            registers = [[chunk.packed()] if is_bytes else chunk.vectors() for chunk in chunks]
            counts = [count] if is_bytes else chunks[0].lanes.counts
            for number, (used, *rows) in enumerate(zip(counts, *registers, strict=True)):
                pixel = start + number * writer.isa.lanes
                (to + pixel * self.pixel_size).store(part(interleave(rows), 0, used * channels))


class ImageRows(ConsecutiveRows):
    """A convolution as a matrix product, whose rows are output pixels."""

    may_step_back = True

    def __init__(self, band: Band, groups: int) -> None:
        self.band, window, channels = band, band.given_window, band.shape[3] // groups
        self.writer, self.rows = band.writer, band.shape[0] * math.prod(band.output)
        self.taps = [Taps.all(window.kernel[0], window.dilation[0] * band.pitch)]
        self.run = run_length(window, channels, groups)
        if not _rows_are_runs(window, groups):
            self.taps.append(Taps.all(window.kernel[1], window.dilation[1] * band.pixel_size))
        self.words = ceil_div(self.run, band.dot.k_step)
        self.group_size = channels * band.dot.element_size if groups > 1 else 0
        self.starts_are_even = channels * band.dot.element_size % 2 == 0

    def reserve(self, rows: int) -> None:
        self.block = self.band.allocate(ceil_div(rows - 1, self.band.output[1]) + 1)

    def stage_rows(self, batch: Index, first: Index, count: Index) -> Index:
        width = self.band.output[1]
        return self.band.stage(divide(first, width), divide(first + count - 1, width))

    def corner(self, first: Index, row: Index) -> Pointer:
        """Where a pixel's window starts, in the block that starts at pixel `first`."""
        band, width = self.band, self.band.output[1]
        down = band.top(divide(row, width)) - band.top(divide(first, width))
        across = modulo(row, width) * band.window.strides[1]
        return (band.start + (down * band.pitch + across * band.pixel_size)).pinned()

    def tile(self, batch: Index, first: Index, number: Index, rows: list[Index]) -> RegisterTile:
        band, width = self.band, self.band.output[1]
        if is_open(*band.output):
            return RegisterTile(number, rows, self._walk(first, rows), self.taps)
        if isinstance(rows[0], int) or len(rows) > width:
            return RegisterTile(number, rows, [self.corner(first, row) for row in rows], self.taps)
        # A tile crosses the end of a line at most once, which spares each of its rows a division.
        code, step = self.writer.code, band.window.strides[1] * band.pixel_size
        line, corner = code.let(divide(rows[0], width)), self.corner(first, rows[0])
        starts = [corner + i * step for i in range(len(rows))]
        if width % len(rows):
            left = code.let((line + 1) * width - rows[0])
            jump = code.let(index((band.top(line + 1) - band.top(line)) * band.pitch - width * step))
            starts = [
                (start + tirx.Select(left <= i, jump, index(0))).pinned() for i, start in enumerate(starts)
            ]
        return RegisterTile(number, rows, starts, self.taps)

    def _walk(self, first: Index, rows: list[Index]) -> list[Pointer]:
        """The corners of neighbouring pixels, which may pass any number of ends of lines and of images."""
        code, band, (height, width) = self.writer.code, self.band, self.band.output
        down, across = band.window.strides[0] * band.pitch, band.window.strides[1] * band.pixel_size
        corner = self.corner(first, rows[0])
        _, y, x = code.digits(rows[0], band.shape[0], height, width)
        offsets = [code.register(corner.offset + i * across) for i in range(len(rows))]
        with code.when(index(x + len(rows)) > width):
            for earlier, offset in itertools.pairwise(offsets):
                ends_line = code.let(tirx.EQ(index(x + 1), index(width)))
                ends_image = code.let(tirx.And(ends_line, tirx.EQ(index(y + 1), index(height))))
                step = tirx.Select(ends_line, index(down - (width - 1) * across), index(across))
                gap = tirx.Select(
                    ends_image, index(band.padded_height * band.pitch - height * down), index(0)
                )
                offset.set(earlier.value + step + gap)
                x = code.let(tirx.Select(ends_line, index(0), index(x + 1)))
                y = code.let(tirx.Select(ends_image, index(0), y + ends_line.astype("int64")))
        return [(band.start + offset.value).pinned() for offset in offsets]
