"""3x3 convolution by Winograd's F(4x4, 3x3), in integers and exact.

A 4x4 patch of output takes 36 products a channel pair where the direct way takes 144. The factors need 16 bits,
so a dot does half as many; that leaves half the work, or a quarter on a CPU with no VNNI.

With d a 6x6 patch of input and g a filter, 576 * total = A' [(G g G') * (B' d B)] A. The right side wraps in
int32. Since 576 = 9 * 64 and 9 has an inverse modulo 2**32, it still gives the total modulo 2**26, which is the
total itself if that is known to lie within +-2**25. `applies` checks that bound, from the weights.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from bridge.relay_ops.window import Window
from bridge.targets.cpu.product.driver import Product, Task
from bridge.targets.cpu.product.lhs.base import ConsecutiveRows, Tile
from bridge.targets.cpu.product.lhs.image import Band, ImageRows
from bridge.targets.cpu.product.operands import Operand
from bridge.targets.cpu.product.tiling import ChooseTiling, ProductShape
from bridge.targets.cpu.product.winograd.filters import POSITIONS, SPAN, Filters, FreshFilters, StoredFilters
from bridge.targets.cpu.vector.expressions import cast
from bridge.targets.cpu.vector.isa import Dot, Isa
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.kernel.code import Code, Expr, Index, ceil_div, least, round_up

_PATCH = 4
_INVERSE_OF_9 = pow(9, -1, 2**32)
_FEWEST_CHANNELS = 32
_FEWEST_FOR_STORED, _FEWEST_FOR_FRESH = 32, 12
"""Patches in an image. Beside VNNI's direct products, transforming filters on each call would gain too little."""


def _patches(output: tuple[int, ...]) -> int:
    return math.prod(ceil_div(size, _PATCH) for size in output)


def applies(isa: Isa, window: Window, image: tuple[int, ...], weights: np.ndarray, zero_point: int) -> bool:
    """`weights` are centered, and `zero_point` is that of the input as uint8."""
    if (window.kernel, window.strides, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return False
    output = window.output(image[1:3])
    patches = _patches(output)
    if (
        patches < (_FEWEST_FOR_STORED if isa.has_byte_dot else _FEWEST_FOR_FRESH)
        or math.prod(output) < 12 * patches
        or min(weights.shape[:2]) < _FEWEST_CHANNELS
    ):
        return False
    filters = weights.reshape(len(weights), -1).astype("int64")
    above, below = np.maximum(filters, 0).sum(1), np.maximum(-filters, 0).sum(1)
    reaches = (255 - zero_point, zero_point)
    worst = max((above * reaches[i] + below * reaches[1 - i]).max() for i in (0, 1))
    return bool(worst < 2**25 and np.abs(filters).max() * 144 < 2**15)


def write_winograd(
    operand: Operand, image: tuple[int, ...], window: Window, weights: np.ndarray, choose: ChooseTiling
) -> str:
    isa, output = operand.writer.isa, window.output(image[1:3])
    after = tuple(pad + -size % _PATCH for pad, size in zip(window.after, output, strict=True))
    patches = Window((SPAN, SPAN), (_PATCH, _PATCH), window.before + after, (1, 1))
    left, dot = _Patches(Band(operand, Dot(isa, "uint8"), image, patches)), Dot(isa, "int16")
    is_stored = _patches(output) >= _FEWEST_FOR_STORED
    right = (StoredFilters if is_stored else FreshFilters)(operand, weights)
    shape = ProductShape(
        "Winograd" if is_stored else "small Winograd",
        dot,
        1,
        left.rows,
        1,
        len(weights),
        POSITIONS * left.words,
        left.row_size,
        operand.writer.cores,
    )
    kernel = _Winograd(shape, left, right, choose(shape))
    sums = weights.reshape(len(weights), -1).sum(1, dtype="int64")
    kernel.terms = operand.writer.constant((-576 * operand.zero_point * sums).astype("int32"))
    kernel.output = (image[0], *output, len(weights))
    return kernel.write()


def _spread(code: Code, d: list[Expr]) -> list[Expr]:
    """B' d. Codes grow at most tenfold, so two rounds fit 16 bits."""
    even, odd = code.let(d[4] - (d[2] << 2)), code.let(d[3] - (d[1] << 2))
    near, far = code.let(d[4] - d[2]), code.let((d[3] - d[1]) << 1)
    results = [
        ((d[0] - d[2]) << 2) + near,
        even + odd,
        even - odd,
        near + far,
        near - far,
        d[5] - d[3] - (far << 1),
    ]
    return [code.let(each) for each in results]


def _combine(code: Code, m: list[Expr]) -> list[Expr]:
    """A' m."""
    a, b, c, d = (code.let(each) for each in (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]))
    return [code.let(each) for each in (m[0] + a + c, b + (d << 1), a + (c << 2), b + (d << 3) + (m[5] << 2))]


