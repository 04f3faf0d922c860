"""Depthwise convolution.

Channels lie along the lanes. The taps of one column of the window are interleaved into words, so that one dot
does up to four of them. As the window slides along a line, the columns that it keeps stay in registers.
"""

from targets.code import Expr, Index, ceil_div, share
from targets.x86.chunks import Vectors
from targets.x86.image import Band
from targets.x86.memory import Pointer
from targets.x86.operands import Weights
from targets.x86.panels import load_weights, pack_words, zero_point_terms
from targets.x86.vector import filled, interleave
from targets.x86.writer import Place

_BAND_SIZE = 2**16


def write_depthwise(band: Band, weights: Weights) -> str:
    kernel = _Depthwise(band, weights)
    kernel.write()
    return f"depthwise in {band.dot.element}, {kernel.width} channels at a time"


class _Depthwise:
    def __init__(self, band: Band, weights: Weights) -> None:
        self.band, self.dot, self.writer, self.code = band, band.dot, band.writer, band.writer.code
        self.channels, (self.rows, self.columns) = band.shape[3], band.window.kernel
        self.words = ceil_div(self.rows, self.dot.depth)
        """Words in one column of the window."""
        isa = self.dot.isa
        # Each vector holds its weights and its window in registers.
        most = min(max((isa.registers - 8) // (2 * self.words * self.columns), 1), 4)
        needed = ceil_div(self.channels, isa.lanes)
        self.width = ceil_div(needed, ceil_div(needed, most)) * isa.lanes

        by_column = weights.values[:, 0].transpose(0, 2, 1)[None]
        packed = pack_words(self.dot, by_column, isa.lanes)
        self.weights, self.dtype = self.writer.constants.add(packed), packed.dtype.name
        self.vector_size = packed[0, 0, 0].nbytes
        self.terms = None
        if self.dot.element == "uint8":
            self.terms = self.writer.constants.add(zero_point_terms(weights, band.operand.zero_point))

    def write(self) -> None:
        band, code, writer = self.band, self.code, self.writer
        lines, stride = band.shape[0] * band.output[0], band.window.strides[0]
        blocks = ceil_div(lines, max(_BAND_SIZE // (band.pitch * stride), 4))
        blocks = min(blocks + blocks % 2, lines)
        vectors = lines * band.output[1] * ceil_div(self.channels, self.dot.isa.lanes)
        with writer.threads(vectors * (self.words * self.columns + 6)):
            band.allocate(ceil_div(lines, blocks))
            with writer.tasks(blocks) as (block,):
                first, end = (code.let(share(number, lines, blocks)) for number in (block, block + 1))
                band.stage(first, end - 1)
                for channel, count in code.pieces(self.channels, self.width, "channel"):
                    with code.loop(end - first, "line") as line:
                        down = band.top(first + line) - band.top(first)
                        start = band.start + (down * band.pitch + channel * self.dot.element_size)
                        self._write_line(start.pinned(), first + line, channel, count)

    def _column(self, start: Pointer, x: Index, vectors: int) -> list[Expr]:
        """The words of one column of the window, for each vector in turn."""
        dot, band, found = self.dot, self.band, []
        for vector in range(vectors):
            top = start + (x * band.pixel_size + vector * dot.isa.lanes * dot.element_size)
            step = band.window.dilation[0] * band.pitch
            taps = [(top + row * step).load(dot.element, dot.isa.lanes) for row in range(self.rows)]
            taps += taps[-1:] * (-self.rows % dot.depth)  # Their weights are zero.
            found += [
                self.code.let(interleave(taps[i : i + dot.depth])) for i in range(0, len(taps), dot.depth)
            ]
        return found

    def _write_line(self, start: Pointer, line: Index, channel: Index, count: int) -> None:
        code, dot, band = self.code, self.dot, self.band
        lanes = self.writer.lanes(count)
        vectors, stride, gap = len(lanes.counts), band.window.strides[1], band.window.dilation[1]
        kept = max(self.columns - stride, 0) if gap == 1 else 0
        carried = [[code.register(word) for word in self._column(start, x, vectors)] for x in range(kept)]
        with code.loop(band.output[1], "x") as x:
            window = [[code.let(each.value) for each in column] for column in carried]
            window += [
                self._column(start, x * stride + tap * gap, vectors) for tap in range(kept, self.columns)
            ]
            totals = [
                self._total(window, channel + vector * dot.isa.lanes, vector) for vector in range(vectors)
            ]
            shape = (band.shape[0] * band.output[0], band.output[1], self.channels)
            self.writer.emit(
                Place(shape, (line, x, channel), count, self.width), Vectors(lanes, dot.total, totals)
            )
            for registers, column in zip(carried, window[stride:], strict=False):
                for register, word in zip(registers, column, strict=True):
                    register.set(word)

    def _total(self, window: list[list[Expr]], channel: Index, vector: int) -> Expr:
        dot, lanes = self.dot, self.dot.isa.lanes
        total = (
            filled(0, dot.total, lanes)
            if self.terms is None
            else (self.terms + 4 * channel).load("int32", lanes)
        )
        weights = self.weights + channel * (self.columns * self.words * self.vector_size // lanes)
        words = [word for column in window for word in column[vector * self.words :][: self.words]]
        for number, word in enumerate(words):
            factor = load_weights(dot, weights + number * self.vector_size, self.dtype)
            total = self.code.let(dot.accumulate(total, word, factor))
        return total
