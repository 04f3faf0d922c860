"""Tiles in shared memory, and the copies that fill them while the tensor cores work on earlier ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.sizes import Extent, is_open
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.grid import VECTOR, Grid, Pointer, below, int32
from bridge.targets.cuda.product.operands import Source
from bridge.targets.kernel.code import Index, ceil_div, divide, modulo, round_up

_BANKS = 128
"""The bytes that shared memory serves at once."""


@dataclass(frozen=True)
class SharedTile:
    """`rows` rows of `depth` bytes for each stage.

    A row's 16-byte vectors are permuted by an exclusive or with the row's number. Eight neighbouring rows of
    one vector then cover all banks, as do 128 neighbouring bytes, so neither reads nor writes conflict.
    """

    start: Pointer
    rows: int
    depth: int

    def at(self, stage: Index, row: Index, vector: Index) -> Pointer:
        """The pattern repeats every 8 rows, so a multiple of 8 rows further on is a constant offset."""
        twist = modulo(divide(row, _BANKS // self.depth), self.depth // VECTOR)
        offset = self.start.code.let(row * self.depth + (int32(vector) ^ twist) * VECTOR)
        return self.start + (stage * (self.rows * self.depth) + offset)


@dataclass(frozen=True)
class Block:
    threads: int
    thread: Index
    batch: Index
    has_async_copies: bool


class Loader:
    """A thread's share of copying one side into its tile.

    What lies ready in memory goes by cp.async. The rest waits in registers from `fetch` until `land`.
    """

    def __init__(
        self,
        block: Block,
        source: Source,
        tile: SharedTile,
        row_of: Callable[[Index], Index],
    ) -> None:
        self.source, self.tile, self.batch, self.row_of = source, tile, block.batch, row_of
        self.code, self.threads, self.thread = source.writer.code, block.threads, block.thread
        self.is_async = source.is_stored and block.has_async_copies
        self.pieces = tile.rows * tile.depth // source.piece
        self.turns, self.words = ceil_div(self.pieces, self.threads), source.held_words or source.piece // 4
        if not self.is_async:
            self.held = self.code.array(self.turns * self.words, "int32", "held")

    @contextmanager
    def _each_piece(self, stage: Index) -> Iterator[tuple[Index, Index, Index, Pointer]]:
        """The turn, the tile's row, the byte in that row, and the place in shared memory."""
        code, source, tile = self.code, self.source, self.tile
        in_row = tile.depth // source.piece
        with (
            code.unrolled(self.turns, "turn") as turn,
            code.when(below(turn * self.threads + self.thread, self.pieces, self.turns * self.threads)),
        ):
            skipped: Index = 0
            if source.is_gathered:
                piece, row = code.digits(turn * self.threads + self.thread, in_row, tile.rows)
            else:
                row, piece = divide(self.thread, in_row), modulo(self.thread, in_row)
                skipped = turn * (self.threads // in_row)
                if self.threads // in_row % 8:  # Otherwise, all turns share one address.
                    row, skipped = row + skipped, 0
            byte = code.let(piece * source.piece)
            shared = tile.at(stage, row, divide(byte, VECTOR)) + (skipped * tile.depth + modulo(byte, VECTOR))
            yield turn, code.let(row + skipped), byte, shared

    def fetch(self, step: Index, stage: Index) -> None:
        code, source, size = self.code, self.source, size_of(self.source.dtype)
        in_step = self.tile.depth // size
        with self._each_piece(stage) as (turn, tile_row, byte, shared):
            k = code.let(step * in_step + divide(byte, size))
            to = shared if self.is_async else self.held + turn * self.words
            row, reach = code.let(self.row_of(tile_row)), round_up(source.reach or source.depth, in_step)
            source.fetch(to, self.batch, row, k, reach, self.is_async)

    def land(self, stage: Index) -> None:
        if not self.is_async:
            with self._each_piece(stage) as (turn, _, _, shared):
                shared.copy_from(self.source.finish(self.held + turn * self.words), self.source.piece)


def pipelined(
    code: Grid, loaders: Sequence[Loader], steps: Extent, stages: int, add: Callable[[Index, Index], None]
) -> None:
    """The main loop, which calls `add` with each step and its stage.

    One barrier a step does two jobs: this step has landed, and the last one's stage is free again.
    """
    ahead, is_async = stages - 1, any(loader.is_async for loader in loaders)
    with code.unrolled(ahead, "step") as step:
        with code.when(below(step, steps, ahead)):
            for loader in loaders:
                loader.fetch(step, step)
            for loader in loaders:
                loader.land(step)
        if is_async:
            code.do(ptx.commit_copies())
    with code.repeat(steps, "step") as step:
        if is_async:
            code.do(ptx.await_copies(ahead - 1))
        code.do(ptx.barrier())
        later = code.let(int32(step + ahead))
        free = code.let(modulo(later, stages))
        waiting = loaders if is_open(steps) or steps > ahead else ()
        for loader in waiting:
            with code.when(later < int32(steps)):
                loader.fetch(later, free)
        if is_async:
            code.do(ptx.commit_copies())  # Even an empty group, to keep the count that is awaited.
        add(step, code.let(modulo(step, stages)))
        for loader in (loader for loader in waiting if not loader.is_async):
            with code.when(later < int32(steps)):
                loader.land(free)
