"""The sides of a product, each as rows that run along the depth: matrices, and the windows of an image."""

import math
from dataclasses import dataclass

from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.window import Window
from bridge.targets.cuda.device import runs
from bridge.targets.cuda.device.grid import VECTOR, Pointer, all_of, clamped, int32, within
from bridge.targets.cuda.device.writer import CudaWriter, aligned_run
from bridge.targets.kernel.code import Expr, Index, round_up
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Load, Term, loads
from bridge.targets.kernel.writer import Span


def _word_of(writer: CudaWriter, dtype: str, zero_point: int) -> Expr:
    """Four bytes that stand for real zeros."""
    if dtype == "float32":
        return int32(0)
    return writer.scalar(int.from_bytes(bytes([zero_point % 256] * 4), signed=True), "int32")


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
    def _stored_run(self) -> int:
        """The bytes that lie unbroken in memory just as the product takes them."""
        if not isinstance(self.term, Load) or self.dtype != self.term.dtype:
            return 0
        size = size_of(self.dtype)
        return size * aligned_run(self.term.layout, math.gcd(self.depth, VECTOR // size))

    @property
    def is_stored(self) -> bool:
        return self._stored_run >= 4

    @property
    def piece(self) -> int:
        """The bytes that a thread fetches at once."""
        return (
            self._stored_run if self.is_stored else max(math.gcd(self.depth * size_of(self.dtype), VECTOR), 4)
        )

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
            place = Span(self.shape, (batch, row, tirx.min(int32(k + i), self.depth - 1)))
            return tirx.Select(
                int32(k + i) < self.depth, digit(writer.read(self.term, place)(0)), self.zeros()
            )

        if self.depth % count:
            runs.pack(words, ragged, self.dtype, count)
        else:
            whole = writer.read(self.term, Span(self.shape, (batch, row, k), count))
            runs.pack(words, lambda i: digit(whole(i)), self.dtype, count)


class Image:
    """A convolution as a product: a row is an output pixel's window, tap by tap, and a batch is a group.

    An image whose pixels are not whole aligned words in memory is first copied to one whose pixels are.
    """

    is_stored = True

    def __init__(
        self,
        writer: CudaWriter,
        term: Term,
        shape: tuple[int, ...],
        window: Window,
        groups: int,
        zero_point: int,
    ) -> None:
        self.writer, self.window, self.zero_point, self.dtype = writer, window, zero_point, term.dtype
        self.batches, self.extents, size = shape[0], shape[1:-1], size_of(term.dtype)
        given = shape[-1] // groups
        self.channels = round_up(given, 4 // size)
        """Those of one group, as stored."""
        self.rows = self.batches * math.prod(window.output(self.extents))
        self.depth = math.prod(window.kernel) * self.channels

        axes = term.layout.split(shape) if isinstance(term, Load) else None
        is_strided = axes is not None and all(len(axis.modes) <= 1 for axis in axes)
        is_strided = is_strided and all(each.layout.innermost[1] == 1 for each in loads(term))
        most = math.gcd(self.channels, VECTOR // size)
        if (
            isinstance(term, Load)
            and is_strided
            and size * math.gcd(given, aligned_run(term.layout, most)) >= 4
        ):
            self.start, layout = writer.start(term), term.layout
        else:
            self.start = self._stage(term, (math.prod(shape[:-1]), shape[-1]), groups)
            shape = (*shape[:-1], groups * self.channels)
            layout = Layout.contiguous(math.prod(shape))
        self.start += layout.start
        self.strides = [axis.innermost[1] for axis in layout.split(shape) or ()]
        self.piece = size * aligned_run(layout, most)

    def _stage(self, term: Term, shape: tuple[int, int], groups: int) -> Pointer:
        """The channels that are added repeat the last one; their weights stand for zero."""
        code, given = self.writer.code, shape[1] // groups
        count = math.gcd(self.channels, VECTOR // size_of(self.dtype))
        staged = code.array(shape[0] * groups * self.channels, self.dtype, "staged", "global")
        with code.each(groups, self.channels // count, shape[0]) as (group, number, pixel):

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
