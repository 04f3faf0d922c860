"""The left side of a matrix product: rows of activations, read in place or staged a block at a time."""

from targets.code import Expr, Index, ceil_div, round_up
from targets.terms import Load, Term
from targets.x86.isa import Dot
from targets.x86.memory import Pointer
from targets.x86.operands import Operand
from targets.x86.vector import filled, intrinsic, part, widen
from targets.x86.writer import Place


def stage_row(
    operand: Operand, term: Term, shape: tuple[int, int, int], at: tuple[Index, Index], to: Pointer, dot: Dot
) -> None:
    """Write one row of (batch, row, depth) as whole words, the last one filled with zeros."""
    size = dot.element_size
    if shape[2] % dot.depth:
        (to + shape[2] // dot.depth * 4).store(filled(0, "uint8", 4))
    for place in operand.writer.places(shape, at):
        operand.read(place, term).store(to + place.position[-1] * size)


class MatrixRows:
    def __init__(self, operand: Operand, dot: Dot, shape: tuple[int, int, int], needs_sums: bool) -> None:
        self.operand, self.dot, self.shape, self.needs_sums = operand, dot, shape, needs_sums
        self.writer = operand.writer
        self.words = ceil_div(shape[2], dot.depth)
        """Words in each unbroken run of a row."""
        self.taps: list[tuple[int, int]] = []
        """The loops over such runs, as (count, bytes between them)."""
        self.row_size = 4 * self.words
        self.group_size = 0
        term = operand.term
        axes = term.layout.split(shape) if isinstance(term, Load) else None
        self.in_place = (
            axes is not None
            and axes[-1].modes == ((shape[2], 1),)
            and shape[2] % dot.depth == 0
            and operand.is_unchanged
        )

    def allocate(self, rows: int) -> None:
        if not self.in_place:
            self.staged = self.writer.scratch(rows * self.row_size)
        if self.needs_sums:
            self.sums = self.writer.scratch(4 * round_up(rows, self.writer.isa.lanes))

    def stage(self, batch: Index, first: Index, count: Index) -> None:
        code = self.writer.code
        if not self.in_place:
            with code.loop(count, "row") as row:
                to = (self.staged + row * self.row_size).pinned()
                stage_row(self.operand, self.operand.term, self.shape, (batch, first + row), to, self.dot)
        if self.needs_sums:
            with code.loop(count, "row") as row:
                (self.sums + 4 * row).store(self._sum(self.row(batch, first, first + row)))

    def _sum(self, row: Pointer) -> Expr:
        code, isa = self.writer.code, self.writer.isa
        total, ones = code.register(filled(0, "int32", isa.lanes)), filled(1, "int8", isa.width)
        for start, count in code.pieces(self.row_size, isa.width):
            total.set(
                self.dot.accumulate(total.value, widen((row + start).load("uint8", count), isa.width), ones)
            )
        used = min(1 << max(self.words - 1, 1).bit_length(), isa.lanes)
        return intrinsic("int32", "vector.reduce.add", part(total.value, 0, used))

    def row(self, batch: Index, first: Index, row: Index) -> Pointer:
        """Where a row starts, in the block that starts at row `first`."""
        if self.in_place:
            assert isinstance(self.operand.term, Load)
            return self.writer.address(self.operand.term, Place(self.shape, (batch, row, 0), 1)).pinned()
        return (self.staged + (row - first) * self.row_size).pinned()

    def row_sum(self, first: Index, row: Index) -> Expr | None:
        return (self.sums + 4 * (row - first)).load("int32") if self.needs_sums else None
