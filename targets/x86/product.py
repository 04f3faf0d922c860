"""The one product kernel, which dense, matmul and convolution share, in integers and in float.

for each task (batch, block of rows, panel of columns), split among the threads:
    stage the block and pack the batch's panels, unless this thread just did
    for each tile of the block:
        totals in registers += activations x weights, a word at a time
        the output stage, straight from those registers
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from targets.code import Code, Index, Register, ceil_div, divide, index, least, share
from targets.x86.chunks import Vectors
from targets.x86.image import ImageRows
from targets.x86.isa import Dot
from targets.x86.memory import CACHE_LINE, Pointer
from targets.x86.panels import ActivationPanels, ConstantPanels, load_weights
from targets.x86.rows import MatrixRows
from targets.x86.tiling import ProductShape, Tiling
from targets.x86.vector import splat
from targets.x86.writer import Place, Writer

_SHORT_RUN = 8
"""A run of up to this many words is unrolled whole."""


@dataclass(frozen=True)
class _Task:
    batch: Index
    first_row: Index
    group: Index
    column: Index
    columns: int
    weights: Pointer


@contextlib.contextmanager
def _if_changed(code: Code, latest: Register, value: Index) -> Iterator[None]:
    with code.when(tirx.NE(latest.value, index(value))):
        yield
        latest.set(index(value))


@dataclass(frozen=True)
class Product:
    writer: Writer
    dot: Dot
    shape: ProductShape
    left: MatrixRows | ImageRows
    right: ConstantPanels | ActivationPanels
    tiling: Tiling

    @property
    def _width(self) -> int:
        return self.tiling.vectors * self.dot.isa.lanes

    @property
    def _word_size(self) -> int:
        """Bytes of a panel for each word."""
        return self.tiling.vectors * self.right.vector_size

    @property
    def _tiles(self) -> int:
        return ceil_div(self.shape.rows, self.tiling.rows)

    def write(self) -> None:
        writer, code, shape, tiling = self.writer, self.writer.code, self.shape, self.tiling
        panels = ceil_div(shape.columns, self._width)
        vectors = shape.batches * shape.rows * shape.groups * ceil_div(shape.columns, self.dot.isa.lanes)
        with writer.threads(vectors * (shape.words + 4)):
            self.left.allocate(ceil_div(self._tiles, tiling.blocks) * tiling.rows)
            self.right.allocate(tiling.vectors)
            packed, staged = code.register(-1), code.register(-1)
            with writer.tasks(shape.batches, tiling.blocks, shape.groups, panels) as (
                batch,
                block,
                group,
                panel,
            ):
                first, end = (
                    code.let(least(share(number, self._tiles, tiling.blocks) * tiling.rows, shape.rows))
                    for number in (block, block + 1)
                )
                with _if_changed(code, packed, batch):
                    self.right.pack(batch)
                with _if_changed(code, staged, batch * tiling.blocks + block):
                    self.left.stage(batch, first, end - first)
                weights = self.right.start + (group * panels + panel) * (shape.words * self._word_size)
                for column, count in code.piece(panel, shape.columns, self._width):
                    self._write_block(_Task(batch, first, group, column, count, weights.pinned()), end)

    def _write_block(self, task: _Task, end: Index) -> None:
        code, rows = self.writer.code, self.tiling.rows
        with code.loop(divide(end - task.first_row, rows), "tile") as tile:
            self._write_tile(task, tile, code.let(task.first_row + tile * rows), rows)
        if rest := self.shape.rows % rows:
            with code.when(end >= self.shape.rows):
                self._write_tile(task, None, self.shape.rows - rest, rest)

    def _write_tile(self, task: _Task, number: Index | None, row: Index, rows: int) -> None:
        code, isa, shape = self.writer.code, self.dot.isa, self.shape
        column = task.group * shape.columns + task.column
        starts, totals = [], []
        for i in range(rows):
            starts.append(
                self.left.row(task.batch, task.first_row, row + i) + task.group * self.left.group_size
            )
            row_sum = self.left.row_sum(task.first_row, row + i)
            offsets = range(0, task.columns, isa.lanes)
            totals.append([code.register(self.right.initial(column + j, row_sum)) for j in offsets])

        with contextlib.ExitStack() as loops:
            run: Index = 0
            offset: Index = 0
            for count, step in self.left.taps:
                tap = loops.enter_context(code.loop(count, "tap"))
                run, offset = run * count + tap, offset + tap * step
            words = self.left.words
            for first, count in code.pieces(
                words, words if words <= _SHORT_RUN else self.tiling.unroll, "word"
            ):
                for word in (first + i for i in range(count)):
                    if number is not None:
                        self._prefetch(task, number * shape.words + run * words + word)
                    weights = (task.weights + (run * words + word) * self._word_size).pinned()
                    self._accumulate(totals, [start + (offset + 4 * word) for start in starts], weights)

        whole = (shape.batches, shape.rows, shape.groups * shape.columns)
        multiple = math.gcd(self._width, isa.width, shape.columns if shape.groups > 1 else 0)
        for i, registers in enumerate(totals):
            for j in range(0, task.columns, isa.width):
                lanes = self.writer.lanes(min(isa.width, task.columns - j))
                vectors = [code.let(each.value) for each in registers[j // isa.lanes :][:4]]
                place = Place(whole, (task.batch, row + i, column + j), lanes.count, multiple)
                self.writer.emit(place, Vectors(lanes, self.dot.total, vectors))

    def _accumulate(self, totals: list[list[Register]], activations: list[Pointer], weights: Pointer) -> None:
        dot, size = self.dot, self.right.vector_size
        vectors = [load_weights(dot, weights + j * size, self.right.dtype) for j in range(len(totals[0]))]
        for registers, word in zip(totals, activations, strict=True):
            spread = self.writer.code.let(splat(word.load(dot.total), dot.isa.lanes))
            for total, vector in zip(registers, vectors, strict=True):
                total.set(dot.accumulate(total.value, spread, vector))

    def _prefetch(self, task: _Task, turn: Index) -> None:
        """Spread the fetching of the next panel over all the turns that a block spends on this one."""
        if self.tiling.prefetch:
            tiles = max(self.shape.rows // self.tiling.rows // self.tiling.blocks, 1)
            step = min(ceil_div(self._word_size, tiles), CACHE_LINE)
            (task.weights + (self.shape.words * self._word_size + turn * step)).prefetch()
