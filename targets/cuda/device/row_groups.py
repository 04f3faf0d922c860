"""Threads that share a row, and combine what each found in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.grid import THREADS, Grid, all_of, below, clamped
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, modulo

Combine = Callable[[Expr, Expr], Expr]
_MOST_UNROLLED = 8


@dataclass(frozen=True)
class RowGroup:
    """`size` neighbouring threads, which take a row's runs of `run` elements in turn."""

    code: Grid
    size: int
    length: int
    run: int
    thread: Index
    row: Index
    is_real: Expr | bool
    """Teams past the last row redo it, since a shuffle needs the whole warp. They must store nothing."""

    @property
    def turns(self) -> int:
        return ceil_div(self.length, self.size * self.run)

    @property
    def is_unrolled(self) -> bool:
        return self.turns <= _MOST_UNROLLED

    @property
    def is_leader(self) -> Expr | bool:
        return all_of(self.is_real, below(modulo(self.thread, self.size), 1, self.size))

    @contextmanager
    def runs(self) -> Iterator[tuple[Index, Index]]:
        """The turn, and where its run starts."""
        code = self.code
        with code.repeat(self.turns, "turn", unroll=self.turns if self.is_unrolled else 2) as turn:
            start = code.let((turn * self.size + modulo(self.thread, self.size)) * self.run)
            with code.when(below(start, self.length, self.turns * self.size * self.run)):
                yield turn, start

    def combine(self, value: Expr, how: Combine) -> Expr:
        """Every member gets the result."""
        code = self.code
        value = self._across_lanes(value, how, min(self.size, ptx.WARP))
        if self.size > ptx.WARP:
            warps = self.size // ptx.WARP
            found = code.array(warps, str(value.ty), "found", "shared")
            with code.when(modulo(self.thread, ptx.WARP) < 1):
                found[divide(self.thread, ptx.WARP)] = value
            code.do(ptx.barrier())
            value = self._across_lanes(found[modulo(self.thread, warps)], how, warps)
        return value

    def _across_lanes(self, value: Expr, how: Combine, lanes: int) -> Expr:
        value = self.code.let(value)
        while lanes > 1:
            lanes //= 2
            value = self.code.let(how(value, self.code.let(ptx.shuffle_xor(value, lanes))))
        return value


@contextmanager
def row_groups(code: Grid, rows: int, length: int, run: int) -> Iterator[RowGroup]:
    """A launch with a group for each row: part of a warp, a warp, or for long rows a block."""
    count = ceil_div(length, run)
    size = min(1 << (ceil_div(count, 2) - 1).bit_length(), ptx.WARP)
    size = THREADS if count > _MOST_UNROLLED * ptx.WARP else size
    blocks = ceil_div(rows, THREADS // size)
    with code.launch(blocks, THREADS) as (block, thread):
        row, reach = code.let(block * (THREADS // size) + divide(thread, size)), blocks * THREADS // size
        yield RowGroup(
            code, size, length, run, thread, code.let(clamped(row, rows, reach)), below(row, rows, reach)
        )
