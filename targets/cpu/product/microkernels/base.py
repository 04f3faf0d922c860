"""What the product's driver needs of a microkernel, with the plain form: one dot for each word of K."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bridge.targets.cpu.product.lhs.base import Lhs
from bridge.targets.cpu.product.panels import Panels, load_weights
from bridge.targets.cpu.vector.expressions import splat
from bridge.targets.cpu.vector.isa import Dot, Tiles
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.kernel.code import Expr, Index, Register

_SHORT_RUN = 8
"""A run of up to this many words is unrolled whole."""

Accumulators = list[list[Register]]
"""A register tile, by row and vector."""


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

    def multiply(self, accumulators: Accumulators, run: Run) -> None:
        is_short = isinstance(run.words, int) and run.words <= _SHORT_RUN
        for first, count in self.pieces(run, run.words if is_short else self.unroll):
            for word in range(count):
                self.add_word(accumulators, run, first + word)

    def pieces(self, run: Run, length: int) -> Iterator[tuple[Index, int]]:
        """Loop over a run, `length` words at a time."""
        for first, count in self.code.pieces(run.words, length, "word"):
            self.prefetch(run, first, count)
            yield first, count

    def prefetch(self, run: Run, first: Index, count: int) -> None:
        step = run.prefetch_step
        lines = (
            range(0, count * step, CACHE_LINE) if isinstance(step, int) else [i * step for i in range(count)]
        )
        for stream, line in itertools.product(range(run.streams), lines):
            (run.upcoming + (stream * self._panel_size + first * step + line)).prefetch()

    def add_word(self, accumulators: Accumulators, run: Run, word: Index) -> None:
        weights = self.load_weights(run, word, len(accumulators[0]))
        self.outer_product(self.dot, accumulators, [row + 4 * word for row in run.rows], weights)

    def load_weights(self, run: Run, word: Index, vectors: int) -> list[Expr]:
        start = run.weights + word * self.word_size
        places = (divmod(vector * self.rhs.vector_size, self.word_size) for vector in range(vectors))
        return [
            load_weights(self.dot, start + (stream * self._panel_size + offset), self.rhs.dtype)
            for stream, offset in places
        ]

    def outer_product(
        self, dot: Dot, accumulators: Accumulators, words: list[Pointer], weights: list[Expr]
    ) -> None:
        """Broadcast one word of each row, and add its dot with each vector of weights."""
        for row, word in zip(accumulators, words, strict=True):
            spread = self.code.let(splat(word.load(dot.accumulator), dot.isa.lanes))
            for accumulator, vector in zip(row, weights, strict=True):
                accumulator.set(dot.accumulate(accumulator.value, spread, vector))


class FloatDot(Microkernel):
    name, element = "float_dot", "float32"


class ByteDot(Microkernel):
    """For instruction sets whose dot on bytes is exact."""

    name, element = "byte_dot", "uint8"


class Int16Dot(Microkernel):
    """Exact for any codes on any CPU, at half the rate of bytes."""

    name, element = "int16_dot", "int16"


class TileDot(Microkernel):
    """`ByteDot` on matrix registers, two by two. `product/tiles.py` has its loops."""

    name, element, word_granule, tile_rows = "tile_dot", "uint8", Tiles.ROWS, 2 * Tiles.ROWS

    @classmethod
    def fewest_tiles(cls, rows: int) -> int:
        return 4


class NibbleSums(Microkernel):
    """Products with 4-bit weights are so small that eight words of them add up in 16 bits, with no byte dot."""

    name, element, sum_length = "nibble_sums", "uint8", 8
