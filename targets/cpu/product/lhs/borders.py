"""Convolution on small images, without the taps that see only padding.

On a 7x7 image a 3x3 window spends 18% of its products on padding, which adds nothing. Pixels are therefore
sorted by which taps they need, and each tile runs only those that some pixel of it needs.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from bridge.relay_ops.window import Window
from bridge.targets.cpu.product.lhs.base import Lhs, RegisterTile, Taps
from bridge.targets.cpu.product.lhs.image import Band
from bridge.targets.cpu.vector.expressions import cast
from bridge.targets.kernel.code import Index, ceil_div

Box = tuple[range, range]
"""The rows and columns of the window that are needed."""
BorderTiles = list[tuple[Box, list[tuple[int, int]]]]
"""Tiles, as their taps and their pixels."""


def _needed(window: Window, image: tuple[int, ...], axis: int) -> list[range]:
    found = []
    for at in range(window.output(image)[axis]):
        start, gap = at * window.strides[axis] - window.before[axis], window.dilation[axis]
        inside = [tap for tap in range(window.kernel[axis]) if 0 <= start + tap * gap < image[axis]] or [0]
        found.append(range(inside[0], inside[-1] + 1))
    return found


def _cover(boxes: list[Box]) -> Box:
    rows, columns = (
        range(min(r.start for r in axis), max(r.stop for r in axis)) for axis in zip(*boxes, strict=True)
    )
    return rows, columns


def plan_tiles(window: Window, image: tuple[int, ...], height: int) -> BorderTiles:
    needs = [_needed(window, image, axis) for axis in (0, 1)]
    classes: dict[Box, list[tuple[int, int]]] = {}
    for y, x in itertools.product(*(range(len(axis_needs)) for axis_needs in needs)):
        classes.setdefault((needs[0][y], needs[1][x]), []).append((y, x))
    plan: BorderTiles = []
    rest = []
    for box, pixels in classes.items():
        whole = len(pixels) // height * height
        plan += [(box, pixels[i : i + height]) for i in range(0, whole, height)]
        rest += pixels[whole:]
    rest.sort(key=lambda pixel: (needs[0][pixel[0]].start, -needs[0][pixel[0]].stop))
    for pixels in (rest[i : i + height] for i in range(0, len(rest), height)):
        # A short tile does its last pixel again.
        plan.append(
            (
                _cover([(needs[0][y], needs[1][x]) for y, x in pixels]),
                (pixels + pixels[-1:] * height)[:height],
            )
        )
    return sorted(plan, key=lambda tile: tile[1][0])


def products_in(plan: BorderTiles) -> int:
    """Taps times pixels."""
    return sum(math.prod(map(len, box)) * len(pixels) for box, pixels in plan)


class BorderRows(Lhs):
    """Each image is one batch of the product, and is staged whole."""

    def __init__(self, band: Band) -> None:
        self.band, self.writer, self.rows = band, band.writer, math.prod(band.output)
        self.words = ceil_div(band.shape[3], band.dot.k_step)
        self.starts_are_even = band.pixel_size % 2 == 0

    def arrange(self, height: int) -> list[Box]:
        """Fix the tiles. Returns the box of each tap set."""
        band, strides = self.band, self.band.window.strides
        self.plan = plan_tiles(band.window, band.shape[1:3], height)
        boxes = list(dict.fromkeys(box for box, _ in self.plan))
        records = [
            [boxes.index(box), *(part for axis in box for part in (axis.start, len(axis)))]
            + [y * band.output[1] + x for y, x in pixels]
            + [y * strides[0] * band.pitch + x * strides[1] * band.pixel_size for y, x in pixels]
            for box, pixels in self.plan
        ]
        self.records, self.height = np.array(records, "int32"), height
        return boxes

    def allocate(self, height: int, blocks: int) -> int:
        self.block = self.band.allocate(self.band.output[0], within_image=True)
        return len(self.plan)

    def stage(self, batch: Index, first: Index, end: Index) -> Index:
        lines = self.band.output[0]
        return self.band.stage(batch * lines, batch * lines + lines - 1)

    def tiles(self, batch: Index, first: Index, end: Index) -> Iterator[RegisterTile]:
        code, band, window = self.writer.code, self.band, self.band.window
        with code.loop(end - first, "tile") as number:
            record = self.writer.constant(self.records) + (first + number) * self.records[0].nbytes
            fields = [
                code.let(cast("int64", (record + 4 * i).load("int32"))) for i in range(self.records.shape[1])
            ]
            steps = (window.dilation[0] * band.pitch, window.dilation[1] * band.pixel_size)
            taps = [Taps(window.kernel[i], steps[i], *fields[1 + 2 * i : 3 + 2 * i]) for i in (0, 1)]
            rows, offsets = fields[5 : 5 + self.height], fields[5 + self.height :]
            yield RegisterTile(number, rows, [band.start + at for at in offsets], taps, tap_set=fields[0])
