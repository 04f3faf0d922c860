"""A dense product on matrix registers.

They multiply far faster than vectors run the epilogue, and beside them. So each tile's accumulators go to memory,
and their epilogue is spread over the next tile's steps along K.
"""

from contextlib import AbstractContextManager

import numpy as np

from bridge.relay_ops.sizes import Shape, is_open
from bridge.targets.cpu.product.driver import PanelTask, ProductKernel
from bridge.targets.cpu.product.lhs.base import ConsecutiveRows
from bridge.targets.cpu.product.operands import DotWeights, Operand
from bridge.targets.cpu.product.panels import ConstantPanels, pack_words
from bridge.targets.cpu.vector.isa import Tiles
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.kernel.code import Index, ceil_div, divide, index, least, modulo, most, round_up
from bridge.targets.kernel.writer import Span

_SIDE = Tiles.ROWS
_ROW_SIZE = 4 * _SIDE
_TILE_SIZE = _SIDE * _ROW_SIZE
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
"""The registers' numbers."""


class TileRows(ConsecutiveRows):
    """Staged as (16 rows, step along K, row, byte), so that each register is loaded from one run of memory.

    Padding is left as it is: the weights there are zero, and rows past the end are never stored.
    """

    def __init__(self, operand: Operand, shape: Shape) -> None:
        self.operand, self.writer, self.shape, self.rows = operand, operand.writer, shape, shape[0]
        self.steps = ceil_div(shape[1], _ROW_SIZE)
        self.words = self.steps * _SIDE

    def reserve(self, rows: int) -> None:
        self.staged = self.writer.scratch(round_up(rows, _SIDE) * 4 * self.words)

    def stage_rows(self, batch: Index, first: Index, count: Index) -> Index:
        with self.writer.code.loop(count, "row") as row:
            to = (self.start(divide(row, _SIDE)) + modulo(row, _SIDE) * _ROW_SIZE).pinned()
            for span in self.writer.spans(self.shape, (first + row,)):
                self.operand.read(span).store(to + span.position[-1] * _SIDE)
        return 0

    def start(self, number: Index) -> Pointer:
        return self.staged + number * (self.steps * _TILE_SIZE)


class TilePanels(ConstantPanels):
    """Each vector of columns lies in one run, and there is an even number of them."""

    def __init__(self, left: Operand, weights: DotWeights) -> None:
        matrix = weights.values.reshape(len(weights.values), -1)
        padded = np.pad(matrix, ((0, -len(matrix) % (2 * _SIDE)), (0, -matrix.shape[1] % _ROW_SIZE)))
        super().__init__(left, DotWeights(weights.dot, padded), padded[None, :, None])

    def allocate(self, vectors: int) -> None:
        self.start = self.writer.constant(pack_words(self.dot, self.runs, _SIDE))


class TileKernel(ProductKernel):
    left: TileRows
    right: TilePanels

    def allocate(self) -> None:
        super().allocate()
        self.registers = self.dot.isa.tiles(self.code)
        self.pitch = _ROW_SIZE * round_up(self.tiling.vectors, 2)
        self.sums = self.writer.scratch(2 * self.tiling.rows * self.pitch)
        assert self.right.terms is not None
        self.terms = self.writer.constant(self.right.terms)

    def thread_state(self) -> AbstractContextManager[None]:
        """A multiply takes a cycle for each row that its registers are given."""
        rows = _SIDE if is_open(self.shape.rows) else min(self.shape.rows, _SIDE)
        return self.registers.configured(
            self.writer.constant(self.registers.configuration([rows] * 6 + [_SIDE] * 2))
        )

    def write_task(self, task: PanelTask) -> None:
        code, height, steps = self.code, self.tiling.rows, self.left.steps
        first, count = self.left.span(task.first_tile, task.end_tile)
        tiles, pairs = code.let(task.end_tile - task.first_tile), ceil_div(task.columns, 2 * _SIDE)
        stream = steps * _TILE_SIZE
        share = ceil_div(height, pairs * steps)
        lines = code.let(divide(tiles + (_SIDE - 1), tiles))
        with code.loop(tiles + 1, "tile") as tile:
            rows_left = code.let(index(count - tile * height))
            finished = code.let(index(tile - 1) * height)
            pending = code.let(most(least(least(count - finished, height), tile * height), 0))
            with code.loop(pairs, "pair") as pair:
                column = code.let(task.column + pair * (2 * _SIDE))
                weights = (self.right.start + column * (stream // _SIDE)).pinned()
                for half, registers in enumerate(_SUMS):
                    with code.when(rows_left > half * _SIDE):
                        for side, register in enumerate(registers):
                            self.registers.load(register, self.terms + 4 * (column + side * _SIDE), 0)
                with code.loop(steps, "step") as step:
                    with code.when(rows_left > 0):
                        self._multiply(tile, step, weights, rows_left)
                        self._prefetch(
                            weights + self.tiling.vectors * stream, (tile * steps + step) * lines, lines
                        )
                    done = code.let(index((pair * steps + step) * share))
                    with code.loop(most(least(pending - done, share), 0), "row") as row:
                        self._finish_row(task, tile - 1, first + finished, code.let(done + row))
                for half, registers in enumerate(_SUMS):
                    with code.when(rows_left > half * _SIDE):
                        for side, register in enumerate(registers):
                            to = self._sums(tile, half * _SIDE) + (2 * pair + side) * _ROW_SIZE
                            self.registers.store(register, to, self.pitch)

    def _multiply(self, tile: Index, step: Index, weights: Pointer, rows_left: Index) -> None:
        registers, stream = self.registers, self.left.steps * _TILE_SIZE
        rows = (self.left.start(2 * tile) + step * _TILE_SIZE).pinned()
        registers.load(_LEFT[0], rows, _ROW_SIZE)
        for side in (0, 1):
            registers.load(_RIGHT[side], weights + (side * stream + step * _TILE_SIZE), _ROW_SIZE)
            registers.multiply(_SUMS[0][side], _LEFT[0], _RIGHT[side])
        with self.code.when(rows_left > _SIDE):
            registers.load(_LEFT[1], rows + stream, _ROW_SIZE)
            for side in (0, 1):
                registers.multiply(_SUMS[1][side], _LEFT[1], _RIGHT[side])

    def _prefetch(self, upcoming: Pointer, first: Index, lines: Index) -> None:
        """The block's tiles share the fetching of the next panel."""
        if self.tiling.prefetch:
            with self.code.loop(lines, "line") as line:
                for side in (0, 1):
                    (
                        upcoming + (side * self.left.steps * _TILE_SIZE + (first + line) * CACHE_LINE)
                    ).prefetch()

    def _sums(self, tile: Index, row: Index) -> Pointer:
        return self.sums + (modulo(index(tile), 2) * self.tiling.rows + row) * self.pitch

    def _finish_row(self, task: PanelTask, tile: Index, first: Index, row: Index) -> None:
        whole, source = (self.shape.rows, self.shape.columns), self._sums(tile, row).pinned()
        self.writer.prefetch_epilogue(
            Span(whole, (first + row + self.tiling.rows, task.column), task.columns)
        )
        sums = [(source + 4 * at).load("int32", _SIDE) for at in range(0, task.columns, _SIDE)]
        self.emit(task, whole, (first + row,), sums)
