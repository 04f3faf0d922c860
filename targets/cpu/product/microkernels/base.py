"""What the product's driver needs of a microkernel, with the plain form: one dot for each word of K."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bridge.targets.cpu.product.lhs.base import Lhs
from bridge.targets.cpu.product.panels import Panels, load_weights
from bridge.targets.cpu.vector.isa import Dot, Isa, Tiles
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.kernel.code import Expr, Index, Register, round_up

_SHORT_RUN = 8
"""A run of up to this many words is unrolled whole."""
_MOST_ROWS = 12
"""Each row of a tile needs an address, and x86 has 16 general registers."""

Accumulators = list[list[Register]]
"""A register tile: by row and vector, unless its microkernel has an order of its own."""
Values = list[list[Expr]]
Weights = Callable[[int], list[Expr]]
"""Gives a word of the right side, for each of a tile's vectors."""


@dataclass(frozen=True)
class Run:
    """The part of K that lies unbroken in each of a tile's rows."""

    rows: list[Pointer]
    words: Index
    weights: Pointer
    first_word: Index
    """Where in the panel `weights` is."""
    upcoming: Pointer
    """Where to start prefetching."""
    prefetch_step: Index
    """The bytes to prefetch for each word: a cache line at most, unless they are known."""
    streams: int = 1
    """How many neighbouring panels the tile spans."""
    column: Index = 0
    """The tile's first."""