def _both_ways(
    code: Code,
    transform: Callable[[Code, list[Expr]], list[Expr]],
    load: Callable[[int, int], Expr],
    store: Callable[[int, int, Expr], None],
) -> None:
    columns = [transform(code, [load(y, x) for y in range(SPAN)]) for x in range(SPAN)]
    for y, row in enumerate(zip(*columns, strict=True)):
        for x, value in enumerate(transform(code, list(row))):
            store(y, x, value)


class _Patches(ConsecutiveRows):
    """B' d B for a block of patches, as (position, patch, channel)."""

    def __init__(self, band: Band) -> None:
        self.band, self.writer, self.windows = band, band.writer, ImageRows(band, groups=1)
        self.rows, self.words = self.windows.rows, ceil_div(band.shape[3], 2)
        self.pitch = round_up(4 * self.words, self.writer.isa.width)
        self.row_size = POSITIONS * self.pitch

    def reserve(self, rows: int) -> None:
        self.windows.reserve(rows)
        self.capacity = rows
        self.plane = (
            rows * self.pitch | CACHE_LINE
        )  # An odd count of lines, so that planes differ in cache set.
        self.planes = self.writer.scratch(POSITIONS * self.plane)

    def stage_rows(self, batch: Index, first: Index, count: Index) -> Index:
        code, band, lanes = self.writer.code, self.band, 2 * self.writer.isa.lanes
        self.windows.stage_rows(batch, first, count)
        with code.loop(count, "patch") as patch:
            corner = self.windows.corner(first, first + patch)
            with code.loop(self.pitch // (2 * lanes), "channels") as number:
                source = (corner + number * lanes).pinned()
                target = (self.planes + (patch * self.pitch + number * 2 * lanes)).pinned()
                _both_ways(
                    code,
                    _spread,
                    lambda y, x: code.let(
                        cast("int16", (source + (y * band.pitch + x * band.pixel_size)).load("uint8", lanes))
                    ),
                    lambda y, x, value: (target + (y * SPAN + x) * self.plane).store(value),
                )
        return count * self.row_size

    def tile(self, batch: Index, first: Index, number: Index, rows: list[Index]) -> Tile:
        return Tile(
            number,
            [row - first for row in rows],
            [self.planes + (row - first) * self.pitch for row in rows],
            [],
        )


class _Winograd(Product):
    left: _Patches
    right: Filters
    terms: Pointer
    output: tuple[int, ...]

    def allocate(self) -> None:
        super().allocate()
        self.pitch = 4 * self.width
        self.plane = self.left.capacity * self.pitch | CACHE_LINE
        self.products = self.writer.scratch(POSITIONS * self.plane)
        self.totals = self.writer.scratch(_PATCH * _PATCH * self.pitch)

    def write_task(self, task: Task) -> None:
        code, left = self.code, self.left
        for position, weights in self.right.positions(task.column):
            at_position = dataclasses.replace(task, weights=weights)
            upcoming = weights + left.words * self.word_size
            for tile in left.tiles(0, task.first_tile, task.end_tile):
                in_plane = dataclasses.replace(
                    tile, starts=[each + position * left.plane for each in tile.starts]
                )
                totals = self.multiply(at_position, in_plane, upcoming, left.words)
                for row, vectors in zip(tile.rows, totals, strict=True):
                    target = (self.products + (position * self.plane + row * self.pitch)).pinned()
                    for number, vector in enumerate(vectors):
                        (target + number * self.dot.isa.width).store(vector)
        first, count = left.span(task.first_tile, task.end_tile)
        with code.loop(count, "patch") as patch:
            self._recover_totals(task, patch)
            self._emit_patch(task, first + patch)

    def _recover_totals(self, task: Task, patch: Index) -> None:
        code, isa = self.code, self.dot.isa
        with code.loop(ceil_div(task.columns, isa.lanes), "vector") as number:
            source = (self.products + (patch * self.pitch + number * isa.width)).pinned()

            def load(y: int, x: int) -> Expr:
                product = (source + (y * SPAN + x) * self.plane).load("int32", isa.lanes)
                if (y, x) != (1, 1):
                    return product
                # This product reaches every output once, so it can carry the zero point's term.
                return code.let(
                    product + (self.terms + (4 * task.column + number * isa.width)).load("int32", isa.lanes)
                )

            def store(y: int, x: int, value: Expr) -> None:
                (self.totals + ((y * _PATCH + x) * self.pitch + number * isa.width)).store(
                    value * _INVERSE_OF_9 >> 6
                )

            _both_ways(code, _combine, load, store)

    def _emit_patch(self, task: Task, patch: Index) -> None:
        code, isa = self.code, self.dot.isa
        image, *corner = code.digits(patch, self.output[0], *self.left.band.output)
        top, start = (code.let(each * _PATCH) for each in corner)
        height, width = (
            least(size - at, _PATCH) if size % _PATCH else _PATCH
            for size, at in zip(self.output[1:3], (top, start), strict=True)
        )
        with code.loop(height, "y") as y, code.loop(width, "x") as x:
            source = self.totals + (y * _PATCH + x) * self.pitch
            totals = [(source + 4 * at).load("int32", isa.lanes) for at in range(0, task.columns, isa.lanes)]
            self.emit(task, self.output, (image, top + y, start + x), totals)
