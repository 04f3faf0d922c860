"""The sides of a product, each as rows that run along the depth: matrices, and the windows of an image."""

import math
from dataclasses import dataclass

from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.relay_ops.sizes import Extent, Shape, gcd, is_open
from bridge.targets.cuda.device import ptx, runs
from bridge.targets.cuda.device.grid import VECTOR, Pointer, all_of, below, clamped, int32, within
from bridge.targets.cuda.device.writer import CudaWriter, aligned_run
from bridge.targets.kernel.code import Expr, Index, round_up
from bridge.targets.kernel.problems import Convolution
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Load, Term, is_gathered
from bridge.targets.kernel.writer import Span


class Source:
    """A side of a product. It is fetched a piece at a time, and past its depth it reads as its zero point."""

    writer: CudaWriter
    dtype: str
    depth: Extent
    reach = 0
    """The depth of the product, where that is more than its own."""
    zero_point = 0
    piece = VECTOR
    """In bytes."""
    is_stored = False
    """Whether its pieces lie in memory just as the product takes them."""
    is_gathered = False
    """Whether neighbouring rows are nearer in memory than neighbouring pieces."""
    held_words = 0
    """What `compute` gives, where that is not yet the piece."""

    def locate(self, batch: Index, row: Index, k: Index) -> tuple[Pointer, Expr | bool]:
        """Where a stored piece is, and whether it is there at all."""
        raise NotImplementedError

    def compute(self, words: Pointer, batch: Index, row: Index, k: Index) -> None:
        """Any other piece that starts inside the depth."""
        raise NotImplementedError

    def finish(self, held: Pointer) -> Pointer:
        """The piece, from what `compute` gave. The loads have by now had time to arrive."""
        return held

    def fetch(
        self, to: Pointer, batch: Index, row: Index, k: Index, reach: Extent, is_async: bool = False
    ) -> None:
        """The piece that starts at `k`, which is less than `reach`. Only shared memory can be filled asynchronously."""
        code, inside = self.writer.code, below(k, self.depth, reach)
        if self.is_stored:
            found, is_there = self.locate(batch, row, k)
            inside = all_of(inside, is_there)
        inside = inside if inside is True else code.let(inside)
        with code.when(inside):
            if is_async:
                code.do(ptx.copy_async(self.piece, to.address, found.address))
            elif self.is_stored:
                to.copy_from(found, self.piece)
            else:
                self.compute(to, batch, row, k)
        if inside is not True:  # cp.async can fill with zero bytes, but not with a zero point.
            zeros = code.filled(self.held_words or self.piece // 4, self.zeros(), "zeros")
            with code.when(tirx.Not(inside)):
                to.copy_from(zeros, 4 * self.held_words or self.piece)

    def zeros(self) -> Expr:
        """Four bytes that stand for real zeros."""
        if self.dtype not in BYTE_DTYPES or self.held_words:
            return int32(0)
        return self.writer.scalar(int.from_bytes(bytes([self.zero_point % 256] * 4), signed=True), "int32")


def stored_piece(matrix: Term, k: Extent) -> int:
    """The bytes of a row that lie unbroken in memory just as the product takes them, or 0 if less than a word."""
    if not isinstance(matrix, Load) or matrix.dtype == "int16":
        return 0
    size = size_of(matrix.dtype)
    run = size * aligned_run(matrix.layout, gcd(k, VECTOR // size))
    return run if run >= 4 else 0


def element_size(dtype: str) -> int:
    """An element's bytes in shared memory. int16 codes are multiplied a byte at a time."""
    return 1 if dtype == "int16" else size_of(dtype)


def matrix_piece(matrix: Term, k: Extent) -> int:
    """The bytes that a thread fetches at once."""
    computed = VECTOR if is_open(k) else max(math.gcd(k * element_size(matrix.dtype), VECTOR), 4)
    return stored_piece(matrix, k) or computed


@dataclass(frozen=True)
class ImageLayout:
    """How the product reads an image: in place if its pixels are whole aligned words, else from a padded copy."""

    is_in_place: bool
    shape: Shape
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


class Matrix(Source):
    """A term taken as (batch, row, depth).

    `digit` says which byte of int16 codes it is. They count from the least code, so that both bytes are unsigned.
    """

    def __init__(
        self, writer: CudaWriter, term: Term, shape: Shape, zero_point: int = 0, digit: int = 0
    ) -> None:
        self.writer, self.term, self.shape, self.zero_point, self.digit = (
            writer,
            term,
            shape,
            zero_point,
            digit,
        )
        self.dtype, self.depth = "uint8" if term.dtype == "int16" else term.dtype, shape[2]
        self.is_stored, self.piece = stored_piece(term, self.depth) > 0, matrix_piece(term, self.depth)
        self.is_gathered = is_gathered(term)

    def locate(self, batch: Index, row: Index, k: Index) -> tuple[Pointer, Expr | bool]:
        assert isinstance(self.term, Load)
        return self.writer.address(self.term, Span(self.shape, (batch, row, k))), True

    def compute(self, words: Pointer, batch: Index, row: Index, k: Index) -> None:
        writer, count = self.writer, self.piece // size_of(self.dtype)

        def digit(code: Expr) -> Expr:
            return (code + 2**15) >> 8 * self.digit if self.term.dtype == "int16" else code

        def ragged(i: Index) -> Expr:
            span = Span(self.shape, (batch, row, tirx.min(int32(k + i), int32(self.depth - 1))))
            value = digit(writer.read(self.term, span)(0))
            return tirx.Select(int32(k + i) < int32(self.depth), value, self.zeros().astype(str(value.ty)))

        if self.depth % count:
            runs.pack(words, ragged, self.dtype, count)
        else:
            whole = writer.read(self.term, Span(self.shape, (batch, row, k), count))
            runs.pack(words, lambda i: digit(whole(i)), self.dtype, count)


class Image(Source):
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
        self.depth = math.prod(conv.window.kernel) * self.channels
        if stored.is_in_place:
            assert isinstance(term, Load)
            self.start = writer.start(term)
        else:
            self.start = self._stage(term, (math.prod(stored.shape[:-1]), conv.in_channels), conv.groups)
        self.start += stored.layout.start
        self.strides = [axis.innermost[1] for axis in stored.layout.split(stored.shape) or ()]

    def _stage(self, term: Term, shape: Shape, groups: int) -> Pointer:
        """The channels that are added repeat the last one; their weights stand for zero."""
        code, given = self.writer.code, shape[1] // groups
        count = math.gcd(self.channels, VECTOR // size_of(self.dtype))
        staged = code.scratch(shape[0] * groups * self.channels, self.dtype, "staged")
        with code.parallel(groups, self.channels // count, shape[0]) as (group, number, pixel):

            def element(i: Index) -> Expr:
                channel = group * given + clamped(number * count + i, given, self.channels)
                return self.writer.read(term, Span(shape, (pixel, channel)))(0)

            to = staged + ((pixel * groups + group) * self.channels + number * count)
            runs.store(to, element, self.dtype, count)
        return staged

    def locate(self, batch: Index, row: Index, k: Index) -> tuple[Pointer, Expr | bool]:
        """Row and depth each add their own offset."""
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
