"""Byte products that are summed in 16 bits, on CPUs with no VNNI, wherever that is proved exact.

Widening each pmaddubsw to 32 bits takes a second multiply. A segment of words can share one, if its sums fit
16 bits. With c the mean of a staged block, the Cauchy-Schwarz inequality bounds each 16-bit lane:

    |sum((a - c) * w)| <= norm(a - c) * norm(w)

The weights' norms are known when compiling, and the activations' are measured as they are staged. A segment that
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
from bridge.relay_ops.ir.products import input_zero_point
from bridge.relay_ops.ir.views import behind_views
from bridge.targets.cpu.isa.x86 import AVX2
from bridge.targets.cpu.product.lhs.base import Lhs
from bridge.targets.cpu.product.microkernels.base import Accumulators, Run
from bridge.targets.cpu.product.microkernels.byte_pairs import BytePairs, GuardedBytes, may_have_small_pairs
from bridge.targets.cpu.product.microkernels.split_weights import SplitWeights
from bridge.targets.cpu.product.panels import ConstantPanels, Panels
from bridge.targets.cpu.vector.expressions import bits_as, cast, filled, intrinsic, like, part, shuffle, splat
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Expr, Index, Register, ceil_div, divide, index

LARGEST_SUM = 2**15 - 1
_FEWEST_ROWS, FEWEST_USES = 24, 128
"""A block costs one more row, and measuring a code costs about as much as using it eight times."""
_SAMPLED_FILTERS = 24
_FULL_RANGE_SPREAD = 26
_HEADROOM = 1.35
"""A sum whose codes spread this much more than usual should still pass."""


def mostly_fit(product: Node, values: np.ndarray, rows: int, length: int) -> bool:
    """Whether sums of this many words will pass often enough to pay. A guess, on which only speed depends."""
    if rows < _FEWEST_ROWS or values.size < FEWEST_USES * values.shape[1]:
        return False
    sample = np.moveaxis(values[:: ceil_div(len(values), _SAMPLED_FILTERS)], 1, -1)
    usual_norm = length * (_HEADROOM * _usual_spread(product)) ** 2
    return bool(np.median(norm_limits(sample, length, len(sample))) >= usual_norm)


def _usual_spread(product: Node) -> float:
    """The standard deviation of codes, which seem to be calibrated to 0..127 if their pairs may be small.

    Calibration puts about eight deviations in the range of two-sided codes, and six in that of one-sided ones.
    A table's results spread as its entries for the middle half of that range do.
    """
    if not may_have_small_pairs(product):
        return _FULL_RANGE_SPREAD
    source, spread = behind_views(product.inputs[0]).qnn, 16 if input_zero_point(product) >= 32 else 22
    return max(float(source.table[32:96].std()), spread) if isinstance(source, qnn.Lookup) else spread


def norm_limits(filters: np.ndarray, words: int, width: int) -> np.ndarray:
    """By (panel, segment, half of a word): the largest norm(a - c) ** 2 / 2 that is safe for every column."""
    half_of = np.tile(np.repeat(np.eye(2, dtype="float32"), 2, 0), (words, 1))
    squares = np.square(filters, dtype="float32").reshape(-1, 4 * words) @ half_of  # Whole, and below 2**24.
    norms = np.maximum.reduceat(squares.reshape(len(filters), -1, 2), range(0, len(filters), width))
    return np.minimum(LARGEST_SUM**2 // np.maximum(2 * norms.astype("int64"), 1), LARGEST_SUM - 1)


def half_squares(distances: Expr) -> Expr:
    """For each pair of 32 bytes, rounded up."""
    halves = AVX2.call("average_bytes", distances, like(distances, 0))
    return AVX2.call("multiply_byte_pairs", distances, bits_as("int8", halves))


class ShortSums(GuardedBytes):
    rewrites_lhs = True  # It finds norms by their place in the copy.

    @classmethod
    def default_rows(cls, most: int) -> int:
        """The 16-bit sums need registers beside the accumulators."""
        return most - 1

    @classmethod
    def fewest_tiles(cls, rows: int) -> int:
        """Summing the panel costs each block one more row."""
        return 128 // rows

    def __init__(self, lhs: Lhs, rhs: Panels, vectors: int, unroll: int) -> None:
        super().__init__(lhs, rhs, vectors, unroll)
        assert isinstance(rhs, ConstantPanels)
        writer, self.width, self.staged = self.writer, vectors * self.isa.lanes, lhs.block[0]
        limits = norm_limits(rhs.runs[0], self.sum_length, self.width)
        self.columns, self.segments = rhs.runs.shape[1], limits.shape[1]
        self._margins = writer.constant((LARGEST_SUM - limits).astype("int16"))
        """Added to a norm, these carry it into the top bit if it is too large."""
        sums = [
            self.in_panels(tap_set.values.reshape(self.columns, -1)).sum(1, "int32")
            for tap_set in rhs.tap_sets
        ]
        self._column_sums = writer.constant(np.array(sums))
        self._norms = writer.scratch(lhs.block[1] // self.sum_length)
        self._sums, self._starts = (writer.scratch(self.segments * self.word_size) for _ in range(2))
        self._center = self.code.register(tirx.const(0, "int32"))

    def begin_block(self, size: Index) -> None:
        super().begin_block(size)
        self._center.set(tirx.const(0, "int32"))  # A widened block is not centered.
        with self.code.when(tirx.Not(self.is_widened)):
            self._measure(size)

    def begin_panel(self, weights: Pointer, column: Index, columns: int) -> None:
        with self.code.when(tirx.Not(self.is_widened)):
            self._sum_panel(weights, column, columns)

    def initial(self, column: Index, row_sum: Expr | None, tap_set: Index) -> Expr:
        """The usual start, plus the term that centering takes off."""
        start = super().initial(column, row_sum, tap_set)
        sums = (self._column_sums + 4 * (tap_set * self.columns + column)).load("int32", self.isa.lanes)
        return start + sums * splat(self._center.value, self.isa.lanes)

    def multiply_bytes(self, accumulators: Accumulators, run: Run) -> None:
        for first, _ in self.pieces(run, self.sum_length):
            self._add_segment(accumulators, run, first)

    def _measure(self, size: Index) -> None:
        """Find the center of the bytes that were just staged, and the two norms of each of their segments."""
        code, piece = self.code, AVX2.width
        accumulator = code.register(filled(0, "int64", piece // 8))
        with code.loop(divide(size, piece), "piece") as number:
            codes = (self.staged + number * piece).load("uint8", piece)
            accumulator.set(
                accumulator.value
                + intrinsic(str(accumulator.value.ty), "x86.avx2.psad.bw", codes, like(codes, 0))
            )
        mean = tirx.Div(intrinsic("int64", "vector.reduce.add", accumulator.value), index(size))
        # From 1 to 254, half of any distance is a signed byte.
        self._center.set(cast("int32", tirx.Max(tirx.Min(mean, index(254)), index(1))))
        center = code.let(splat(cast("uint8", self._center.value), piece))

        def squares(place: Pointer) -> Expr:
            codes = place.load("uint8", piece)
            return half_squares(code.let(tirx.Max(codes, center) - tirx.Min(codes, center)))

        def add(a: Expr, b: Expr) -> Expr:
            return code.let(intrinsic(str(a.ty), "sadd.sat", a, bits_as("int16", b)))

        with code.loop(divide(size, 4 * self.sum_length), "segment") as number:
            first = self.staged + number * (4 * self.sum_length)
            norms = code.let(
                functools.reduce(add, [squares(first + i) for i in range(0, 4 * self.sum_length, piece)])
            )
            for step in (4, 2, 1):
                norms = add(norms, shuffle([bits_as("int32", norms)], (lane ^ step for lane in range(8))))
            (self._norms + 4 * number).store(part(norms, 0, 2))

    def _sum_panel(self, weights: Pointer, column: Index, columns: int) -> None:
        """Sum each segment of the panel that the next tiles will use."""
        code, isa = self.code, self.isa
        self._panel_margins = self._margins + divide(column, self.width) * (4 * self.segments)
        with code.loop(self.segments, "segment") as segment:
            first = (weights + segment * (self.sum_length * self.word_size)).pinned()
            sums = [code.register(filled(0, "int16", 2 * isa.lanes)) for _ in range(0, columns, isa.lanes)]
            for word in self._words():
                self._add_in_16_bits([sums], [filled(1, "uint8", isa.width)], first + word * self.word_size)
            for number, accumulator in enumerate(sums):
                offset = segment * self.word_size + number * isa.width
                (self._sums + offset).store(accumulator.value)
                (self._starts + offset).store(accumulator.value * self._less_center())

    def _add_segment(self, accumulators: Accumulators, run: Run, start: Index) -> None:
        """The segment from word `start` of the run: in 16 bits if it passes the check, else word by word."""
        rows, weights = run.rows, run.weights
        code, isa, number = self.code, self.isa, self._count(start)
        segment = code.let(self._count(run.first_word) + number)
        margins = (self._panel_margins + 4 * segment).load("uint32")
        norms = [self._norms + (self._count(row.offset) + 4 * number) for row in rows]
        carried = functools.reduce(operator.or_, [norm.load("uint32") + margins for norm in norms])
        passes = code.let(tirx.EQ(carried & tirx.const(0x80008000, "uint32"), tirx.const(0, "uint32")))

        def vectors(plane: Pointer) -> list[Expr]:
            place = plane + segment * self.word_size
            return [(place + i * isa.width).load("int16", 2 * isa.lanes) for i in range(len(accumulators[0]))]

        with code.when(passes):
            starts = vectors(self._starts)
            sums = [[code.register(start) for start in starts] for _ in rows]
            for word in self._words(start):
                spreads = (splat((row + 4 * word).load("int32"), isa.lanes) for row in rows)
                self._add_in_16_bits(sums, spreads, weights + word * self.word_size)
            for wide, short in zip(itertools.chain(*accumulators), itertools.chain(*sums), strict=True):
                wide.set(wide.value + isa.call("multiply_word_pairs", short.value, like(short.value, 1)))
        with code.when(tirx.Not(passes)):
            for vector, *column in zip(vectors(self._sums), *accumulators, strict=True):
                term = code.let(isa.call("multiply_word_pairs", vector, self._less_center()))
                for accumulator in column:
                    accumulator.set(accumulator.value + term)
            with code.loop(self.writer.opaque_count(self.sum_length), "word") as word:
                self.add_piece(accumulators, run, start + word)

    def _count(self, words: Index) -> Expr:
        return index(words) >> (self.sum_length.bit_length() - 1)

    def _words(self, first: Index = 0) -> Iterator[Index]:
        """Two a turn. With more, LLVM regroups the sums until they spill."""
        with self.code.loop(self.writer.opaque_count(self.sum_length // 2), "pair") as pair:
            yield from (first + 2 * pair + i for i in (0, 1))

    def _add_in_16_bits(self, sums: list[list[Register]], codes: Iterable[Expr], weights: Pointer) -> None:
        isa = self.isa
        vectors = [(weights + i * isa.width).load("int8", isa.width) for i in range(len(sums[0]))]
        for registers, word in zip(sums, codes, strict=True):
            spread = self.code.let(bits_as("uint8", word))
            for accumulator, vector in zip(registers, vectors, strict=True):
                accumulator.set(accumulator.value + isa.call("multiply_byte_pairs", spread, vector))

    def _less_center(self) -> Expr:
        return splat(cast("int16", 0 - self._center.value), 2 * self.isa.lanes)


SHORT_SUMS: dict[type[GuardedBytes], list[type[ShortSums]]] = {
    guard: [
        type(
            f"{guard.__name__}{length}",
            (ShortSums, guard),
            {"name": f"{name}_{length}", "sum_length": length},
        )
        for length in (32, 16, 8)  # Shorter sums gain nothing.
    ]
    for guard, name in ((BytePairs, "short_sums"), (SplitWeights, "split_sums"))
}
"""For each way to keep pairs from saturating, the microkernels that add short sums to it."""
