"""The one product kernel, which dense, matmul and convolution share, in integers and in float.

for each task (batch, block of rows, panel of columns), split among the threads:
    stage the block and pack the batch's panels, unless this thread just did
    for each tile of the block:
        totals in registers += activations x weights, a word at a time
        the output stage, straight from those registers
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tvm import tirx

from bridge.targets.cpu.product.lhs.base import Left, Tile
from bridge.targets.cpu.product.microkernels.byte_pairs import Excess
from bridge.targets.cpu.product.microkernels.short_sums import ShortSums
from bridge.targets.cpu.product.panels import ActivationPanels, ConstantPanels, load_weights
from bridge.targets.cpu.product.tiling import ProductShape, Tiling
from bridge.targets.cpu.vector.chunks import Vectors
from bridge.targets.cpu.vector.expressions import splat
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.kernel.code import Code, Expr, Index, Register, ceil_div, index, share
from bridge.targets.kernel.writer import Span

_SHORT_RUN = 8
"""A run of up to this many words is unrolled whole."""

Fetch = tuple[Pointer, int]
"""Where a run starts to prefetch, and how many bytes for each word."""


@dataclass(frozen=True)
class Task:
    batch: Index
    first_tile: Index
    end_tile: Index
    group: Index
    column: Index
    """The panel's first column, counted over all groups."""
    columns: int
    weights: Pointer


@contextlib.contextmanager
def _if_changed(code: Code, latest: Register, value: Index) -> Iterator[None]:
    with code.when(tirx.NE(latest.value, index(value))):
        yield
        latest.set(index(value))