class Microkernel:
    name: ClassVar[str]
    """As tuning records store it."""
    element: ClassVar[str]
    """Of the `Dot` that it uses, which decides how both sides are packed."""
    rewrites_lhs: ClassVar[bool] = False
    """Whether it changes a block of the left side, which must then be a copy."""
    splits_weights: ClassVar[bool] = False
    """Whether it keeps a part of a dense layer's weights out of the panels."""
    has_signed_lhs: ClassVar[bool] = False
    """Whether the activations are the signed side of its dot on bytes."""
    sum_length: ClassVar[int] = 0
    """The words that it adds up in 16 bits, if any. It then needs constant weights and runs of whole sums."""
    word_granule: ClassVar[int] = 1
    """K is padded to a multiple of this many words."""
    tile_rows: ClassVar[int] = 0
    """The height of its tile, if vector registers do not set it."""
    row_granule: ClassVar[int] = 1
    """A tile takes as long as one whose height is the next multiple of this."""

    @classmethod
    def dot_for(cls, isa: Isa) -> Dot:
        return Dot(isa, cls.element)

    @classmethod
    def words_in_step(cls, isa: Isa) -> int:
        """A turn of the innermost loop takes `unroll` steps."""
        return isa.words_per_load

    @classmethod
    def accumulators(cls, rows: int, vectors: int) -> int:
        return round_up(rows, cls.row_granule) * vectors

    @classmethod
    def registers(cls, isa: Isa, rows: int, vectors: int) -> int:
        """Those of a tile: its accumulators, one word of weights, and the activations at hand."""
        activations = rows if isa.words_per_load > 1 else 1
        return cls.accumulators(rows, vectors) + vectors + activations + cls.dot_for(isa).temporaries

    @classmethod
    def most_rows(cls, isa: Isa, vectors: int) -> int:
        fitting = (
            rows for rows in range(_MOST_ROWS, 1, -1) if cls.registers(isa, rows, vectors) <= isa.registers
        )
        return next(fitting, 1)

    @classmethod
    def widest_tile(cls, usual: int, words: int, vectors: int, packs_rhs: bool) -> int:
        """The most vectors that a tile should have, in a product with this many words and vectors."""
        return usual

    @classmethod
    def default_rows(cls, most: int) -> int:
        """The tallest tile to take unmeasured, of those that the registers hold."""
        return most

    @classmethod
    def fewest_tiles(cls, rows: int) -> int:
        """How many tiles of this height repay the staging of a block."""
        return 8

    @classmethod
    def in_panels(cls, filters: np.ndarray) -> np.ndarray:
        """The part of weights, as (column, k), that goes in the panels."""
        return filters

    def __init__(self, lhs: Lhs, rhs: Panels, vectors: int, unroll: int) -> None:
        """Both sides are already allocated."""
        self.lhs, self.rhs, self.unroll = lhs, rhs, unroll
        self.writer, self.code, self.isa, self.dot = lhs.writer, lhs.writer.code, lhs.writer.isa, rhs.dot
        self.word_size = vectors * rhs.vector_size
        """Bytes of a panel for each word."""
        self._panel_size = lhs.words * self.word_size

    def begin_block(self, size: Index) -> None:
        """Called once a block of the left side, of this many bytes, is staged."""

    def begin_panel(self, weights: Pointer, column: Index, columns: int) -> None:
        """Called before a block's tiles pass over a panel."""

    def initial(self, column: Index, row_sum: Expr | None, tap_set: Index) -> Expr:
        """What a vector of accumulators starts from."""
        return self.rhs.initial(column, row_sum, tap_set)

    def begin_tile(self, initial: Values) -> Accumulators:
        """`initial` is by row and vector."""
        return self.accumulators_from(self.arranged(initial))

    def end_tile(self, accumulators: Accumulators, rows: int) -> Values:
        """The sums, by row and vector."""
        return self.restored(self.sums_in(accumulators), rows)

    def arranged(self, tile: Values) -> Values:
        """A value for each result of a tile, in the order of the lanes in which this adds them up."""
        return tile

    def restored(self, arranged: Values, rows: int) -> Values:
        return arranged

    def accumulators_from(self, arranged: Values) -> Accumulators:
        return [[self.code.register(vector) for vector in row] for row in arranged]

    def sums_in(self, accumulators: Accumulators) -> Values:
        return [[self.code.let(register.value) for register in row] for row in accumulators]

    def vectors_in(self, accumulators: Accumulators) -> int:
        return len(accumulators[0])

    def multiply(self, accumulators: Accumulators, run: Run) -> None:
        is_short = isinstance(run.words, int) and run.words <= _SHORT_RUN
        for first, count in self.pieces(
            run, run.words if is_short else self.unroll * self.words_in_step(self.isa)
        ):
            self.add_piece(accumulators, run, first, count)

    def pieces(self, run: Run, length: int) -> Iterator[tuple[Index, int]]:
        """Loop over a run, `length` words at a time."""
        for first, count in self.code.pieces(run.words, length, "word"):
            self.prefetch(run, first, count)
            yield first, count

    def prefetch(self, run: Run, first: Index, count: int) -> None:
        step = run.prefetch_step
        lines = (
            range(0, count * step, CACHE_LINE)
            if isinstance(step, int)
            else [i * step for i in range(0, count, self.isa.words_per_load)]
        )
        for stream, line in itertools.product(range(run.streams), lines):
            (run.upcoming + (stream * self._panel_size + first * step + line)).prefetch()

    def add_piece(self, accumulators: Accumulators, run: Run, first: Index, count: int = 1) -> None:
        rows, vectors = [row + 4 * first for row in run.rows], self.vectors_in(accumulators)
        self.add_words(accumulators, rows, count, lambda word: self.load_weights(run, first + word, vectors))

    def add_words(
        self, accumulators: Accumulators, rows: list[Pointer], count: int, weights: Weights
    ) -> None:
        """The straight code for `count` words of each row."""
        for word in range(count):
            self.outer_product(self.dot, accumulators, rows, weights(word), word, count)

    def load_weights(self, run: Run, word: Index, vectors: int) -> list[Expr]:
        start = run.weights + word * self.word_size
        places = (divmod(vector * self.rhs.vector_size, self.word_size) for vector in range(vectors))
        return [
            load_weights(self.dot, start + (stream * self._panel_size + offset), self.rhs.dtype)
            for stream, offset in places
        ]

    def outer_product(
        self,
        dot: Dot,
        accumulators: Accumulators,
        rows: list[Pointer],
        weights: list[Expr],
        word: int = 0,
        count: int = 1,
    ) -> None:
        """Broadcast one of `count` words of each row, and add its dot with each vector of weights."""
        for row, start in zip(accumulators, rows, strict=True):
            spread = self.code.let(dot.isa.spread_word(start, dot.accumulator, word, count))
            for accumulator, vector in zip(row, weights, strict=True):
                accumulator.set(dot.accumulate(accumulator.value, spread, vector))


class FloatDot(Microkernel):
    name, element = "float_dot", "float32"


class ByteDot(Microkernel):
    """For instruction sets whose dot on bytes is exact."""

    name, element = "byte_dot", "uint8"


class SignedDot(Microkernel):
    """The same where both sides are signed. Unsigned codes move by 128, with their zero point, as they are staged."""

    name, element = "signed_dot", "int8"


class Int16Dot(Microkernel):
    """Exact for any codes on any CPU, at half the rate of bytes or less."""

    name, element = "int16_dot", "int16"


class TileDot(Microkernel):
    """`ByteDot` on matrix registers, two by two. `product/tiles.py` has its loops."""

    name, element, word_granule, tile_rows = "tile_dot", "uint8", Tiles.ROWS, 2 * Tiles.ROWS

    @classmethod
    def fewest_tiles(cls, rows: int) -> int:
        return 4
