"""Byte products that are summed in 16 bits, for any weights and for activations that lie around zero.

pmaddubsw takes the activations as its signed side, and the weights, plus 128, as its unsigned side. A segment's sums
start from -128 * sum(a), and wrap back into range. They are exact if no two neighbouring activations add up to more
than 128 in size, and if the sums fit, which `short_sums.py` shows how to prove from norms.

A segment that fails takes two turns of the same loop: one for its activations' high nibbles, and one for the low.
Those always fit. A transformer's codes are small beside a few outliers, so most of its segments take one turn.
A block in which most would take two is widened instead: its even and its odd codes take the 16-bit dot.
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
from bridge.targets.cpu.isa.x86 import AVX2, X86
from bridge.targets.cpu.product.lhs.base import Lhs
from bridge.targets.cpu.product.lhs.matrix import MatrixRows
from bridge.targets.cpu.product.microkernels.base import Accumulators, Microkernel, Run
from bridge.targets.cpu.product.microkernels.short_sums import LARGEST_SUM, half_squares, norm_limits
from bridge.targets.cpu.product.panels import ConstantPanels, Panels
from bridge.targets.cpu.vector.expressions import (
    bits_as,
    cast,
    fenced,
    filled,
    intrinsic,
    like,
    part,
    shuffle,
    splat,
)
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, index, least

_OFFSET = 128
_PLANES = 3
"""The codes, their high nibbles and their low ones."""
_SEGMENT = AVX2.width
"""Bytes of a row."""
_CHECKED = 48
"""Segments that share a mask of failures. Those past a row's end are read, and not used."""
_PREFETCHED = 4
"""Words for each prefetch."""
_LARGEST_TILE = 128
"""Vectors."""
_MOST_FAILING = 4
"""If one in this many of a block's segments fails against a usual panel, over half of its tiles' do."""


def lies_around_zero(product: Node) -> bool:
    codes = behind_views(product.inputs[0])
    middle = _OFFSET * (codes.dtype == "uint8")
    if isinstance(codes.qnn, qnn.DynamicQuantize):
        return codes.inputs[2].is_constant and bool((codes.inputs[2].data == middle).all())
    return input_zero_point(product) == middle


