"""Threads that share a row, and combine what each found in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bridge.relay_ops.sizes import Extent, is_open, typical
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.grid import THREADS, Grid, all_of, below, clamped
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, modulo

Combine = Callable[[Expr, Expr], Expr]
_MOST_UNROLLED = 8
_FEW_ROWS = 64
"""Up to these, a warp for each would leave most of a card idle."""


@dataclass(frozen=True)
class RowGroup:
    """`size` neighbouring threads, which take a row's runs of `run` elements in turn."""

    code: Grid
    size: int
    length: Extent
    run: int
    thread: Index
    row: Index
    is_real: Expr | bool
    """Groups past the last row redo it, since a shuffle needs the whole warp. They must store nothing."""

    @property
    def turns(self) -> Extent:
        return ceil_div(self.length, self.size * self.run)

    @property
    def is_unrolled(self) -> bool:
        return not is_open(self.turns) and self.turns <= _MOST_UNROLLED

    @property
    def is_leader(self) -> Expr | bool:
        return all_of(self.is_real, below(modulo(self.thread, self.size), 1, self.size))

    @contextmanager
    def runs(self) -> Iterator[tuple[Index, Index]]:
        """The turn, and where its run starts."""
        code = self.code
        with code.repeat(self.turns, "turn", unroll=self.turns if self.is_unrolled else 4) as turn:
            start = code.let((turn * self.size + modulo(self.thread, self.size)) * self.run)
            with code.when(below(start, self.length, self.turns * self.size * self.run)):
                yield turn, start

    def combine(self, value: Expr, how: Combine) -> Expr:
        """Every member gets the result."""
        code = self.code
        value = across_lanes(code, value, how, min(self.size, ptx.WARP))
        if self.size > ptx.WARP:
            warps = self.size // ptx.WARP
            found = code.array(warps, str(value.ty), "found", "shared")
            with code.when(modulo(self.thread, ptx.WARP) < 1):
                found[divide(self.thread, ptx.WARP)] = value
            code.do(ptx.barrier())
            value = across_lanes(code, found[modulo(self.thread, warps)], how, warps)
        return value


def across_lanes(code: Grid, value: Expr, how: Combine, lanes: int) -> Expr:
    """Combine the values of each `lanes` neighbours in a warp."""
    value = code.let(value)
    while lanes > 1:
        lanes //= 2
        value = code.let(how(value, code.let(ptx.shuffle_xor(value, lanes))))
    return value


@contextmanager
def row_groups(
    code: Grid, rows: Extent, length: Extent, run: int, *, wide: bool = False
) -> Iterator[RowGroup]:
    """A launch with a group for each row: part of a warp, a warp, or for long rows and `wide` groups a block."""
    count = ceil_div(typical(length), run)
    size = min(1 << (ceil_div(count, 2) - 1).bit_length(), ptx.WARP)
    if wide or count > _MOST_UNROLLED * ptx.WARP or (is_open(length) and typical(rows) <= _FEW_ROWS):
        size = THREADS
    blocks = ceil_div(rows, THREADS // size)
    with code.launch(blocks, THREADS) as (block, thread):
        row, reach = code.let(block * (THREADS // size) + divide(thread, size)), blocks * (THREADS // size)
        yield RowGroup(
            code, size, length, run, thread, code.let(clamped(row, rows, reach)), below(row, rows, reach)
        )
