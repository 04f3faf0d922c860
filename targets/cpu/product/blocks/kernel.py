"""Equation (8) of docs/arithmetic.md, under the product's driver.

for each segment of K:
    unpack the panel's weights for it, if enough tiles will read them
    for each tile, and each block of the segment:
        accumulators = activations x weights
        totals += accumulators x scales, in memory or in registers
the epilogue, from the totals
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import is_open
from bridge.targets.cpu.product.blocks.rows import BlockRows
from bridge.targets.cpu.product.blocks.weights import GRANULE, BlockWeights
from bridge.targets.cpu.product.driver import PanelTask, ProductKernel
from bridge.targets.cpu.product.microkernels.base import Values
from bridge.targets.cpu.product.microkernels.nibble_sums import NibbleSums
from bridge.targets.cpu.product.panels import pair_words
from bridge.targets.cpu.product.tiling import READ_AHEAD, Algorithm, ProductShape, Tiling
from bridge.targets.cpu.vector.expressions import bits_as, cast, filled, fma, like, splat
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, Register, ceil_div, divide, least
from bridge.targets.kernel.writer import Span

_SEGMENT_SIZE = 2**14
"""Bytes of unpacked weights, which leave most of the first cache to the rows."""
_UNROLLED_WORDS = NibbleSums.sum_length
_BIAS = np.float32(1.5 * 2**23)
"""A sum that starts from its bits is that much more as a float. Taking it off is quicker than a conversion."""
_LONGEST_BIASED = 2**22 // 128**2


@dataclass(frozen=True)
class _Stored:
    """A vector of totals in memory, which is used as a `Register` is."""

    place: Pointer
    lanes: int

    @property
    def value(self) -> Expr:
        return self.place.load("float32", self.lanes)

    def set(self, value: Expr) -> None:
        self.place.store(value)


def write_blocks(writer: CpuWriter, product: Node, shape: ProductShape, tiling: Tiling) -> None:
    weights = BlockWeights(writer, product, shape.dot, may_center=shape.algorithm is Algorithm.UNPACKED)
    block_size = shape.words // weights.blocks * tiling.vectors * shape.dot.isa.width
    segment = min(max(_SEGMENT_SIZE // block_size, 1), weights.blocks)
    rows = BlockRows(writer, weights, shape.rows, product.inputs[0].shape[1], segment)
    _BlockKernel(shape, rows, weights, tiling).write()


class _BlockKernel(ProductKernel):
    left: BlockRows
    right: BlockWeights

    def allocate(self) -> None:
        super().allocate()
        self.isa, self.granule_words = self.dot.isa, GRANULE // self.dot.k_step
        self.totals = self.writer.scratch(self.left.capacity * self.word_size)
        self.unpacks = self.shape.algorithm is Algorithm.UNPACKED
        if self.unpacks:
            self.unpacked = self.writer.scratch(self.left.segment * self.left.words * self.word_size)
        self.piece = _UNROLLED_WORDS // self.granule_words
        """The granules in each turn of the innermost loop."""
        self.pieces = ceil_div(self.right.granules, self.piece)
        fits_bias = self.right.is_centered and self.right.block_size <= _LONGEST_BIASED
        self.is_biased = self.shape.holds_totals and self.unpacks and self.dot.takes_bytes and fits_bias
        # Were this known to be zero, LLVM would hold what it moves in registers, and spill the accumulators.
        self.drift = self.code.let(self.writer.opaque_count(1) - 1) if self.unpacks else 0

    def write_task(self, task: PanelTask) -> None:
        code, right, lanes = self.code, self.right, self.isa.lanes
        first, count = self.left.span(task.first_tile, task.end_tile)
        self.vectors = ceil_div(task.columns, lanes)
        vector = code.let(divide(task.column, lanes))
        self.runs = [right.run(vector + i).pinned() for i in range(self.vectors)]
        if self.unpacks:
            self.next_runs = [
                right.run(vector + (self.tiling.vectors + i)).pinned() for i in range(self.vectors)
            ]
            turns = (task.end_tile - task.first_tile) * self.pieces
            self.stride = code.let(least(divide(turns + (right.record_size - 1), turns), CACHE_LINE))
        with code.loop(count, "row") as row:
            for total in self._totals(row):
                total.store(filled(0, "float32", lanes))
        with code.loop(ceil_div(right.blocks, self.left.segment), "segment") as segment:
            blocks = self.left.segment
            if right.blocks % blocks:
                blocks = code.let(least(right.blocks - segment * blocks, blocks))
            if self.unpacks:
                with code.loop(blocks, "block") as block:
                    self._unpack(segment, block)
            for row, height in self._tiles(count):
                self._add_segment(segment, blocks, row, height)
        whole = (self.shape.rows, self.shape.columns)
        with code.loop(count, "row") as row:
            self.writer.prefetch_epilogue(Span(whole, (first + row + 4, task.column), task.columns))
            self.emit(
                task, whole, (first + row,), [total.load("float32", lanes) for total in self._totals(row)]
            )

    def _tiles(self, count: Index) -> Iterator[tuple[Index, int]]:
        """Each one's first row in the block, and its height. None overlaps another, since totals are added to."""
        rows, tallest, done = self.shape.rows, self.tiling.rows, 0
        shorter = {2, 1} if is_open(rows) else {rows % tallest}
        for height in sorted({tallest, *(each for each in shorter if 0 < each < tallest)}, reverse=True):
            tiles = self.code.let(divide(count - done, height))
            with self.code.loop(tiles, "tile") as number:
                yield self.code.let(done + number * height), height
            done = self.code.let(done + tiles * height)

    def _totals(self, row: Index) -> list[Pointer]:
        return [self.totals + (row * self.word_size + i * self.isa.width) for i in range(self.vectors)]

    def _records(self, segment: Index, block: Index) -> list[Pointer]:
        return [run + (segment * self.left.segment + block) * self.right.record_size for run in self.runs]

    def _unpacked(self, block: Index, granule: Index, word: int, vector: int) -> Pointer:
        words = block * self.left.words + granule * self.granule_words + word
        return self.unpacked + (words * self.word_size + vector * self.isa.width)

    def _from_packed(self, records: list[Pointer]) -> Callable[[Index, int], list[Expr]]:
        """Gives a word of a granule, for each vector."""
        right = self.right
        zeros = [right.zero_points(each) if right.is_centered else None for each in records]
        return lambda granule, word: [
            right.word(record + granule * right.granule_size, word, zero)
            for record, zero in zip(records, zeros, strict=True)
        ]

    def _unpack(self, segment: Index, block: Index) -> None:
        weights = self._from_packed(self._records(segment, block))
        with self.code.loop(self.right.granules, "granule") as granule:
            words: Iterable[Sequence[Expr]] = (weights(granule, word) for word in range(self.granule_words))
            if self.dot.pairs_words:
                words = zip(*(pair_words(self.code, *pair) for pair in zip(*words, strict=True)), strict=True)
            for word, vectors in enumerate(words):
                for vector, value in enumerate(vectors):
                    self._unpacked(block, granule, word, vector).store(value)

    def _add_segment(self, segment: Index, blocks: Index, row: Index, height: int) -> None:
        def stored(moved: Index) -> list[list[_Stored]]:
            return [
                [_Stored(at, self.isa.lanes) for at in self._totals(row + i + moved)] for i in range(height)
            ]

        code, kernel = self.code, self.microkernel
        if not self.shape.holds_totals:
            with code.loop(blocks, "block") as block:
                self._add_block(segment, block, row, height, stored(block * self.drift))
            return
        before = kernel.arranged([[each.value for each in line] for line in stored(0)])
        held = [list(map(code.register, line)) for line in before]
        with code.loop(blocks, "block") as block:
            self._add_block(segment, block, row, height, held)
        after = kernel.restored([[code.let(each.value) for each in line] for line in held], height)
        for total, vector in zip(itertools.chain(*stored(0)), itertools.chain(*after), strict=True):
            total.set(vector)

    def _add_block(
        self,
        segment: Index,
        block: Index,
        row: Index,
        height: int,
        totals: Sequence[Sequence[Register | _Stored]],
    ) -> None:
        """The totals are in the microkernel's order."""
        kernel = self.microkernel
        code, left, lanes = self.code, self.left, self.isa.lanes
        number, records = code.let(segment * left.segment + block), self._records(segment, block)

        def from_scratch(granule: Index, word: int) -> list[Expr]:
            places = (self._unpacked(block, granule, word, i) for i in range(self.vectors))
            return [place.load(self.dot.accumulator, lanes) for place in places]

        weights = from_scratch if self.unpacks else self._from_packed(records)
        initial = kernel.arranged([self._initial(number, row + i, records) for i in range(height)])
        accumulators = kernel.accumulators_from(self._biases(initial, block) if self.is_biased else initial)
        start = left.start(segment, row, block).pinned()
        for first, count in code.pieces(self.right.granules, self.piece, "granule"):
            if self.tiling.prefetch:
                self._prefetch(number, row, divide(first, self.piece))

            def of_piece(word: int, first: Index = first) -> list[Expr]:
                return weights(first + word // self.granule_words, word % self.granule_words)

            rows = [start + (4 * first * self.granule_words + i * left.pitch) for i in range(height)]
            kernel.add_words(accumulators, rows, count * self.granule_words, of_piece)
        scales = [self.right.scales(record) for record in records]
        owns = [
            splat(left.scale(number, row + i).load("float32"), lanes) for i in range(height) if left.scales
        ]
        factors = kernel.arranged([[own * scale for scale in scales] for own in owns] or [scales] * height)
        for lines in zip(kernel.sums_in(accumulators), factors, totals, strict=True):
            for sums, by, total in zip(*lines, strict=True):
                real = (
                    bits_as("float32", sums) - like(by, float(_BIAS))
                    if self.is_biased
                    else cast("float32", sums)
                )
                total.set(fma(real, by, total.value))

    def _biases(self, tile: Values, block: Index) -> Values:
        """Each is loaded by itself, since a copy would take a multiply's turn."""
        lanes, count = self.isa.lanes, len(tile[0])
        start = self.writer.constant(np.full(len(tile) * count * lanes, _BIAS)) + block * self.drift
        places = ([start + 4 * lanes * (row * count + i) for i in range(count)] for row in range(len(tile)))
        return [[place.load("int32", lanes) for place in line] for line in places]

    def _initial(self, block: Index, row: Index, records: list[Pointer]) -> list[Expr]:
        """sum(a * (w - z)) = sum(a * w) - z * sum(a)."""
        blank = filled(0, self.dot.accumulator, self.isa.lanes)
        if not self.left.has_sums:
            return [blank] * len(records)
        term = self.code.let(splat(self.left.sum(block, row).load("int32"), self.isa.lanes))
        zeros = map(self.right.zero_points, records)
        return [
            term if each is None else Dot(self.isa, "int16").accumulate(blank, term, blank - each)
            for each in zeros
        ]

    def _prefetch(self, block: Index, row: Index, piece: Index) -> None:
        """Tiles that read the scratch share the fetching of the next panel. Others fetch ahead of themselves."""
        size = self.right.record_size
        if self.unpacks:
            runs, offsets = (
                self.next_runs,
                [(divide(row, self.tiling.rows) * self.pieces + piece) * self.stride],
            )
        else:
            step = ceil_div(size, self.pieces)
            runs, offsets = self.runs, [READ_AHEAD + piece * step + at for at in range(0, step, CACHE_LINE)]
        for run, offset in itertools.product(runs, offsets):
            (run + (block * size + offset)).prefetch()
