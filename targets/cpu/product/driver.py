"""The one product kernel, which dense, matmul and convolution share, in integers and in float.

for each task (batch, block of rows, panel of columns), split among the threads:
    stage the block and pack the batch's panels, unless this thread just did
    for each tile of the block:
        the microkernel: accumulators += activations x weights
        the epilogue, straight from those registers
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from bridge.relay_ops.sizes import Extent, Shape, is_open
from bridge.targets.cpu.product.lhs.base import ConsecutiveRows, Lhs, RegisterTile, tiles_in_block
from bridge.targets.cpu.product.microkernels.base import Run
from bridge.targets.cpu.product.panels import Panels
from bridge.targets.cpu.product.tiling import READ_AHEAD, ProductShape, Tiling, blocks_on_call, streams_of
from bridge.targets.cpu.vector.chunks import Vectors
from bridge.targets.cpu.vector.expressions import kind_of
from bridge.targets.cpu.vector.functions import FUNCTIONS
from bridge.targets.cpu.vector.isa import Isa
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.kernel.code import (
    Code,
    Expr,
    Index,
    Register,
    ceil_div,
    divide,
    index,
    least,
    most,
    share,
)
from bridge.targets.kernel.terms import Apply, Term, walk
from bridge.targets.kernel.writer import Span, Tail

_JOINED_SIZE = 2**14
"""Bytes of the panels that one tile passes over, which must stay in the first-level cache."""


@dataclass(frozen=True)
class PanelTask:
    batch: Index
    first_tile: Index
    end_tile: Index
    group: Index
    column: Index
    """The panel's first column, counted over all groups."""
    columns: int
    weights: Pointer
    tail: Tail | None


def _is_long(epilogue: Term, isa: Isa) -> bool:
    """Whether it takes so many instructions for each vector that it would crowd out a tile's accumulators."""
    costs = {"lookup": 4 if isa.has_byte_permutes else 12, **dict.fromkeys(FUNCTIONS, 12)}
    steps = (step for part in walk(epilogue) if isinstance(part, Apply) for step in part.formula.steps)
    return sum(costs.get(step.kind, bool(step.sources)) for step in steps) >= isa.registers // 2


@contextlib.contextmanager
def _if_changed(code: Code, latest: Register, value: Index) -> Iterator[None]:
    with code.when(tirx.NE(latest.value, index(value))):
        yield
        latest.set(index(value))


