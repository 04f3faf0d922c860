"""3x3 convolution by Winograd's F(4x4, 3x3), in integers and exact.

A 4x4 patch of output takes 36 products a channel pair where the direct way takes 144. The factors need 16 bits,
so a dot does half as many; that leaves half the work, or a quarter on a CPU with no VNNI.

With d a 6x6 patch of input and g a filter, 576 * accumulator = A' [(G g G') * (B' d B)] A. The right side wraps in
int32. Since 576 = 9 * 64 and 9 has an inverse modulo 2**32, it still gives the accumulator modulo 2**26, which is the
accumulator itself if that is known to lie within +-2**25. `is_exact` checks that bound, from the weights.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from bridge.relay_ops.ir.products import zero_point_terms
from bridge.relay_ops.sizes import Extent, Shape
from bridge.relay_ops.window import Window
from bridge.targets.cpu.product.driver import PanelTask, ProductKernel
from bridge.targets.cpu.product.lhs.base import ConsecutiveRows, RegisterTile
from bridge.targets.cpu.product.lhs.image import Band, ImageRows
from bridge.targets.cpu.product.operands import Operand
from bridge.targets.cpu.product.tiling import Algorithm, ProductShape, Tiling
from bridge.targets.cpu.product.winograd.filters import POSITIONS, SPAN, Filters, FreshFilters, StoredFilters
from bridge.targets.cpu.vector.expressions import cast
from bridge.targets.cpu.vector.isa import Dot, Isa
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.kernel.code import Code, Expr, Index, ceil_div, least, round_up
from bridge.targets.kernel.problems import Convolution

_PATCH = 4
_INVERSE_OF_9 = pow(9, -1, 2**32)


def patches_in(conv: Convolution) -> Extent:
    """Of one output image."""
    return math.prod(ceil_div(size, _PATCH) for size in conv.output)


def fits_window(conv: Convolution) -> bool:
    window = conv.window
    return conv.groups == 1 and (window.kernel, window.strides, window.dilation) == ((3, 3), (1, 1), (1, 1))


def is_exact(centered: np.ndarray, zero_point: int) -> bool:
    """Whether no accumulator can leave +-2**25, nor a transformed filter int16. The input is taken as uint8."""
    filters = centered.reshape(len(centered), -1).astype("int64")
    above, below = np.maximum(filters, 0).sum(1), np.maximum(-filters, 0).sum(1)
    reaches = (255 - zero_point, zero_point)
    worst = max((above * reaches[i] + below * reaches[1 - i]).max() for i in (0, 1))
    return bool(worst < 2**25 and np.abs(filters).max() * 144 < 2**15)


def patch_pitch(isa: Isa, channels: int) -> int:
    """Bytes of one transformed patch at one position."""
    return round_up(4 * ceil_div(channels, 2), isa.width)


def write_winograd(
    image: Operand, conv: Convolution, weights: np.ndarray, shape: ProductShape, tiling: Tiling
) -> None:
    after = tuple(pad + -size % _PATCH for pad, size in zip(conv.window.after, conv.output, strict=True))
    patches = Window((SPAN, SPAN), (_PATCH, _PATCH), conv.window.before + after, (1, 1))
    left = _Patches(Band(image, Dot(image.writer.isa, "uint8"), conv.input_shape, patches))
    right = (StoredFilters if shape.algorithm is Algorithm.WINOGRAD else FreshFilters)(image, weights)
    terms = image.writer.constant(zero_point_terms(weights, 576 * image.zero_point))
    _Winograd(shape, left, right, tiling, terms, (conv.batches, *conv.output, conv.out_channels)).write()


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
    return [code.let(value) for value in results]


def _combine(code: Code, m: list[Expr]) -> list[Expr]:
    """A' m."""
    a, b, c, d = (code.let(value) for value in (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]))
    return [
        code.let(value) for value in (m[0] + a + c, b + (d << 1), a + (c << 2), b + (d << 3) + (m[5] << 2))
    ]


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
        self.pitch = patch_pitch(self.writer.isa, band.shape[3])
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

    def tile(self, batch: Index, first: Index, number: Index, rows: list[Index]) -> RegisterTile:
        return RegisterTile(
            number,
            [row - first for row in rows],
            [self.planes + (row - first) * self.pitch for row in rows],
            [],
        )


class _Winograd(ProductKernel):
    left: _Patches
    right: Filters

    def __init__(
        self,
        shape: ProductShape,
        left: _Patches,
        right: Filters,
        tiling: Tiling,
        terms: Pointer,
        output: Shape,
    ) -> None:
        super().__init__(shape, left, right, tiling)
        self.terms, self.output = terms, output

    def allocate(self) -> None:
        super().allocate()
        self.pitch = 4 * self.width
        self.plane = self.left.capacity * self.pitch | CACHE_LINE
        self.products = self.writer.scratch(POSITIONS * self.plane)
        self.accumulators = self.writer.scratch(_PATCH * _PATCH * self.pitch)

    def write_task(self, task: PanelTask) -> None:
        code, left = self.code, self.left
        for position, weights in self.right.positions(task.column):
            at_position = dataclasses.replace(task, weights=weights)
            upcoming = weights + left.words * self.word_size
            for tile in left.tiles(0, task.first_tile, task.end_tile):
                in_plane = dataclasses.replace(
                    tile, starts=[start + position * left.plane for start in tile.starts]
                )
                accumulators = self.multiply(at_position, in_plane, upcoming, left.words)
                for row, vectors in zip(tile.rows, accumulators, strict=True):
                    target = (self.products + (position * self.plane + row * self.pitch)).pinned()
                    for number, vector in enumerate(vectors):
                        (target + number * self.dot.isa.width).store(vector)
        first, count = left.span(task.first_tile, task.end_tile)
        with code.loop(count, "patch") as patch:
            self._recover_accumulators(task, patch)
            self._emit_patch(task, first + patch)

    def _recover_accumulators(self, task: PanelTask, patch: Index) -> None:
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
                (self.accumulators + ((y * _PATCH + x) * self.pitch + number * isa.width)).store(
                    value * _INVERSE_OF_9 >> 6
                )

            _both_ways(code, _combine, load, store)

    def _emit_patch(self, task: PanelTask, patch: Index) -> None:
        code, isa = self.code, self.dot.isa
        image, *corner = code.digits(patch, self.output[0], *self.left.band.output)
        top, start = (code.let(at * _PATCH) for at in corner)
        height, width = (
            least(size - at, _PATCH) if size % _PATCH else _PATCH
            for size, at in zip(self.output[1:3], (top, start), strict=True)
        )
        with code.loop(height, "y") as y, code.loop(width, "x") as x:
            source = self.accumulators + (y * _PATCH + x) * self.pitch
            accumulators = [
                (source + 4 * at).load("int32", isa.lanes) for at in range(0, task.columns, isa.lanes)
            ]
            self.emit(task, self.output, (image, top + y, start + x), accumulators)
