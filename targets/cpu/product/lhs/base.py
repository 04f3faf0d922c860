"""What the left side of a product gives to the kernel: register tiles, a block of them at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, least


@dataclass(frozen=True)
class Taps:
    """A loop over `count` runs of words from `first`, out of `extent` that lie `step` bytes apart."""

    extent: int
    step: int
    first: Index
    count: Index

    @staticmethod
    def all(extent: int, step: int) -> "Taps":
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


class Lhs:
    writer: CpuWriter
    rows: int
    words: int
    """Words in each unbroken run of a row."""
    group_size = 0
    """Bytes from one group's channels to the next group's."""
    starts_are_even = True
    block: tuple[Pointer, int]
    """Where a block is staged, and its size."""

    def allocate(self, height: int, blocks: int) -> int:
        """Make room for a block of tiles of this height. Returns how many tiles there are in all."""
        raise NotImplementedError

    def stage(self, batch: Index, first: Index, end: Index) -> Index:
        """Prepare the block of tiles `first` to `end`. Returns how many bytes that staged."""
        raise NotImplementedError

    def tiles(self, batch: Index, first: Index, end: Index) -> Iterator[RegisterTile]:
        """Loop over that block's tiles."""
        raise NotImplementedError


class ConsecutiveRows(Lhs):
    """Tiles of neighbouring rows. The last may be shorter."""

    def reserve(self, rows: int) -> None:
        raise NotImplementedError

    def stage_rows(self, batch: Index, first: Index, count: Index) -> Index:
        raise NotImplementedError

    def tile(self, batch: Index, first: Index, number: Index, rows: list[Index]) -> RegisterTile:
        """`first` is the block's first row."""
        raise NotImplementedError

    def allocate(self, height: int, blocks: int) -> int:
        self.height, count = height, ceil_div(self.rows, height)
        self.reserve(min(ceil_div(count, blocks) * height, self.rows))
        return count

    def span(self, first: Index, end: Index) -> tuple[Index, Index]:
        """A block's first row, and how many it has."""
        start = self.writer.code.let(first * self.height)
        return start, self.writer.code.let(least(end * self.height, self.rows) - start)

    def stage(self, batch: Index, first: Index, end: Index) -> Index:
        return self.stage_rows(batch, *self.span(first, end))

    def tiles(self, batch: Index, first: Index, end: Index) -> Iterator[RegisterTile]:
        code, (start, count) = self.writer.code, self.span(first, end)
        whole = code.let(divide(count, self.height))
        with code.loop(whole, "tile") as number:
            rows = [code.let(start + number * self.height + i) for i in range(self.height)]
            yield self.tile(batch, start, number, rows)
        if rest := self.rows % self.height:
            with code.when(start + count >= self.rows):
                yield self.tile(batch, start, whole, list(range(self.rows - rest, self.rows)))
