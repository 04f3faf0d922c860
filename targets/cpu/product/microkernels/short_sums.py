"""Byte products that are summed in 16 bits, on CPUs with no VNNI, wherever that is proved exact.

Widening each pmaddubsw to 32 bits takes a second multiply. A stretch of words can share one, if its sums fit
16 bits. With c the mean of a staged block, the Cauchy-Schwarz inequality bounds each 16-bit lane:

    |sum((a - c) * w)| <= norm(a - c) * norm(w)

The weights' norms are known when compiling, and the activations' are measured as they are staged. A stretch that
passes starts from -c * sum(w), so that its wrapping sum ends within range. One that fails is widened word by word.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator

import numpy as np
from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.views import behind_views
from bridge.targets.cpu.isa.x86 import AVX2
from bridge.targets.cpu.product.operands import Weights
from bridge.targets.cpu.product.panels import ConstantPanels
from bridge.targets.cpu.vector.expressions import bits_as, cast, filled, intrinsic, like, part, shuffle, splat
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Expr, Index, Register, ceil_div, divide, index
from bridge.targets.kernel.patterns import input_zero_point

_LARGEST = 2**15 - 1
_LENGTHS = (32, 16, 8)
"""Words in a stretch. Shorter ones gain nothing."""
_FEWEST_ROWS, _FEWEST_USES = 24, 128
"""A block costs one more row, and measuring a code costs about as much as using it eight times."""


def stretch_for(anchor: Node, weights: Weights, rows: int) -> int:
    """The longest stretch that will mostly pass, or 0. A guess, on which only speed depends."""
    values = weights.values
    if (
        not (weights.dot.element == "uint8" and not weights.dot.isa.has_byte_dot)
        or rows < _FEWEST_ROWS
        or values.size < _FEWEST_USES * values.shape[1]
    ):
        return 0
    sample = np.moveaxis(values[:: ceil_div(len(values), 24)], 1, -1)
    for words in _LENGTHS:
        if values.shape[1] % (4 * words) == 0:
            usual_norm = words * (1.35 * _usual_spread(anchor)) ** 2
            if np.median(_limits(sample, words, len(sample))) >= usual_norm:
                return words
    return 0


def _usual_spread(anchor: Node) -> float:
    """The standard deviation of codes that were calibrated to 7 bits. One-sided ones have less range to spare."""
    source, spread = behind_views(anchor.inputs[0]).qnn, 16 if input_zero_point(anchor) >= 32 else 22
    return max(float(source.table[32:96].std()), spread) if isinstance(source, qnn.Lookup) else spread


def _limits(filters: np.ndarray, words: int, width: int) -> np.ndarray:
    """By (panel, stretch, half of a word): the largest norm(a - c) ** 2 / 2 that is safe for every column."""
    half_of = np.tile(np.repeat(np.eye(2, dtype="float32"), 2, 0), (words, 1))
    squares = np.square(filters, dtype="float32").reshape(-1, 4 * words) @ half_of  # Whole, and below 2**24.
    norms = np.maximum.reduceat(squares.reshape(len(filters), -1, 2), range(0, len(filters), width))
    return np.minimum(_LARGEST**2 // np.maximum(2 * norms.astype("int64"), 1), _LARGEST - 1)


class ShortSums:
    def __init__(self, right: ConstantPanels, block: tuple[Pointer, int], words: int, vectors: int) -> None:
        writer = self.writer = right.writer
        self.code, self.dot, self.isa, self.words = writer.code, right.dot, writer.isa, words
        self.staged, self.width, self.word_size = block[0], vectors * self.isa.lanes, vectors * self.isa.width
        limits = _limits(right.runs[0], words, self.width)
        self.columns, self.stretches = right.runs.shape[1], limits.shape[1]
        self._margins = writer.constant((_LARGEST - limits).astype("int16"))
        """Added to a norm, these carry it into the top bit if it is too large."""
        sums = [each.values.reshape(self.columns, -1).sum(1, "int32") for each in right.variants]
        self._column_sums = writer.constant(np.array(sums))
        self._norms = writer.scratch(block[1] // words)
        self._sums, self._starts = (writer.scratch(self.stretches * self.word_size) for _ in range(2))
        self._center = self.code.register(tirx.const(0, "int32"))

    def forget(self) -> None:
        """Until `measure`, no center is taken off the totals."""
        self._center.set(tirx.const(0, "int32"))

    def measure(self, size: Index) -> None:
        """Find the center of the bytes that were just staged, and the two norms of each of their stretches."""
        code, piece = self.code, AVX2.width
        total = code.register(filled(0, "int64", piece // 8))
        with code.loop(divide(size, piece), "piece") as number:
            codes = (self.staged + number * piece).load("uint8", piece)
            total.set(total.value + intrinsic(str(total.value.ty), "x86.avx2.psad.bw", codes, like(codes, 0)))
        mean = tirx.Div(intrinsic("int64", "vector.reduce.add", total.value), index(size))
        # From 1, half of any distance is a signed byte.
        self._center.set(cast("int32", tirx.Max(tirx.Min(mean, index(128)), index(1))))
        center = code.let(splat(cast("uint8", self._center.value), piece))

        def squares(place: Pointer) -> Expr:
            codes = place.load("uint8", piece)
            distance = code.let(tirx.Max(codes, center) - tirx.Min(codes, center))
            half = AVX2.call("average_bytes", distance, like(distance, 0))  # Rounded up.
            return AVX2.call("multiply_byte_pairs", distance, bits_as("int8", half))

        def add(a: Expr, b: Expr) -> Expr:
            return code.let(intrinsic(str(a.ty), "sadd.sat", a, bits_as("int16", b)))

        with code.loop(divide(size, 4 * self.words), "stretch") as number:
            first = self.staged + number * (4 * self.words)
            norms = code.let(
                functools.reduce(add, [squares(first + i) for i in range(0, 4 * self.words, piece)])
            )
            for step in (4, 2, 1):
                norms = add(norms, shuffle([bits_as("int32", norms)], (lane ^ step for lane in range(8))))
            (self._norms + 4 * number).store(part(norms, 0, 2))

    def start_panel(self, weights: Pointer, column: Index, columns: int) -> None:
        """Sum each stretch of the panel that the next tiles will use."""
        code, isa = self.code, self.isa
        self._panel_margins = self._margins + divide(column, self.width) * (4 * self.stretches)
        with code.loop(self.stretches, "stretch") as stretch:
            first = (weights + stretch * (self.words * self.word_size)).pinned()
            sums = [code.register(filled(0, "int16", 2 * isa.lanes)) for _ in range(0, columns, isa.lanes)]
            for word in self._each_word():
                self._accumulate([sums], [filled(1, "uint8", isa.width)], first + word * self.word_size)
            for number, total in enumerate(sums):
                offset = stretch * self.word_size + number * isa.width
                (self._sums + offset).store(total.value)
                (self._starts + offset).store(total.value * self._less_center())

    def initial(self, column: Index, variant: Index) -> Expr:
        """What centering takes off a vector of totals."""
        sums = (self._column_sums + 4 * (variant * self.columns + column)).load("int32", self.isa.lanes)
        return sums * splat(self._center.value, self.isa.lanes)

    def add(
        self, totals: list[list[Register]], rows: list[Pointer], weights: Pointer, run: Index, start: Index
    ) -> Iterator[Index]:
        """Add the stretch from word `start` of a run, which begins at `rows`, `weights` and the panel's word `run`.

        If it fails the check, this loops over its words instead, for the caller to add.
        """
        code, isa, number = self.code, self.isa, self._count(start)
        stretch = code.let(self._count(run) + number)
        margins = (self._panel_margins + 4 * stretch).load("uint32")
        norms = [self._norms + (self._count(row.offset) + 4 * number) for row in rows]
        carried = functools.reduce(operator.or_, [each.load("uint32") + margins for each in norms])
        passes = code.let(tirx.EQ(carried & tirx.const(0x80008000, "uint32"), tirx.const(0, "uint32")))

        def vectors(plane: Pointer) -> list[Expr]:
            place = plane + stretch * self.word_size
            return [(place + i * isa.width).load("int16", 2 * isa.lanes) for i in range(len(totals[0]))]

        with code.when(passes):
            starts = vectors(self._starts)
            sums = [[code.register(each) for each in starts] for _ in rows]
            for word in self._each_word(start):
                spreads = (splat((row + 4 * word).load("int32"), isa.lanes) for row in rows)
                self._accumulate(sums, spreads, weights + word * self.word_size)
            for wide, short in zip(itertools.chain(*totals), itertools.chain(*sums), strict=True):
                wide.set(wide.value + isa.call("multiply_word_pairs", short.value, like(short.value, 1)))
        with code.when(tirx.Not(passes)):
            for each, *column in zip(vectors(self._sums), *totals, strict=True):
                term = code.let(isa.call("multiply_word_pairs", each, self._less_center()))
                for total in column:
                    total.set(total.value + term)
            with code.loop(self.writer.hidden(self.words), "word") as word:
                yield start + word

    def _count(self, words: Index) -> Expr:
        return index(words) >> (self.words.bit_length() - 1)

    def _each_word(self, first: Index = 0) -> Iterator[Index]:
        """Two a turn. With more, LLVM regroups the sums until they spill."""
        with self.code.loop(self.writer.hidden(self.words // 2), "pair") as pair:
            yield from (first + 2 * pair + i for i in (0, 1))

    def _accumulate(self, sums: list[list[Register]], codes: Iterable[Expr], weights: Pointer) -> None:
        isa = self.isa
        vectors = [(weights + i * isa.width).load("int8", isa.width) for i in range(len(sums[0]))]
        for registers, word in zip(sums, codes, strict=True):
            spread = self.code.let(bits_as("uint8", word))
            for total, vector in zip(registers, vectors, strict=True):
                total.set(total.value + isa.call("multiply_byte_pairs", spread, vector))

    def _less_center(self) -> Expr:
        return splat(cast("int16", 0 - self._center.value), 2 * self.isa.lanes)
