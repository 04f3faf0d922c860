"""The right side of a product: panels of columns, each laid out in the order that a tile reads it.

A panel is (word, vector, lane), where a word holds the dot's k of one column. For a matrix multiply, each two
words of a run are then mixed by `pair_words`.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
from tvm import tirx

from bridge.relay_ops.ir.products import zero_point_terms
from bridge.relay_ops.sizes import Extent, Shape, divides, is_open
from bridge.targets.cpu.product.lhs.matrix import stage_row
from bridge.targets.cpu.product.operands import DotWeights, Operand
from bridge.targets.cpu.vector.expressions import (
    bits_as,
    cast,
    deinterleave,
    filled,
    interleave,
    kind_of,
    like,
    part,
    splat,
)
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Code, Expr, Index, ceil_div, divide, index, least, round_up
from bridge.targets.kernel.terms import is_gathered, permuted


def pack_words(dot: Dot, values: np.ndarray, width: int) -> np.ndarray:
    """(group, column, run, element) to (group, panel, run and word, column of the panel, element of the word)."""
    groups, columns, _, length = values.shape
    padded = np.pad(values, ((0, 0), (0, -columns % width), (0, 0), (0, -length % dot.k_step)))
    # NumPy moves a word as one element several times as fast.
    words = np.ascontiguousarray(padded).view(f"u{dot.k_step * padded.itemsize}")
    words = words.reshape(groups, ceil_div(columns, width), width, -1, 1).transpose(0, 1, 3, 2, 4)
    packed = np.ascontiguousarray(words)
    if dot.pairs_words:
        runs = packed.reshape(-1, ceil_div(length, dot.k_step), width // dot.isa.lanes, dot.isa.lanes)
        first, second = runs[:, :-1:2], runs[:, 1::2]
        mixed = np.stack([first, second], -1).reshape(*first.shape[:-1], 2, dot.isa.lanes)
        first[...], second[...] = mixed[..., 0, :], mixed[..., 1, :]
    return packed.view(padded.dtype)


def pair_words(code: Code, first: Expr, second: Expr) -> list[Expr]:
    """Two words of a vector of columns, as both words of half of the columns, and both words of the others."""
    rows = [bits_as("int32", each) for each in (first, second)]
    half = kind_of(rows[0])[1] // 2
    return [code.let(interleave([part(row, start, half) for row in rows])) for start in (0, half)]


def load_weights(dot: Dot, start: Pointer, dtype: str) -> Expr:
    """One vector. Weights that fit 8 bits are stored so even for a 16-bit dot, and widened here."""
    vector = start.load(dtype, dot.isa.lanes * dot.k_step)
    return start.code.let(cast("int16", vector)) if dot.element == "int16" else vector


class Panels:
    dot: Dot
    dtype: str
    start: Pointer
    vector_size: int
    """Bytes of one word of a vector of columns."""

    def allocate(self, vectors: int) -> None:
        """For panels that are so many vectors wide."""
        raise NotImplementedError

    def pack(self, batch: Index) -> None:
        """Called when a thread comes to a batch."""

    def initial(self, column: Index, row_sum: Expr | None, tap_set: Index) -> Expr:
        """What a vector of accumulators starts from."""
        raise NotImplementedError


class ConstantPanels(Panels):
    """Weights, packed when compiling."""

    def __init__(
        self, left: Operand, weights: DotWeights, runs: np.ndarray, tap_sets: Sequence[DotWeights] = ()
    ) -> None:
        """`runs` is the values as (group, column, run, element). Each of `tap_sets` is a part that some tile uses."""
        self.writer, self.dot, self.runs = left.writer, weights.dot, runs
        self.dtype = runs.dtype.name
        self.vector_size = self.dot.isa.lanes * self.dot.k_step * runs.itemsize
        self.tap_sets = tap_sets or [weights]
        self.terms = None
        if self.dot.takes_bytes:
            self.terms = np.array(
                [zero_point_terms(part.centered, left.zero_point) for part in self.tap_sets]
            )
        self.zero_points = None if weights.zero_points is None else -weights.zero_points

    def allocate(self, vectors: int) -> None:
        self.start = self.writer.constant(pack_words(self.dot, self.runs, vectors * self.dot.isa.lanes))

    def initial(self, column: Index, row_sum: Expr | None, tap_set: Index) -> Expr:
        lanes, constant = self.dot.isa.lanes, self.writer.constant
        if self.terms is None:
            return filled(0, self.dot.accumulator, lanes)
        start = (constant(self.terms) + 4 * (tap_set * self.terms.shape[1] + column)).load("int32", lanes)
        if self.zero_points is None:
            return start
        return start + splat(row_sum, lanes) * (constant(self.zero_points) + 4 * column).load("int32", lanes)


class ActivationPanels(Panels):
    """A (batch, k, column) tensor, packed by each thread when it comes to a new batch."""

    def __init__(self, left: Operand, right: Operand, dot: Dot, shape: Shape) -> None:
        self.writer: CpuWriter = right.writer
        self.right, self.dot, self.shape = right, dot, shape
        self.dtype, self.vector_size = right.element, dot.isa.width
        self.words = ceil_div(shape[1], dot.k_step)
        self.has_terms = dot.takes_bytes
        zeros = [-left.zero_point, left.zero_point * right.zero_point]
        self.factors = self.writer.constant(np.array(zeros).astype("int32"))
        by_column = permuted(right.term, shape, (0, 2, 1)) if is_gathered(right.term) else None
        self.by_column = None if by_column is None or is_gathered(by_column) else by_column
        """The operand as (batch, column, k), if that is how it lies in memory."""

    def allocate(self, vectors: int) -> None:
        self.vectors, lanes = vectors, self.dot.isa.lanes
        columns = round_up(self.shape[2], vectors * lanes)
        self.start = self.writer.scratch(4 * self.words * columns)
        if self.has_terms:
            self.terms = self.writer.scratch(4 * columns)
        if self.by_column is not None:
            self.block_words = (
                lanes if is_open(self.words) else min(1 << (self.words - 1).bit_length(), lanes)
            )
            """Words that are transposed together."""
            self.pitch = 4 * round_up(self.words, self.block_words)
            self.columns = self.writer.scratch(self.pitch * columns)

    def pack(self, batch: Index) -> None:
        if self.by_column is None:
            self._interleave_rows(batch)
        else:
            self._transpose_columns(batch)
        if self.has_terms:
            self._sum_columns()
        if self.dot.pairs_words:
            self._pair_words()

    def initial(self, column: Index, row_sum: Expr | None, tap_set: Index) -> Expr:
        lanes = self.dot.isa.lanes
        if not self.has_terms:
            return filled(0, self.dot.accumulator, lanes)
        start = (self.terms + 4 * column).load("int32", lanes)
        return start if row_sum is None else start + splat(row_sum, lanes)

    def _vector(self, number: Index) -> Pointer:
        """The first word of a vector of columns. Its next is a panel's width further."""
        panel, within = self.writer.code.digits(number, self.shape[2], self.vectors)
        return (self.start + (panel * (self.words * self.vectors) + within) * self.vector_size).pinned()

    def _pieces(self, extent: Extent, width: int) -> Iterator[tuple[Index, int, bool]]:
        """(start, count, whether it may pass the end), which only the last piece of an open extent does."""
        code, whole = self.writer.code, extent // width * width
        for start, count in code.pieces(whole if is_open(extent) else extent, width, "word"):
            yield start, count, False
        if is_open(extent) and not divides(width, extent):
            with code.when(index(whole) < extent):
                yield whole, width, True

    def _interleave_rows(self, batch: Index) -> None:
        dot, k = self.dot, self.shape[1]
        for span in self.writer.spans(self.shape, (batch, 0)):
            start = span.position[-1]
            first = divide(start, dot.isa.lanes)
            targets = [self._vector(first + i) for i in range(ceil_div(span.count, dot.isa.lanes))]
            for row, rows, may_overhang in self._pieces(k, dot.k_step):
                taken = [least(row + i, k - 1) if may_overhang else row + i for i in range(rows)]
                chunks = [self.right.read(span.at(self.shape, batch, at, start)) for at in taken]
                vectors = [chunk.vectors() for chunk in chunks]
                for i in range(1, rows * may_overhang):
                    vectors[i] = [tirx.Select(index(row + i) < k, each, like(each, 0)) for each in vectors[i]]
                blank = [filled(0, self.dtype, dot.isa.lanes)] * (dot.k_step - rows)
                for target, *word in zip(targets, *vectors, strict=True):
                    (target + divide(row, dot.k_step) * (self.vectors * self.vector_size)).store(
                        interleave(word + blank)
                    )

    def _transpose_columns(self, batch: Index) -> None:
        assert self.by_column is not None
        code, lanes, (batches, k, columns) = self.writer.code, self.dot.isa.lanes, self.shape
        with code.loop(columns, "column") as column:
            to = (self.columns + column * self.pitch).pinned()
            stage_row(self.right, self.by_column, (batches, columns, k), (batch, column), to, self.dot)
        with code.loop(ceil_div(columns, lanes), "vector") as number:
            target, source = self._vector(number), self.columns + number * (lanes * self.pitch)
            for word, count, may_overhang in self._pieces(self.words, self.block_words):
                if self.pitch == 4 * self.block_words:
                    block = [
                        (source + i * self.vector_size).load("int32", lanes) for i in range(self.block_words)
                    ]
                else:
                    block = [(source + i * self.pitch + 4 * word).load("int32", lanes) for i in range(lanes)]
                for i, vector in enumerate(deinterleave(code, block)[:count]):
                    with code.when(index(word + i) < self.words) if may_overhang else nullcontext():
                        (target + (word + i) * (self.vectors * self.vector_size)).store(vector)

    def _pair_words(self) -> None:
        code, lanes, size = self.writer.code, self.dot.isa.lanes, self.vectors * self.vector_size
        with (
            code.loop(ceil_div(self.shape[2], self.vectors * lanes), "panel") as panel,
            code.loop(self.words // 2, "pair") as pair,
        ):
            start = (self.start + (panel * self.words + 2 * pair) * size).pinned()
            for offset in range(0, size, self.vector_size):
                places = (start + offset, start + (size + offset))
                words = [place.load("int32", lanes) for place in places]
                for place, vector in zip(places, pair_words(code, *words), strict=True):
                    place.store(vector)

    def _sum_columns(self) -> None:
        code, isa = self.writer.code, self.dot.isa
        by_sum, constant = (splat((self.factors + offset).load("int32"), isa.lanes) for offset in (0, 4))
        ones, depth = (
            filled(1, self.dot.element, isa.width),
            splat(index(self.shape[1]).astype("int32"), isa.lanes),
        )
        with code.loop(ceil_div(self.shape[2], self.vectors * isa.lanes), "panel") as panel:
            accumulators = [code.register(filled(0, "int32", isa.lanes)) for _ in range(self.vectors)]
            with code.loop(self.words, "word") as word:
                source = self.start + (panel * self.words + word) * (self.vectors * self.vector_size)
                for i, accumulator in enumerate(accumulators):
                    accumulator.set(
                        self.dot.accumulate(
                            accumulator.value, ones, (source + i * isa.width).load("int8", isa.width)
                        )
                    )
            for i, accumulator in enumerate(accumulators):
                (self.terms + (panel * self.vectors + i) * isa.width).store(
                    accumulator.value * by_sum + constant * depth
                )
