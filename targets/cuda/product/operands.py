"""The sides of a product, each as rows that run along the depth: matrices, and the windows of an image."""

import math
from dataclasses import dataclass

from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.targets.cuda.device import runs
from bridge.targets.cuda.device.grid import VECTOR, Pointer, all_of, clamped, int32, within
from bridge.targets.cuda.device.writer import CudaWriter, aligned_run
from bridge.targets.kernel.code import Expr, Index, round_up
from bridge.targets.kernel.problems import Convolution
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Load, Term
from bridge.targets.kernel.writer import Span


def _word_of(writer: CudaWriter, dtype: str, zero_point: int) -> Expr:
    """Four bytes that stand for real zeros."""
    if dtype == "float32":
        return int32(0)
    return writer.scalar(int.from_bytes(bytes([zero_point % 256] * 4), signed=True), "int32")


def stored_piece(matrix: Term, k: int) -> int:
    """The bytes of a row that lie unbroken in memory just as the product takes them, or 0 if less than a word."""
    if not isinstance(matrix, Load) or matrix.dtype == "int16":
        return 0
    size = size_of(matrix.dtype)
    run = size * aligned_run(matrix.layout, math.gcd(k, VECTOR // size))
    return run if run >= 4 else 0


def element_size(dtype: str) -> int:
    """An element's bytes in shared memory. int16 codes are multiplied a byte at a time."""
    return 4 if dtype == "float32" else 1


def matrix_piece(matrix: Term, k: int) -> int:
    """The bytes that a thread fetches at once."""
    return stored_piece(matrix, k) or max(math.gcd(k * element_size(matrix.dtype), VECTOR), 4)


@dataclass(frozen=True)
class ImageLayout:
    """How the product reads an image: in place if its pixels are whole aligned words, else from a padded copy."""

    is_in_place: bool
    shape: tuple[int, ...]
    layout: Layout
    channels: int
    """Those of one group, as stored."""
    piece: int

    @staticmethod
    def of(term: Term, conv: Convolution) -> "ImageLayout":
        shape, size, given = conv.input_shape, size_of(term.dtype), conv.in_channels // conv.groups
        channels = round_up(given, 4 // size)
        most = math.gcd(channels, VECTOR // size)
        if isinstance(term, Load) and (axes := term.layout.split(shape)) is not None:
            is_strided = all(len(axis.modes) <= 1 for axis in axes) and term.layout.innermost[1] == 1
            run = aligned_run(term.layout, most)
            if is_strided and size * math.gcd(given, run) >= 4:
                return ImageLayout(True, shape, term.layout, channels, size * run)
        shape = (*shape[:-1], conv.groups * channels)
        layout = Layout.contiguous(math.prod(shape))
        return ImageLayout(False, shape, layout, channels, size * aligned_run(layout, most))


@dataclass(frozen=True)
class Matrix:
    """A term taken as (batch, row, depth). Past the depth it reads as its zero point."""

    writer: CudaWriter
    term: Term
    shape: tuple[int, int, int]
    zero_point: int = 0
    digit: int = 0
    """Which byte of int16 codes this is. They count from the least code, so that both bytes are unsigned."""

    @property
    def dtype(self) -> str:
        return "uint8" if self.term.dtype == "int16" else self.term.dtype

    @property
    def rows(self) -> int:
        return self.shape[1]

    @property
    def depth(self) -> int:
        return self.shape[2]

    @property
    def is_stored(self) -> bool:
        return stored_piece(self.term, self.depth) > 0

    @property
    def piece(self) -> int:
        return matrix_piece(self.term, self.depth)

    def zeros(self) -> Expr:
        return _word_of(self.writer, self.dtype, self.zero_point)

    def locate(self, batch: Index, row: Index, k: Index) -> tuple[Pointer, Expr | bool]:
        assert isinstance(self.term, Load)
        return self.writer.address(self.term, Span(self.shape, (batch, row, k))), True

    def compute(self, words: Pointer, batch: Index, row: Index, k: Index) -> None:
        """One piece that starts inside the depth, by way of registers."""
        writer, count = self.writer, self.piece // size_of(self.dtype)

        def digit(code: Expr) -> Expr:
            return (code + 2**15) >> 8 * self.digit if self.term.dtype == "int16" else code

        def ragged(i: Index) -> Expr:
            span = Span(self.shape, (batch, row, tirx.min(int32(k + i), self.depth - 1)))
            return tirx.Select(
                int32(k + i) < self.depth, digit(writer.read(self.term, span)(0)), self.zeros()
            )

        if self.depth % count:
            runs.pack(words, ragged, self.dtype, count)
        else:
            whole = writer.read(self.term, Span(self.shape, (batch, row, k), count))
            runs.pack(words, lambda i: digit(whole(i)), self.dtype, count)


class Image:
    """A convolution as a product: a row is an output pixel's window, tap by tap, and a batch is a group."""

    is_stored = True

    def __init__(self, writer: CudaWriter, term: Term, conv: Convolution, zero_point: int) -> None:
        self.writer, self.window, self.zero_point, self.dtype = writer, conv.window, zero_point, term.dtype
        stored = ImageLayout.of(term, conv)
        self.batches, self.extents, self.channels, self.piece = (
            conv.batches,
            conv.image,
            stored.channels,
            stored.piece,
        )
        self.rows, self.depth = conv.batches * conv.pixels, math.prod(conv.window.kernel) * self.channels
        if stored.is_in_place:
            assert isinstance(term, Load)
            self.start = writer.start(term)
        else:
            self.start = self._stage(term, (math.prod(stored.shape[:-1]), conv.in_channels), conv.groups)
        self.start += stored.layout.start
        self.strides = [axis.innermost[1] for axis in stored.layout.split(stored.shape) or ()]

    def _stage(self, term: Term, shape: tuple[int, int], groups: int) -> Pointer:
        """The channels that are added repeat the last one; their weights stand for zero."""
        code, given = self.writer.code, shape[1] // groups
        count = math.gcd(self.channels, VECTOR // size_of(self.dtype))
        staged = code.array(shape[0] * groups * self.channels, self.dtype, "staged", "global")
        with code.parallel(groups, self.channels // count, shape[0]) as (group, number, pixel):

            def element(i: Index) -> Expr:
                channel = group * given + clamped(number * count + i, given, self.channels)
                return self.writer.read(term, Span(shape, (pixel, channel)))(0)

            to = staged + ((pixel * groups + group) * self.channels + number * count)
            runs.store(to, element, self.dtype, count)
        return staged

    def zeros(self) -> Expr:
        return _word_of(self.writer, self.dtype, self.zero_point)

    def locate(self, batch: Index, row: Index, k: Index) -> tuple[Pointer, Expr | bool]:
        """Where a piece is, and whether that is inside the image. Row and depth each add their own offset."""
        code, window, outputs = self.writer.code, self.window, self.window.output(self.extents)
        image, *pixel = code.digits(row, self.batches, *outputs)
        *tap, channel = code.digits(k, *window.kernel, self.channels)
        of_row, of_depth, inside = image * self.strides[0] + batch * self.channels, channel, []
        for axis, extent in enumerate(self.extents):
            corner = code.let(pixel[axis] * window.strides[axis] - window.before[axis])
            step = code.let(tap[axis] * window.dilation[axis])
            of_row += corner * self.strides[1 + axis]
            of_depth += step * self.strides[1 + axis]
            if window.before[axis] or window.after[axis]:
                inside.append(within(corner + step, extent))
        return self.start + (code.let(of_row) + code.let(of_depth)), all_of(*inside)


Source = Matrix | Image
