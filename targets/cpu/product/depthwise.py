"""Depthwise convolution.

Channels lie along the lanes. The taps of one column of the window are interleaved into words, so that one dot
does up to four of them. Each column is read once, and added to the accumulators of all the outputs that see it.

For a dot on 16 bits, a whole register of codes is widened by shuffles within its 128-bit blocks. That leaves the
channels in another order, which the weights follow and the finished accumulators undo. Where a
multiply widens by itself, the taps are taken one at a time instead.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import (
    centered_weights,
    fits_int8,
    geometry,
    input_zero_points,
    zero_point_terms,
)
from bridge.relay_ops.sizes import is_open
from bridge.targets.cpu.product.lhs.image import Band
from bridge.targets.cpu.product.operands import DotWeights, Operand, prepare_weights
from bridge.targets.cpu.product.panels import load_weights, pack_words
from bridge.targets.cpu.product.tiling import blocks_on_call, enough_blocks
from bridge.targets.cpu.vector.chunks import Lanes, Vectors
from bridge.targets.cpu.vector.expressions import (
    bits_as,
    cast,
    fenced,
    filled,
    interleave,
    kind_of,
    part,
    shuffle,
)
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Code, Expr, Index, ceil_div, most, share
from bridge.targets.kernel.writer import Span

_BAND_SIZE = 2**16
_BLOCK = 16


def write_depthwise(writer: CpuWriter, product: Node) -> str:
    isa, element = writer.isa, writer.isa.byte_element if product.qnn else "float32"
    is_exact = product.qnn is None or (isa.has_byte_dot and fits_int8(centered_weights(product)))
    weights = prepare_weights(product, Dot(isa, element if is_exact else "int16"))
    if not is_exact and isa.has_long_multiply:
        weights = replace(weights, dot=Dot(isa, "int32"))
    image = Operand(writer, writer.group.operands[0], input_zero_points(product), element)
    band = Band(image, Dot(isa, element), product.inputs[0].shape, geometry(product)[0])
    kernel = _Depthwise(band, weights)
    kernel.write()
    return f"depthwise in {weights.dot.element}, {kernel.width} channels at a time"


def _block_order(width: int) -> np.ndarray:
    """The first four elements of each 128-bit block, then the second four of each, and so on."""
    return np.arange(width).reshape(-1, 4, 4).transpose(1, 0, 2).reshape(-1)


def _unpack(code: Code, first: Expr, second: Expr) -> list[Expr]:
    """Interleave the low halves of two byte registers' 128-bit blocks, then their high halves."""
    count = kind_of(first)[1]
    halves = np.arange(count).reshape(-1, 2, 8).transpose(1, 0, 2).reshape(2, -1)
    return [
        code.let(shuffle([first, second], np.stack([half, half + count], 1).reshape(-1).tolist()))
        for half in halves
    ]


def _weave(code: Code, rows: list[Expr]) -> list[Expr]:
    """Interleave four blocks of bytes, in two rounds of shuffles that each take one instruction."""
    pairs = [[bits_as("int16", half) for half in _unpack(code, *rows[at : at + 2])] for at in (0, 2)]
    return [
        code.let(interleave([part(each, start, 4) for each in halves]))
        for halves in zip(*pairs, strict=True)
        for start in (0, 4)
    ]