class Product:
    def __init__(
        self, shape: ProductShape, left: Left, right: ConstantPanels | ActivationPanels, tiling: Tiling
    ) -> None:
        dot = shape.dot
        self.writer, self.code = left.writer, left.writer.code
        self.dot, self.shape, self.left, self.right, self.tiling = dot, shape, left, right, tiling
        self.width = tiling.vectors * dot.isa.lanes
        self.word_size = tiling.vectors * right.vector_size
        """Bytes of a panel for each word."""

    def write(self) -> str:
        """Returns a description of the kernel."""
        writer, code, shape, blocks = self.writer, self.code, self.shape, self.tiling.blocks
        panels = ceil_div(shape.columns, self.width)
        vectors = shape.batches * shape.rows * shape.groups * ceil_div(shape.columns, self.dot.isa.lanes)
        with writer.threads(vectors * (shape.words + 4)):
            self.allocate()
            packed, staged = code.register(-1), code.register(-1)
            with writer.tasks(shape.batches, blocks, shape.groups, panels) as (batch, block, group, panel):
                first, end = (code.let(share(number, self.tiles, blocks)) for number in (block, block + 1))
                with _if_changed(code, packed, batch):
                    self.right.pack(batch)
                with _if_changed(code, staged, batch * blocks + block):
                    size = self.left.stage(batch, first, end)
                    if self.excess:
                        self.excess.treat(size)
                    if self.short_sums:
                        self.short_sums.forget()
                        with self._unless_widened():
                            self.short_sums.measure(size)
                weights = (
                    self.right.start + (group * panels + panel) * (shape.words * self.word_size)
                ).pinned()
                for column, count in code.piece(panel, shape.columns, self.width):
                    self.write_task(
                        Task(batch, first, end, group, group * shape.columns + column, count, weights)
                    )
        sums = f", 16-bit sums of {shape.stretch}" if shape.stretch else ""
        return f"{shape.kind} in {self.dot.element}, {self.tiling.rows}x{self.width} tiles{sums}"

    def allocate(self) -> None:
        self.tiles = self.left.allocate(self.tiling.rows, self.tiling.blocks)
        self.right.allocate(self.tiling.vectors)
        self.excess = (
            Excess(self.writer, self.left.block, self.left.starts_are_even)
            if (self.dot.element == "uint8" and not self.dot.isa.has_byte_dot)
            else None
        )
        self.short_sums = None
        if self.shape.stretch:
            assert isinstance(self.right, ConstantPanels)
            self.short_sums = ShortSums(self.right, self.left.block, self.shape.stretch, self.tiling.vectors)

    def write_task(self, task: Task) -> None:
        shape = self.shape
        whole = (shape.batches, shape.rows, shape.groups * shape.columns)
        if self.short_sums:
            with self._unless_widened():
                self.short_sums.start_panel(task.weights, task.column, task.columns)
        for tile in self.left.tiles(task.batch, task.first_tile, task.end_tile):
            for row in tile.rows:
                self.writer.prefetch_output_stage(Span(whole, (task.batch, row, task.column), task.columns))
            totals = self.multiply(task, tile, task.weights + shape.words * self.word_size, shape.words)
            for row, vectors in zip(tile.rows, totals, strict=True):
                self.emit(task, whole, (task.batch, row), vectors)

    def emit(self, task: Task, shape: tuple[int, ...], row: tuple[Index, ...], totals: list[Expr]) -> None:
        """The output stage, for one row of the task's panel."""
        isa = self.dot.isa
        multiple = math.gcd(self.width, isa.width, self.shape.columns if self.shape.groups > 1 else 0)
        for start in range(0, task.columns, isa.width):
            lanes = self.writer.lanes(min(isa.width, task.columns - start))
            place = Span(shape, (*row, task.column + start), lanes.count, multiple)
            self.writer.emit(place, Vectors(lanes, self.dot.accumulator, totals[start // isa.lanes :][:4]))

    def multiply(self, task: Task, tile: Tile, upcoming: Pointer, turns: int) -> list[list[Expr]]:
        """A tile's totals, by row and vector.

        The block's tiles take about `turns` words each, and share the fetching of as many `upcoming` ones.
        """
        code, words = self.code, self.left.words
        columns = [task.column + start for start in range(0, task.columns, self.dot.isa.lanes)]
        totals = [
            [code.register(self._initial(column, row_sum, tile.variant)) for column in columns]
            for row_sum in tile.sums or [None] * len(tile.rows)
        ]
        starts = [start + task.group * self.left.group_size for start in tile.starts]
        step = min(ceil_div(self.word_size, max(self.tiles // self.tiling.blocks - 1, 1)), CACHE_LINE)
        with contextlib.ExitStack() as loops:
            run = done = offset = 0
            for taps in tile.taps:
                number = loops.enter_context(code.loop(taps.count, "tap"))
                run, done = run * taps.extent + taps.first + number, done * taps.extent + number
                offset = offset + (taps.first + number) * taps.step
            starts = [start + offset for start in starts]
            weights = (task.weights + run * words * self.word_size).pinned()
            ahead = upcoming + (tile.number * turns + done * words) * step
            with self._unless_widened():
                self._add_run(totals, starts, weights, run, (ahead, step))
            if self.excess and self.excess.can_widen:
                with code.when(self.excess.is_widened):
                    for rows, picker in self.excess.halves(starts):
                        for word, _ in self._pieces(1, (ahead, step)):
                            self._accumulate(
                                totals,
                                [row + 4 * word for row in rows],
                                weights + word * self.word_size,
                                picker,
                            )
        return [[code.let(each.value) for each in row] for row in totals]

    def _unless_widened(self) -> contextlib.AbstractContextManager[None]:
        return self.code.when(tirx.Not(self.excess.is_widened)) if self.excess else contextlib.nullcontext()

    def _pieces(self, length: int, fetch: Fetch) -> Iterator[tuple[Index, int]]:
        """Loop over a run, `length` words at a time."""
        for first, count in self.code.pieces(self.left.words, length, "word"):
            for line in range(0, count * fetch[1], CACHE_LINE) if self.tiling.prefetch else ():
                (fetch[0] + (first * fetch[1] + line)).prefetch()
            yield first, count

    def _add_run(
        self, totals: list[list[Register]], starts: list[Pointer], weights: Pointer, run: Index, fetch: Fetch
    ) -> None:
        words = self.left.words
        length = self.shape.stretch or (words if words <= _SHORT_RUN else self.tiling.unroll)
        for first, count in self._pieces(length, fetch):
            remaining: Iterable[Index] = (first + i for i in range(count))
            if self.short_sums:
                remaining = self.short_sums.add(totals, starts, weights, run * words, first)
            for word in remaining:
                self._accumulate(
                    totals, [start + 4 * word for start in starts], weights + word * self.word_size
                )
        for word, places in self.excess.words(starts, words) if self.excess else ():
            self._accumulate(totals, places, weights + word * self.word_size)

    def _initial(self, column: Index, row_sum: Expr | None, variant: Index) -> Expr:
        start = self.right.initial(column, row_sum, variant)
        return start + self.short_sums.initial(column, variant) if self.short_sums else start

    def _accumulate(
        self,
        totals: list[list[Register]],
        activations: list[Pointer],
        weights: Pointer,
        picker: Expr | None = None,
    ) -> None:
        """With a `picker`, the activations are 16-bit, and meet the half of the weights that it picks."""
        dot, size = self.dot, self.right.vector_size
        vectors = [load_weights(dot, weights + j * size, self.right.dtype) for j in range(len(totals[0]))]
        if picker is not None:
            vectors = [self.code.let(dot.isa.call("multiply_byte_pairs", picker, each)) for each in vectors]
            dot = Dot(dot.isa, "int16")
        for registers, word in zip(totals, activations, strict=True):
            spread = self.code.let(splat(word.load(dot.accumulator), dot.isa.lanes))
            for total, vector in zip(registers, vectors, strict=True):
                total.set(dot.accumulate(total.value, spread, vector))
