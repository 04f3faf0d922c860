"""The left side of a matrix product: rows of activations, read in place or staged a block at a time."""

from bridge.relay_ops.sizes import Shape, is_open
from bridge.targets.cpu.product.lhs.base import ConsecutiveRows, RegisterTile
from bridge.targets.cpu.product.operands import Operand
from bridge.targets.cpu.vector.expressions import filled, intrinsic, part, widen
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Expr, Index, ceil_div, round_up
from bridge.targets.kernel.terms import Load, Term
from bridge.targets.kernel.writer import Span


def stage_row(
    operand: Operand, term: Term, shape: Shape, at: tuple[Index, Index], to: Pointer, dot: Dot
) -> None:
    """Write one row of (batch, row, k) as whole words, the last one filled with zeros."""
    size = dot.element_size
    if shape[2] % dot.k_step:
        (to + shape[2] // dot.k_step * 4).store(filled(0, "uint8", 4))
    for span in operand.writer.spans(shape, at):
        operand.read(span, term).store(to + span.position[-1] * size)


class MatrixRows(ConsecutiveRows):
    may_have_few_rows = may_step_back = True

    def __init__(
        self, operand: Operand, dot: Dot, shape: Shape, sum_factor: int | None, must_copy: bool
    ) -> None:
        """With a `sum_factor`, tiles come with each row's sum times it."""
        self.operand, self.dot, self.shape, self.needs_sums = operand, dot, shape, sum_factor is not None
        self.factor = operand.writer.scalar(sum_factor or 0, "int32")
        self.writer, self.rows, self.words = operand.writer, shape[1], ceil_div(shape[2], dot.k_step)
        self.row_size = 4 * self.words
        term = operand.term
        axes = term.layout.split(shape) if isinstance(term, Load) else None
        self.in_place = (
            axes is not None
            and axes[-1].modes == ((shape[2], 1),)
            and shape[2] % dot.k_step == 0
            and operand.is_unchanged
            and not must_copy
        )

    def reserve(self, rows: Index) -> None:
        if not self.in_place:
            self.staged = self.writer.scratch(rows * self.row_size)
            self.block = self.staged, rows * self.row_size
        if self.needs_sums:
            self.sums = self.writer.scratch(4 * round_up(rows, self.writer.isa.lanes))

    def stage_rows(self, batch: Index, first: Index, count: Index) -> Index:
        code = self.writer.code
        if not self.in_place:
            with code.loop(count, "row") as row:
                to = (self.staged + row * self.row_size).pinned()
                stage_row(self.operand, self.operand.term, self.shape, (batch, first + row), to, self.dot)
        self.sum_rows(batch, first, count)
        return 0 if self.in_place else count * self.row_size

    def sum_rows(self, batch: Index, first: Index, count: Index) -> None:
        if self.needs_sums:
            with self.writer.code.loop(count, "row") as row:
                (self.sums + 4 * row).store(
                    self._sum(self._start(batch, first, first + row)) * self.factor.load("int32")
                )

    def _sum(self, row: Pointer) -> Expr:
        code, isa = self.writer.code, self.writer.isa
        accumulator, ones = code.register(filled(0, "int32", isa.lanes)), filled(1, "int8", isa.width)
        for span in self.writer.spans((self.words,), (), isa.lanes):
            words = (row + 4 * span.position[0]).load("int32", span.count, self.writer.lanes(span).live)
            accumulator.set(self.dot.accumulate(accumulator.value, widen(words, isa.lanes), ones))
        used = isa.lanes if is_open(self.words) else min(1 << max(self.words - 1, 1).bit_length(), isa.lanes)
        return intrinsic("int32", "vector.reduce.add", part(accumulator.value, 0, used))

    def _start(self, batch: Index, first: Index, row: Index) -> Pointer:
        """Where a row starts, in the block that starts at row `first`."""
        if self.in_place:
            assert isinstance(self.operand.term, Load)
            return self.writer.address(self.operand.term, Span(self.shape, (batch, row, 0), 1)).pinned()
        return (self.staged + (row - first) * self.row_size).pinned()

    def tile(self, batch: Index, first: Index, number: Index, rows: list[Index]) -> RegisterTile:
        for row in rows if self.in_place else ():
            self.writer.prefetch(
                self.operand.term, Span(self.shape, (batch, row + 2 * len(rows), 0), self.shape[2])
            )
        sums = [(self.sums + 4 * (row - first)).load("int32") for row in rows if self.needs_sums]
        return RegisterTile(number, rows, [self._start(batch, first, row) for row in rows], [], sums)