class ProductKernel:
    def __init__(self, shape: ProductShape, left: Lhs, right: Panels, tiling: Tiling) -> None:
        dot = shape.dot
        self.writer, self.code = left.writer, left.writer.code
        self.dot, self.shape, self.left, self.right, self.tiling = dot, shape, left, right, tiling
        self.streams = streams_of(shape, tiling)
        self.panel_width = self.streams * tiling.vectors * dot.isa.lanes
        self.word_size = tiling.vectors * right.vector_size
        """Bytes of a panel for each word."""
        self.defers = self._may_defer() and _is_long(self.writer.group.result, dot.isa)
        """Whether a tile goes to scratch memory, from where a loop takes each row through the epilogue."""
        self.joined = self._joined_panels() if self.defers else 1
        self.width = self.joined * self.panel_width

    def _may_defer(self) -> bool:
        is_own_task = type(self).write_task is ProductKernel.write_task
        return is_own_task and isinstance(self.left, ConsecutiveRows) and self.tiling.rows > 1

    def _joined_panels(self) -> int:
        """How many make one task. Together they give the epilogue whole registers of codes."""
        shape, count = self.shape, max(self.dot.isa.width // self.panel_width, 1)
        if is_open(shape.columns, shape.words) or shape.microkernel.sum_length or shape.groups > 1:
            return 1
        return count if count * shape.words * self.word_size <= _JOINED_SIZE else 1

    def write(self) -> None:
        writer, shape = self.writer, self.shape
        panels = ceil_div(shape.columns, self.width)
        vectors = shape.batches * shape.rows * shape.groups * ceil_div(shape.columns, self.dot.isa.lanes)
        with writer.threads(vectors * (shape.words + 4)):
            self.allocate()
            with self.thread_state():
                self._write_tasks(panels)

    def thread_state(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _write_tasks(self, panels: Extent) -> None:
        writer, code, shape, blocks = self.writer, self.code, self.shape, self.tiling.blocks
        if is_open(shape.rows):
            longest, others = (
                tiles_in_block(shape.rows, self.tiling.rows, blocks),
                shape.batches * shape.groups * panels,
            )
            blocks = code.let(blocks_on_call(self.tiles, longest, others, writer.processor.cores))
        # The tiles of a block share the fetching of the next panel.
        sharers = most(divide(self.tiles, blocks) - 1, 1)
        self.prefetch_step = code.let(least(ceil_div(self.word_size, sharers), CACHE_LINE))
        packed, staged = code.register(-1), code.register(-1)
        with writer.tasks(shape.batches, blocks, shape.groups, panels) as (batch, block, group, panel):
            first, end = (code.let(share(number, self.tiles, blocks)) for number in (block, block + 1))
            with _if_changed(code, packed, batch):
                self.right.pack(batch)
            with _if_changed(code, staged, batch * blocks + block):
                self.microkernel.begin_block(self.left.stage(batch, first, end))
            size = self.joined * self.streams * shape.words * self.word_size
            weights = (self.right.start + (group * panels + panel) * size).pinned()
            for span in writer.span((shape.columns,), (), panel, self.width):
                column, own = group * shape.columns + span.position[0], weights
                if span.tail:
                    own += span.tail.number * self.right.vector_size
                self.write_task(PanelTask(batch, first, end, group, column, span.count, own, span.tail))

    def allocate(self) -> None:
        self.tiles = self.left.allocate(self.tiling.rows, self.tiling.blocks)
        self.right.allocate(self.tiling.vectors)
        self.microkernel = self.shape.microkernel(
            self.left, self.right, self.tiling.vectors, self.tiling.unroll
        )
        if self.defers:
            self.finished = self.writer.scratch(4 * self.tiling.rows * self.width)

    def write_task(self, task: PanelTask) -> None:
        shape = self.shape
        whole = (shape.batches, shape.rows, shape.groups * shape.columns)
        self.microkernel.begin_panel(task.weights, task.column, task.columns)
        for tile in self.left.tiles(task.batch, task.first_tile, task.end_tile):
            for row in tile.rows:
                self.writer.prefetch_epilogue(Span(whole, (task.batch, row, task.column), task.columns))
            if self.defers:
                self._write_deferred(task, tile, whole)
                continue
            accumulators = self.multiply(task, tile, task.weights + shape.words * self.word_size, shape.words)
            for row, vectors in zip(tile.rows, accumulators, strict=True):
                self.emit(task, whole, (task.batch, row), vectors)

    def _write_deferred(self, task: PanelTask, tile: RegisterTile, whole: Shape) -> None:
        """A long epilogue then has all the registers, and its code is there once."""
        code, isa, pitch = self.code, self.dot.isa, 4 * self.width
        panel_size = self.shape.words * self.word_size
        for first, count in code.pieces(task.columns, self.panel_width, "panel"):
            weights = (task.weights + divide(first, self.panel_width) * panel_size).pinned()
            panel = replace(task, column=task.column + first, columns=count, weights=weights)
            for row, vectors in enumerate(
                self.multiply(panel, tile, weights + self.joined * panel_size, self.shape.words)
            ):
                for number, vector in enumerate(vectors):
                    (self.finished + (row * pitch + 4 * first + number * isa.width)).store(vector)
        with code.loop(self.writer.opaque_count(len(tile.rows)), "row") as row:
            starts = (
                self.finished + (row * pitch + 4 * first) for first in range(0, task.columns, isa.lanes)
            )
            vectors = [start.load(self.dot.accumulator, isa.lanes) for start in starts]
            self.emit(task, whole, (task.batch, code.let(tile.rows[0] + row)), vectors)

    def emit(self, task: PanelTask, shape: Shape, row: tuple[Index, ...], accumulators: list[Expr]) -> None:
        """The epilogue, for one row of the task's panel."""
        isa = self.dot.isa
        width = isa.lanes if task.tail else self.width
        multiple = math.gcd(width, isa.width, self.shape.columns if self.shape.groups > 1 else 0)
        for start in range(0, task.columns, isa.width):
            span = Span(
                shape, (*row, task.column + start), min(isa.width, task.columns - start), multiple, task.tail
            )
            lanes = self.writer.lanes(span)
            vectors = accumulators[start // isa.lanes :][:4]
            self.writer.emit(span, Vectors(lanes, kind_of(vectors[0])[0], vectors))

    def multiply(
        self, task: PanelTask, tile: RegisterTile, upcoming: Pointer, turns: Extent
    ) -> list[list[Expr]]:
        """A tile's accumulators, by row and vector.

        The block's tiles take about `turns` words each, and share the fetching of as many `upcoming` ones.
        """
        code, words = self.code, self.left.words
        columns = [task.column + start for start in range(0, task.columns, self.dot.isa.lanes)]
        accumulators = self.microkernel.begin_tile(
            [
                [self.microkernel.initial(column, row_sum, tile.tap_set) for column in columns]
                for row_sum in tile.sums or [None] * len(tile.rows)
            ]
        )
        starts = [start + task.group * self.left.group_size for start in tile.starts]
        step = self.prefetch_step
        with contextlib.ExitStack() as loops:
            run = done = offset = 0
            for taps in tile.taps:
                number = loops.enter_context(code.loop(taps.count, "tap"))
                run, done = run * taps.extent + taps.first + number, done * taps.extent + number
                offset = offset + (taps.first + number) * taps.step
            rows = [start + offset for start in starts]
            weights = (task.weights + run * words * self.word_size).pinned()
            ahead = upcoming + (tile.number * turns + done * words) * step
            if self.streams > 1:
                ahead, step = weights + READ_AHEAD, self.word_size
            elif not self.tiling.prefetch:
                step = 0
            self.microkernel.multiply(
                accumulators, Run(rows, words, weights, run * words, ahead, step, self.streams, task.column)
            )
        return self.microkernel.end_tile(accumulators, len(tile.rows))