class _Depthwise:
    def __init__(self, band: Band, weights: DotWeights) -> None:
        self.band, self.dot, self.writer, self.code = band, weights.dot, band.writer, band.writer.code
        self.channels, (self.rows, self.columns) = band.shape[3], band.window.kernel
        self.words = ceil_div(self.rows, self.dot.k_step)
        """Words in one column of the window."""
        isa = self.dot.isa
        needed = ceil_div(self.channels, isa.lanes)
        self.width = ceil_div(needed, ceil_div(needed, 4)) * isa.lanes

        order = np.arange(self.channels)
        if self._reorders(self.width):
            whole = self.channels // isa.width * isa.width
            order[:whole] = order[:whole].reshape(-1, isa.width)[:, _block_order(isa.width)].reshape(-1)
        by_column = weights.values[order, 0].transpose(0, 2, 1)[None]
        if self.dot.element in ("int16", "int32"):
            by_column = by_column.astype("int16")  # They are few, and would be widened at every use.
        packed = pack_words(self.dot, by_column, isa.lanes)
        self.weights, self.dtype = self.writer.constant(packed), packed.dtype.name
        self.vector_size = packed[0, 0, 0].nbytes
        self.terms = None
        if self.dot.accumulator == "int32":
            self.terms = self.writer.constant(
                zero_point_terms(weights.values, band.operand.zero_point)[order]
            )

    def _reorders(self, channels: int) -> bool:
        return self.dot.element == "int16" and channels == self.dot.isa.width

    def write(self) -> None:
        band, code, writer = self.band, self.code, self.writer
        lines, stride = band.shape[0] * band.output[0], band.window.strides[0]
        longest, cores = most(_BAND_SIZE // (band.pitch * stride), 4), writer.processor.cores
        if is_open(lines, band.pitch):
            blocks = code.let(blocks_on_call(lines, longest, 1, cores))
        else:
            blocks = enough_blocks(ceil_div(lines, longest), lines, 1, cores)
        vectors = lines * band.output[1] * ceil_div(self.channels, self.dot.isa.lanes)
        with writer.threads(vectors * (self.words * self.columns + 6)):
            # Were this known to be zero, LLVM would load the weights once, and spill them and the accumulators.
            self._drift = 0 if self.dot.isa.folds_loads else code.let(writer.opaque_count(1) - 1)
            self.block_lines = code.let(ceil_div(lines, blocks))
            band.allocate(self.block_lines)
            with writer.tasks(blocks) as (block,):
                first, end = (code.let(share(number, lines, blocks)) for number in (block, block + 1))
                band.stage(first, end - 1)
                for channel, count in code.pieces(self.channels, self.width, "channel"):
                    with code.loop(end - first, "line") as line:
                        down = band.top(first + line) - band.top(first)
                        start = band.start + down * band.pitch
                        self._write_line(start.pinned(), first + line, channel, count)

    def _write_line(self, start: Pointer, line: Index, channel: Index, count: int) -> None:
        code, band, lanes = self.code, self.band, Lanes(self.code, self.dot.isa, count)
        stride, gap = band.window.strides[1], band.window.dilation[1]
        # The columns of one window that the next also sees.
        shared = max(self.columns - stride, 0) if gap == 1 else 0
        channels = [channel + number * self.dot.isa.lanes for number in range(len(lanes.counts))]

        def add_columns(accumulators: list[list[Expr]], x: Index, columns: range) -> list[list[Expr]]:
            """`accumulators` are, for each vector of channels, those of the output at x and of the ones after it."""
            for column in columns:
                top = start + (
                    channel * band.dot.element_size + (x * stride + column * gap) * band.pixel_size
                )
                for first, pending, words in zip(
                    channels, accumulators, self._column(top, count), strict=True
                ):
                    for later in range(min(len(pending), column // stride + 1)):
                        pending[later] = self._add(pending[later], words, first, column - later * stride)
            return accumulators

        self._moved: Index = 0
        begun = [[self._initial(first)] * ceil_div(shared, stride) for first in channels]
        carried = [
            [code.register(accumulator) for accumulator in accumulators]
            for accumulators in add_columns(begun, 0, range(shared))
        ]
        with code.loop(band.output[1], "x") as x:
            self._moved = 0 if self.dot.isa.folds_loads else code.let(x * self._drift)
            self._prefetch(line + self.block_lines, x, channel, count)
            accumulators = [
                [*(code.let(register.value) for register in registers), self._initial(first)]
                for first, registers in zip(channels, carried, strict=True)
            ]
            finished = []
            for registers, (done, *pending) in zip(
                carried, add_columns(accumulators, x, range(shared, self.columns)), strict=True
            ):
                finished.append(done)
                for register, accumulator in zip(registers, pending, strict=True):
                    register.set(accumulator)
            if self._reorders(count):
                orders = np.argsort(_block_order(count)).reshape(4, -1).tolist()
                finished = [code.let(shuffle(finished, order)) for order in orders]
            shape = (band.shape[0] * band.output[0], band.output[1], self.channels)
            span = Span(shape, (line, x, channel), count, self.width)
            self.writer.emit(span, Vectors(lanes, self.dot.accumulator, finished))

    def _prefetch(self, line: Index, x: Index, channel: Index, count: int) -> None:
        """Prefetch the input under an output pixel of the next block, so that staging need not wait."""
        (batches, height, width, channels), (down, across) = self.band.shape, self.band.window.strides
        for dy, dx in np.ndindex(down, across):
            position = (line * down + dy, x * across + dx, channel)
            self.writer.prefetch(
                self.band.operand.term, Span((batches * height, width, channels), position, count)
            )

    def _initial(self, channel: Index) -> Expr:
        lanes = self.dot.isa.lanes
        if self.terms is None:
            return filled(0, self.dot.accumulator, lanes)
        return (self.terms + (4 * channel + self._moved)).load("int32", lanes)

    def _column(self, top: Pointer, count: int) -> Iterator[list[Expr]]:
        """The words of one column of the window, for each vector of these channels."""
        code, dot, band = self.code, self.dot, self.band
        rows = [top + row * band.window.dilation[0] * band.pitch for row in range(self.rows)]
        if self._reorders(count):
            zeros = filled(0, "uint8", count)
            taps = [row.load("uint8", count) for row in rows] + [zeros] * (self.rows % 2)
            pairs = [_unpack(code, *taps[i : i + 2]) for i in range(0, len(taps), 2)]
            for half, quarter in np.ndindex(2, 2):
                yield [_unpack(code, pair[half], zeros)[quarter] for pair in pairs]
            return
        if dot.element == "int32":
            # The band has room to read whole registers.
            half, loaded = dot.isa.width // 2, [row.load("int8", dot.isa.width) for row in rows]
            for first in range(0, count, dot.isa.lanes):
                if (
                    first % half == 0
                ):  # Without the fence, LLVM widens each vector's four bytes by themselves.
                    wide = [code.let(fenced(cast("int16", part(taps, first, half)))) for taps in loaded]
                yield [part(taps, first % half, dot.isa.lanes) for taps in wide]
            return
        if dot.takes_bytes and dot.isa.width == _BLOCK:
            taps = [row.load(dot.element, _BLOCK) for row in rows]
            taps += taps[-1:] * (-self.rows % dot.k_step)
            woven = [_weave(code, taps[i : i + dot.k_step]) for i in range(0, len(taps), dot.k_step)]
            yield from map(list, list(zip(*woven, strict=True))[: ceil_div(count, dot.isa.lanes)])
            return
        for first in range(0, count, dot.isa.lanes):
            starts = (row + first * band.dot.element_size for row in rows)
            taps = [start.load(band.dot.element, dot.isa.lanes) for start in starts]
            taps += taps[-1:] * (-self.rows % dot.k_step)  # Their weights are zero.
            words = (interleave(taps[i : i + dot.k_step]) for i in range(0, len(taps), dot.k_step))
            yield [code.let(cast(dot.element, word)) for word in words]

    def _add(self, accumulator: Expr, words: list[Expr], channel: Index, column: int) -> Expr:
        dot, size = self.dot, self.vector_size
        weights = self.weights + channel * (self.columns * self.words * size // dot.isa.lanes) + self._moved
        for number, word in enumerate(words, column * self.words):
            accumulator = self.code.let(
                dot.accumulate(accumulator, word, load_weights(dot, weights + number * size, self.dtype))
            )
        return accumulator
