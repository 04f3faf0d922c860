"""What the left side of a product gives to the kernel: register tiles, a block of them at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tvm import tirx

from bridge.relay_ops.sizes import Extent, is_open, typical
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, index, least

_MOST_REPEATED = 0.021
"""The share of its rows that a product may compute twice."""


@dataclass(frozen=True)
class Taps:
    """A loop over `count` runs of words from `first`, out of `extent` that lie `step` bytes apart."""

    extent: int
    step: Extent
    first: Index
    count: Index

    @staticmethod
    def all(extent: int, step: Extent) -> "Taps":
        return Taps(extent, step, 0, extent)


@dataclass(frozen=True)
class RegisterTile:
    number: Index
    """Its place in the block."""
    rows: list[Index]
    starts: list[Pointer]
    taps: list[Taps]
    sums: list[Expr] = field(default_factory=list)
    """Each row's sum times a factor, if the product needs them."""
    tap_set: Index = 0
    """Which set of zero-point terms goes with these taps."""


def tiles_in_block(rows: Extent, height: int, blocks: int) -> int:
    return int(ceil_div(ceil_div(typical(rows), height), blocks))


class Lhs:
    writer: CpuWriter
    rows: Extent
    words: Extent
    """Words in each unbroken run of a row."""
    group_size = 0
    """Bytes from one group's channels to the next group's."""
    starts_are_even = True
    block: tuple[Pointer, Index]
    """Where a block is staged, and its size."""

    def allocate(self, height: int, blocks: int) -> Extent:
        """Make room for one of so many blocks of tiles of this height. Returns how many tiles there are in all."""
        raise NotImplementedError

    def stage(self, batch: Index, first: Index, end: Index) -> Index:
        """Prepare the block of tiles `first` to `end`. Returns how many bytes that staged."""
        raise NotImplementedError

    def tiles(self, batch: Index, first: Index, end: Index) -> Iterator[RegisterTile]:
        """Loop over that block's tiles."""
        raise NotImplementedError


class ConsecutiveRows(Lhs):
    """Tiles of neighbouring rows. The last may be shorter."""

    may_have_few_rows = False
    """Whether calls of a few rows are likely enough to get tiles of half the height."""
    may_step_back = False

    def reserve(self, rows: int) -> None:
        raise NotImplementedError

    def stage_rows(self, batch: Index, first: Index, count: Index) -> Index:
        raise NotImplementedError

    def tile(self, batch: Index, first: Index, number: Index, rows: list[Index]) -> RegisterTile:
        """`first` is the block's first row."""
        raise NotImplementedError

    def allocate(self, height: int, blocks: int) -> Extent:
        self.height, rows = height, tiles_in_block(self.rows, height, blocks) * height
        tiles = typical(ceil_div(self.rows, height))
        is_cheap = not is_open(self.rows) and -self.rows % height <= _MOST_REPEATED * self.rows
        self.steps_back = self.may_step_back and is_cheap and tiles >= 2 * blocks
        """Whether the last tile is whole too, and does some rows again. Its code is then that of the others."""
        self.reserve(rows if is_open(self.rows) else min(rows, self.rows))
        return ceil_div(self.rows, height)

    def span(self, first: Index, end: Index) -> tuple[Index, Index]:
        """A block's first row, and how many it has."""
        start = self.writer.code.let(first * self.height)
        return start, self.writer.code.let(least(end * self.height, self.rows) - start)

    def stage(self, batch: Index, first: Index, end: Index) -> Index:
        return self.stage_rows(batch, *self.span(first, end))

    def tiles(self, batch: Index, first: Index, end: Index) -> Iterator[RegisterTile]:
        code, (start, count) = self.writer.code, self.span(first, end)
        if is_open(self.rows):
            yield from self._open_tiles(batch, start, count)
            return
        if self.steps_back and self.rows % self.height:
            with code.loop(end - first, "tile") as number:
                top = code.let(least(start + number * self.height, self.rows - self.height))
                yield self.tile(batch, start, number, [code.let(top + i) for i in range(self.height)])
            return
        whole = code.let(divide(count, self.height))
        with code.loop(whole, "tile") as number:
            rows = [code.let(start + number * self.height + i) for i in range(self.height)]
            yield self.tile(batch, start, number, rows)
        if rest := self.rows % self.height:
            with code.when(start + count >= self.rows):
                yield self.tile(batch, start, whole, list(range(self.rows - rest, self.rows)))

    def _open_tiles(self, batch: Index, start: Index, count: Index) -> Iterator[RegisterTile]:
        """Ever shorter tiles, down to one row. The last of a height may step back over rows that are done.

        That costs less than several short tiles, and far less code than one for each remainder.
        """
        code, done, passed = self.writer.code, 0, 0
        heights = sorted({self.height, ceil_div(self.height, 2) if self.may_have_few_rows else 1, 1})[::-1]
        for height, shorter in zip(heights, [*heights[1:], 0], strict=True):
            left = code.let(count - done)
            tiles = code.let(
                divide(left + tirx.Select(count >= height, index(height - shorter - 1), index(0)), height)
            )
            with code.loop(tiles, "tile") as number:
                first = code.let(start + least(done + number * height, count - height))
                yield self.tile(batch, start, passed + number, [code.let(first + i) for i in range(height)])
            done, passed = code.let(least(done + tiles * height, count)), passed + tiles