class SignedSums(Microkernel):
    """For dense layers."""

    name, element, sum_length = "signed_sums", "uint8", 8
    rewrites_lhs = has_signed_lhs = True
    isa: X86

    @classmethod
    def widest_tile(cls, usual: int, words: int, vectors: int, packs_rhs: bool) -> int:
        return max(usual, 3)

    @classmethod
    def default_rows(cls, most: int) -> int:
        """One row that fails costs the whole tile a turn."""
        return min(most, 4)

    @classmethod
    def fewest_tiles(cls, rows: int) -> int:
        return 128 // rows

    @classmethod
    def in_panels(cls, filters: np.ndarray) -> np.ndarray:
        return filters ^ np.int8(-_OFFSET)

    def __init__(self, lhs: Lhs, rhs: Panels, vectors: int, unroll: int) -> None:
        super().__init__(lhs, rhs, vectors, unroll)
        assert isinstance(lhs, MatrixRows) and isinstance(rhs, ConstantPanels)
        self.vectors, (self.staged, size) = vectors, lhs.block
        limits = norm_limits(rhs.tap_sets[0].values, self.sum_length, vectors * self.isa.lanes)
        self.segments = limits.shape[1]
        self._margins = self.writer.constant(
            np.pad((LARGEST_SUM - limits).astype("int16").ravel(), (0, 2 * _CHECKED))
        )
        """Added to a norm, these carry it into the top bit if it is too large."""
        self._planes, self._plane_size = self.writer.scratch(_PLANES * size), size
        self._norms, self._starts = (self.writer.scratch(n * size // self.sum_length) for n in (1, _PLANES))
        """These have an int16 for each half of a segment's words."""
        self._totals = self.writer.scratch(_LARGEST_TILE * self.isa.width)
        self._usual_limit = self.writer.scalar(int(np.median(limits)), "int16")
        self._is_widened = self.code.register(1)
        self._sums = lhs.height > 1
        """A single row waits for its weights, which are best read in order."""

    def begin_block(self, size: Index) -> None:
        code, segments = self.code, self.code.let(divide(size, _SEGMENT))
        if self._sums:
            self._is_widened.set(cast("int64", self._measure(segments) * _MOST_FAILING > segments))
        with code.when(self._is_widened.value > 0), code.loop(divide(segments, self.segments), "row") as row:
            self._widen_row(code.let(row * self.segments))

    def _measure(self, segments: Index) -> Expr:
        """Store each segment's planes, starts and norms. Returns how many would fail against a usual panel."""
        code, ones = self.code, filled(1, "uint8", _SEGMENT)
        failing, limit = code.register(0), code.let(splat(self._usual_limit.load("int16"), 2))
        with code.loop(segments, "segment") as number:
            codes = (self.staged + number * _SEGMENT).load("int8", _SEGMENT)
            planes = [codes, code.let(codes >> like(codes, 4)), code.let(codes & like(codes, 15))]
            pairs = [code.let(AVX2.call("multiply_byte_pairs", ones, each)) for each in planes]
            squares = code.let(half_squares(code.let(bits_as("uint8", _size(codes)))))
            saturates = tirx.GT(_size(pairs[0]), like(pairs[0], _OFFSET))
            squares = code.let(tirx.Select(saturates, like(squares, LARGEST_SUM), squares))
            totals = self._add_words([*pairs, squares])
            starts = code.let(totals * like(totals, -_OFFSET))
            (self._norms + 4 * number).store(norms := code.let(part(totals, 2 * _PLANES, 2)))
            failing.set(
                failing.value
                + cast("int64", tirx.NE(bits_as("int32", tirx.Max(norms, limit)), bits_as("int32", limit)))
            )
            for plane, values in enumerate(planes):
                offset = plane * self._plane_size + number * _SEGMENT
                (self._planes + offset).store(values)
                (self._starts + (plane * self._plane_size // self.sum_length + 4 * number)).store(
                    part(starts, 2 * plane, 2)
                )

        return failing.value

    def _widen_row(self, first: Index) -> None:
        """Into the first two planes. Its first start is then an int32, for the whole row."""
        code = self.code
        total = code.register(filled(0, "int32", AVX2.lanes))
        with code.loop(self.segments, "segment") as number:
            offset = (first + number) * _SEGMENT
            pairs = (self.staged + offset).load("int16", _SEGMENT // 2)
            for plane, high in enumerate((pairs << like(pairs, 8), pairs)):
                codes = code.let(high >> like(high, 8))
                (self._planes + (plane * self._plane_size + offset)).store(codes)
                total.set(Dot(AVX2, "int16").accumulate(total.value, codes, like(codes, -_OFFSET)))
        (self._starts + 4 * first).store(intrinsic("int32", "vector.reduce.add", total.value))

    def _add_words(self, vectors: list[Expr]) -> Expr:
        """For each of four vectors of int16, the saturated sums of its even and of its odd elements."""

        def fold(a: Expr, b: Expr, firsts: tuple[int, ...], gap: int) -> Expr:
            words = [bits_as("int32", a), bits_as("int32", b)]
            halves = [bits_as("int16", shuffle(words, (at + by for at in firsts))) for by in (0, gap)]
            return self.code.let(intrinsic(str(halves[0].ty), "sadd.sat", *halves))

        within = (0, 2, 8, 10, 4, 6, 12, 14)
        a, b, c, d = vectors
        halves = fold(fold(a, b, within, 1), fold(c, d, within, 1), within, 1)
        return fold(halves, halves, (0, 1, 2, 3), 4)

    def multiply(self, accumulators: Accumulators, run: Run) -> None:
        first = self.code.let(index(run.rows[0].offset) >> index(3))
        with self.code.when(self._is_widened.value > 0):
            self._multiply_widened(accumulators, run, first)
        if self._sums:
            with self.code.when(self._is_widened.value < 1):
                self._multiply_segments(accumulators, run, first)

    def _multiply_widened(self, accumulators: Accumulators, run: Run, first: Index) -> None:
        """Here and below, `first` is the place of the tile's first row among the norms and the starts."""
        places = [first + row * 4 * self.segments for row in range(len(accumulators))]
        for place, row in zip(places, accumulators, strict=True):
            start = splat((self._starts + place).load("int32"), self.isa.lanes)
            for accumulator in row:
                accumulator.set(accumulator.value + start)
        # Only a single row has the registers for both planes at once.
        for planes in [(0,), (1,)] if self._sums else [(0, 1)]:
            for word, _ in self.pieces(run, 1):
                pairs = [
                    bits_as("uint16", each) for each in self.load_weights(run, word, len(accumulators[0]))
                ]
                for plane in planes:
                    halves = [self.code.let(x >> like(x, 8) if plane else x & like(x, 255)) for x in pairs]
                    words = [
                        self._planes + (plane * self._plane_size + at * self.sum_length + 4 * word)
                        for at in places
                    ]
                    self.outer_product(Dot(self.isa, "int16"), accumulators, words, halves)

    def _multiply_segments(self, accumulators: Accumulators, run: Run, first: Index) -> None:
        code, lanes = self.code, self.isa.lanes
        # Were this known to be zero, LLVM would hold the totals in registers, and spill the 16-bit sums.
        drift = code.let(self.writer.opaque_count(1) - 1)
        wide = list(itertools.chain(*accumulators))
        totals = [self._totals + number * self.isa.width for number in range(len(wide))]
        for total, accumulator in zip(totals, wide, strict=True):
            total.store(accumulator.value)
        for segment, place, gain in self._turns(accumulators, run, first):
            sums = self._sum_segment(accumulators, run, code.let(segment * self.sum_length), place)
            for start, short in zip(totals, itertools.chain(*sums), strict=True):
                total = start + (segment & drift)
                total.store(
                    total.load("int32", lanes) + self.isa.call("multiply_word_pairs", short.value, gain)
                )
        for total, accumulator in zip(totals, wide, strict=True):
            accumulator.set(total.load("int32", lanes))

    def _turns(
        self, accumulators: Accumulators, run: Run, first: Index
    ) -> Iterator[tuple[Index, Index, Expr]]:
        """Loop over each plane's segments: the number, the place of the first row's starts, and a code's worth."""
        code = self.code
        with code.loop(ceil_div(self.segments, _CHECKED), "segments") as number:
            start = code.let(number * _CHECKED)
            every = code.let((index(1) << index(least(self.segments - start, _CHECKED))) - 1)
            failing = code.let(self._failing(accumulators, run, first, start) & every)
            with code.loop(tirx.Select(failing > 0, index(_PLANES), index(1)), "plane") as plane:
                pending = code.register(tirx.Select(plane > 0, failing, every - failing))
                origin = code.let(first + plane * (self._plane_size // self.sum_length))
                gain = code.let(splat(cast("int16", 1 + 15 * (plane & index(1))), 2 * self.isa.lanes))
                with code.as_long_as(tirx.NE(pending.value, index(0))):
                    segment = code.let(start + intrinsic("int64", "cttz", pending.value, tirx.const(True)))
                    pending.set(pending.value & (pending.value - 1))
                    yield segment, code.let(origin + 4 * segment), gain

    def _failing(self, accumulators: Accumulators, run: Run, first: Index, start: Index) -> Expr:
        """A bit for each segment from `start`, which is set if one of the tile's sums may not fit."""
        pitch, panels = 4 * self.segments, range(ceil_div(len(accumulators[0]), self.vectors))
        margins = (self._margins + divide(run.column, self.vectors * self.isa.lanes) * pitch).pinned()

        def largest(places: Iterable[Pointer]) -> Expr:
            return bits_as("uint16", functools.reduce(tirx.Max, [each.load("int16", 16) for each in places]))

        def bits(number: int) -> Expr:
            at = 4 * (start + number)
            norms = largest(self._norms + (first + row * pitch + at) for row in range(len(accumulators)))
            carried = self.code.let(
                bits_as("uint32", norms + largest(margins + (each * pitch + at) for each in panels))
            )
            signs = bits_as("float32", carried | carried << like(carried, 16))
            return cast("int64", intrinsic("int32", "x86.avx.movmsk.ps.256", signs)) << index(number)

        return functools.reduce(operator.or_, map(bits, range(0, min(self.segments, _CHECKED), AVX2.lanes)))

    def _sum_segment(self, accumulators: Accumulators, run: Run, first: Index, place: Index) -> Accumulators:
        """From word `first`. `place` is that of the first row's starts."""
        code, isa, vectors = self.code, self.isa, len(accumulators[0])
        places = [place + row * 4 * self.segments for row in range(len(accumulators))]

        def spread(word: Pointer, dtype: str) -> Expr:
            return code.let(bits_as(dtype, splat(word.load("int32"), isa.lanes)))

        starts = [spread(self._starts + at, "int16") for at in places]
        sums = [[code.register(start) for _ in range(vectors)] for start in starts]
        for word in range(self.sum_length):
            if word % _PREFETCHED == 0:
                self.prefetch(run, first + word, 1)
            weights = self.load_weights(run, first + word, vectors)
            for at, row in zip(places, sums, strict=True):
                codes = spread(self._planes + (at * self.sum_length + 4 * word), "int8")
                for short, vector in zip(row, weights, strict=True):
                    short.set(
                        fenced(short.value + isa.call("multiply_byte_pairs", bits_as("uint8", vector), codes))
                    )
        return sums


def _size(values: Expr) -> Expr:
    return intrinsic(str(values.ty), "abs", values, tirx.const(False))
