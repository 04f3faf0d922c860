"""Sample an image at the points of a grid. The taps of a block of points are found first, along the lanes."""

import itertools
import math

from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent
from bridge.targets.cpu.kernels.interpolation import blend
from bridge.targets.cpu.vector.chunks import Vectors
from bridge.targets.cpu.vector.expressions import cast, concat, kind_of, like, splat, unary
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Code, Expr, Index, ceil_div, index, least
from bridge.targets.kernel.interpolation import as_real, clipped
from bridge.targets.kernel.writer import Span

_BLOCK_POINTS = 256
_PITCH = 4 * _BLOCK_POINTS + CACHE_LINE


def _grid_taps(code: Code, sample: Node, grid: Expr, size: Extent) -> list[tuple[Expr, Expr]]:
    """Along one axis: positions in the image as int32, and their weights, which are 0 outside it."""
    attrs, extent = sample.attrs, as_real(size, kind_of(grid)[1])
    last = code.let(extent - 1.0)
    at = (grid + 1.0) * (last * 0.5) if attrs.align_corners else (grid + 1.0) * (extent * 0.5) - 0.5
    if attrs.padding_mode == "reflection":
        edge, period = (
            (0.0, tirx.Max(2.0 * last, like(grid, 1))) if attrs.align_corners else (-0.5, 2.0 * extent)
        )
        distance = code.let(unary("fabs", at - edge))
        within = code.let(distance - unary("trunc", distance / period) * period)
        at = tirx.Min(within, period - within) + edge
    at = code.let(at if attrs.padding_mode == "zeros" else clipped(at, last))
    whole = code.let(unary("floor" if attrs.method == "bilinear" else "nearbyint", at))
    taps = [(whole, like(at, 1))]
    if attrs.method == "bilinear":
        taps = [(whole, 1.0 - (at - whole)), (whole + 1.0, at - whole)]
    found = []
    for position, weight in taps:
        inside = code.let(clipped(position, last))
        found.append(
            (
                cast("int32", inside),
                code.let(weight * tirx.Select(tirx.EQ(inside, position), like(at, 1), like(at, 0))),
            )
        )
    return found


def write_grid_sample(writer: CpuWriter, anchor: Node) -> str:
    _GridSample(writer, anchor).write()
    return "grid sample"


class _GridSample:
    def __init__(self, writer: CpuWriter, anchor: Node) -> None:
        self.writer, self.code, self.lanes, self.anchor = writer, writer.code, writer.isa.lanes, anchor
        self.is_planar, self.taps = (
            anchor.attrs.layout == "NCHW",
            4 if anchor.attrs.method == "bilinear" else 1,
        )
        shape, self.points = anchor.inputs[0].shape, math.prod(anchor.inputs[1].shape[2:])
        self.batches, self.channels, self.height, self.width = (
            shape[at] for at in ((0, 1, 2, 3) if self.is_planar else (0, 3, 1, 2))
        )

    def write(self) -> None:
        writer, code = self.writer, self.code
        with writer.threads(
            self.batches * self.points * self.taps * (ceil_div(self.channels, self.lanes) + 2)
        ):
            self.table = writer.scratch(2 * self.taps * _PITCH)
            with writer.tasks(self.batches, ceil_div(self.points, _BLOCK_POINTS)) as (batch, block):
                first = code.let(block * _BLOCK_POINTS)
                count = code.let(least(self.points - first, _BLOCK_POINTS))
                self._find_taps(batch, first, count)
                (self._blend_planes if self.is_planar else self._blend_pixels)(batch, first, count)

    def _entries(self, point: Index) -> list[Pointer]:
        """For each tap, the number of its pixel. Its weight is a pitch further."""
        return [self.table + (2 * tap * _PITCH + 4 * point) for tap in range(self.taps)]

    def _find_taps(self, batch: Index, first: Index, count: Index) -> None:
        writer, shape = self.writer, (self.batches, 2, self.points)
        for span in writer.stretch(shape, (batch, 0), first, count, self.lanes):
            sides = []
            for axis, size in ((1, self.height), (0, self.width)):
                (grid,) = writer.evaluate(
                    writer.group.operands[1], span.at(shape, batch, axis, span.position[-1])
                ).vectors()
                sides.append(_grid_taps(self.code, self.anchor, grid, size))
            places = self._entries(span.position[-1] - first)
            for place, ((y, by_y), (x, by_x)) in zip(places, itertools.product(*sides), strict=True):
                place.store(y * splat(index(self.width).astype("int32"), self.lanes) + x)
                (place + _PITCH).store(by_y * by_x)

    def _blend_pixels(self, batch: Index, first: Index, count: Index) -> None:
        """With channels along the lanes."""
        writer, code, source = self.writer, self.code, (self.batches, self.height * self.width, self.channels)
        with code.loop(count, "point") as point:
            pixels = [code.let(cast("int64", place.load("int32"))) for place in self._entries(point)]
            weights = [
                code.let(splat((place + _PITCH).load("float32"), self.lanes))
                for place in self._entries(point)
            ]
            for span in writer.spans((self.batches, self.points, self.channels), (batch, first + point)):
                seen = (span.at(source, batch, pixel, span.position[-1]) for pixel in pixels)
                taps = zip(
                    *(writer.evaluate(writer.group.operands[0], each).vectors() for each in seen), strict=True
                )
                self._emit(span, [(weights, list(values)) for values in taps])

    def _blend_planes(self, batch: Index, first: Index, count: Index) -> None:
        """With points along the lanes, for images of few channels."""
        writer, source = self.writer, (self.batches, self.channels, self.height * self.width)
        with self.code.loop(self.channels, "channel") as channel:
            for span in writer.stretch(
                (*source[:2], self.points), (batch, channel), first, count, self.lanes
            ):
                places, values = self._entries(span.position[-1] - first), []
                for place in places:
                    pixels = (cast("int64", (place + 4 * lane).load("int32")) for lane in range(self.lanes))
                    values.append(
                        concat(
                            [
                                writer.element(writer.group.operands[0], source, batch, channel, at)
                                for at in pixels
                            ]
                        )
                    )
                self._emit(
                    span, [([(place + _PITCH).load("float32", self.lanes) for place in places], values)]
                )

    def _emit(self, span: Span, vectors: list[tuple[list[Expr], list[Expr]]]) -> None:
        """Each vector of results, from its taps' weights and values."""
        blends = []
        for weights, values in vectors:
            # What stands in for a pixel outside the image may be infinite.
            pairs = zip(weights, values, strict=True)
            kept = [
                tirx.Select(tirx.EQ(weight, like(weight, 0)), like(value, 0), value)
                for weight, value in pairs
            ]
            blends.append(self.code.let(blend(weights, kept)))
        self.writer.emit(span, Vectors(self.writer.lanes(span), "float32", blends))
