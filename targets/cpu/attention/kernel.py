"""The kernel's loops.

for each task (head, block of queries), split among the threads:
    pack the head's keys and values, unless this thread just did
    find the keys that the block's mask leaves open
    scores = queries x keys, into scratch memory
    for each row: scale and mask it, take its softmax, and stage that as the next product's left side
    results = weights x values, and then the epilogue

A block holds whole rows, so the softmax is the usual one, and a quantized one keeps its bits.
"""

import math
from collections.abc import Callable

from tvm import tirx

from bridge.relay_ops.ir.products import input_zero_point
from bridge.relay_ops.sizes import is_open, typical
from bridge.targets.cpu.attention.keys import KeyRange, attended
from bridge.targets.cpu.attention.product import BlockProduct
from bridge.targets.cpu.attention.rounding import LARGEST_CODE, SMALLEST_SIZE, ScaledOperand, codes_of
from bridge.targets.cpu.product.tiling import FEW_ROWS
from bridge.targets.cpu.vector import functions
from bridge.targets.cpu.vector.chunks import Chunk, Vectors
from bridge.targets.cpu.vector.expressions import cast, filled, fma, splat, unary
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.reduction import MAX_OF_NUMBERS, SUM, Running
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, index, least, most
from bridge.targets.kernel.masks import at_zero, mask_of
from bridge.targets.kernel.terms import Result
from bridge.targets.kernel.writer import Span

RUN = 256
"""Keys whose 16-bit weights share a scale."""
_BLOCK_SIZE = 2**16
"""Bytes of scores, where that leaves a block between the two numbers of rows below."""
_FEWEST_ROWS, _MOST_ROWS = 12, 48
_L1_ROWS_SIZE = 2**14


class Attention:
    def __init__(self, writer: CpuWriter, may_round: bool = True) -> None:
        self.writer, self.code, self.isa = writer, writer.code, writer.isa
        first, softmax, last = writer.group.chain
        assert first.anchor and last.anchor
        self.score_term, self.weight_term = softmax.operands[0], last.operands[0]
        may_round = may_round and not self.isa.has_long_multiply
        # A few queries would not repay the rounding of all the keys.
        may_round = may_round and last.is_rounded and typical(last.anchor.shape[-2]) > FEW_ROWS
        self.rounds_scoring, self.rounds_mixing = (
            may_round and not each.qnn for each in (first.anchor, last.anchor)
        )
        self.scoring = BlockProduct(writer, first, self.rounds_scoring)
        self.mixing = BlockProduct(writer, last, self.rounds_mixing)
        matmul = self.scoring.matmul
        self.shape = (matmul.batches, matmul.m, matmul.n)
        adds_nothing = (
            at_zero(self.weight_term) == input_zero_point(last.anchor) and not self.mixing.left.zero_point
        )
        self.mask = mask_of(self.score_term, math.prod(self.shape)) if adds_nothing else None
        if isinstance(matmul.n, int) and matmul.n <= self.isa.width:
            self.mask = None
        self.run = RUN if self.rounds_mixing else None

    @property
    def description(self) -> str:
        elements = " and ".join(dict.fromkeys(each.dot.element for each in (self.scoring, self.mixing)))
        rounded = ", rounded from float" * (self.rounds_scoring or self.rounds_mixing)
        return f"attention in {elements}{rounded}{', skipping masked keys' * (self.mask is not None)}"

    def write(self) -> None:
        writer, code, (batches, queries, keys) = self.writer, self.code, self.shape
        scoring, mixing = self.scoring, self.mixing
        words = scoring.rows.words + ceil_div(mixing.matmul.n, mixing.dot.k_step)
        with writer.threads(batches * queries * ceil_div(keys, self.isa.lanes) * (words + 20)):
            self.block_rows = height = self._allocate()
            packed = code.register(-1)
            with writer.tasks(batches, divide(queries + (height - 1), height)) as (batch, block):
                with code.when(tirx.NE(packed.value, index(batch))):
                    self._pack(batch)
                    packed.set(index(batch))
                self.batch, self.first = batch, code.let(block * height)
                self._attend(code.let(least(queries - self.first, height)))

    def _allocate(self) -> Index:
        """Returns the rows of a block."""
        scoring, mixing, (_, queries, keys) = self.scoring, self.mixing, self.shape
        unit = math.lcm(scoring.height, mixing.height)
        rows = least(least(most(divide(_BLOCK_SIZE, scoring.pitch), _FEWEST_ROWS), _MOST_ROWS), queries)
        rows = self.code.let(divide(rows + (unit - 1), unit) * unit)
        for product in (scoring, mixing):
            product.allocate(rows)
        for operand, lines in (
            (scoring.left, queries),
            (scoring.right, keys),
            (mixing.right, mixing.matmul.n),
        ):
            if isinstance(operand, ScaledOperand):
                operand.allocate(lines)
        self.allocate_scalars(rows)
        return rows

    def allocate_scalars(self, rows: Index) -> None:
        self.scalar_pitch = 4 * (2 + (ceil_div(self.shape[2], RUN) if self.run else 1))
        self.scalars = self.writer.scratch(rows * self.scalar_pitch)

    def _pack(self, batch: Index) -> None:
        # Sizes are such that no sum passes int32: norms by Cauchy and Schwarz, magnitudes as weights add up to one.
        for product, by_norm in ((self.scoring, True), (self.mixing, False)):
            right, panels = product.right, product.panels
            if isinstance(right, ScaledOperand) and panels.by_column is not None:
                batches, depth, columns = panels.shape
                right.measure_rows(panels.by_column, (batches, columns, depth), batch, 0, columns, by_norm)
            elif isinstance(right, ScaledOperand):
                right.measure_columns(panels.shape, batch, by_norm)
            panels.pack(batch)

    def _attend(self, count: Index) -> None:
        code, scoring, mixing, batch, first = self.code, self.scoring, self.mixing, self.batch, self.first
        keys = KeyRange(self.writer, self.shape)
        if self.mask is not None:
            keys = attended(self.writer, self.mask, self.shape, batch, first, count)
        if isinstance(scoring.left, ScaledOperand):
            scoring.left.measure_rows(
                scoring.left.term, scoring.rows.shape, batch, first, count, by_norm=True
            )
        scoring.microkernel.begin_block(scoring.rows.stage_rows(batch, first, count))
        scoring.multiply(count, columns=keys.bounds)

        # Each pass ends in a chain of dependent steps, which the next row's can overlap.
        together = code.let(least(most(divide(_L1_ROWS_SIZE, scoring.pitch), 1), 8))
        with code.loop(divide(count + (together - 1), together), "rows") as number:
            start = code.let(number * together)
            for write_pass in self._passes():
                with code.loop(least(count - start, together), "row") as row:
                    write_pass(code.let(start + row), keys)

        mixing.rows.sum_rows(0, 0, count)
        mixing.microkernel.begin_block(count * mixing.rows.row_size)
        if self.rounds_mixing:
            self._mix_by_runs(count, keys)
        else:
            mixing.multiply(count, depth=keys.bounds)
        with code.loop(count, "row") as row:
            for span in self.writer.spans((*self.shape[:2], mixing.matmul.n), (batch, first + row)):
                self.writer.emit(span, self.product(mixing, row, span))

    def _passes(self) -> list[Callable[[Index, KeyRange], None]]:
        if not self.rounds_mixing:
            return [self.score, self.exponentiate, self._stage_weights]
        is_plain = isinstance(self.weight_term, Result)
        return [self.score, self.exponentiate, *([] if is_plain else [self._adjust]), self._round_weights]

    def score(self, row: Index, keys: KeyRange) -> None:
        peak = Running(self.code, MAX_OF_NUMBERS, self.isa.lanes, is_open(self.shape[2]))
        for span in keys.spans(self.batch, self.first + row):
            chunk = self.writer.evaluate(self.score_term, span, self.product(self.scoring, row, span))
            vectors = chunk.vectors()
            self.store(row, span, vectors)
            peak.add(chunk.lanes, vectors)
        self._peak(row).store(peak.scalar())

    def exponentiate(self, row: Index, keys: KeyRange) -> None:
        peak = self.spread(self._peak(row))

        def powers(span: Span) -> list[Expr]:
            shifted = [self.code.let(x - peak) for x in self._load(self.scoring, row, span, "float32")]
            return self.writer.lanes(span).at_once(functions.exp_of_negative, shifted)

        self.norm(row).store(1.0 / self._rewrite(row, keys, powers, lambda x: x))

    def _adjust(self, row: Index, keys: KeyRange) -> None:
        """Do the ops that follow the softmax, whose results then need measuring again."""
        norm = self.spread(self.norm(row))
        self._rewrite(
            row,
            keys,
            lambda span: self.weights(row, span, norm).vectors(),
            lambda x: unary("fabs", x),
        )
        self.norm(row).store(tirx.const(1, "float32"))

    def _rewrite(
        self, row: Index, keys: KeyRange, compute: Callable[[Span], list[Expr]], size: Callable[[Expr], Expr]
    ) -> Expr:
        """Give a row new values. Keeps the sum of each run's sizes, and returns that of all."""
        total = self.code.register(tirx.const(0, "float32"))
        for number, run in keys.runs(self.run):
            running = Running(self.code, SUM, self.isa.lanes, is_open(self.shape[2]))
            for span in run.spans(self.batch, self.first + row):
                vectors, lanes = compute(span), self.writer.lanes(span)
                self.store(row, span, vectors)
                running.add(lanes, lanes.map(size, vectors))
            own = running.scalar()
            self._of_run(row, number).store(own)
            total.set(total.value + own)
        return self.code.let(total.value)

    def weights(self, row: Index, span: Span, norm: Expr) -> Chunk:
        lanes = self.writer.lanes(span)
        shares = lanes.map(lambda x: x * norm, self._load(self.scoring, row, span, "float32"))
        return self.writer.evaluate(self.weight_term, span, Vectors(lanes, "float32", shares))

    def _stage_weights(self, row: Index, keys: KeyRange) -> None:
        mixing, width = self.mixing, self.isa.width
        norm, start = self.spread(self.norm(row)), self._staged(row)
        if not keys.is_whole and mixing.dot.takes_bytes:  # Its sums and checks read whole rows.
            for first, count in self.code.pieces(mixing.rows.row_size, width):
                (start + first).store(filled(0, "uint8", count))
        for span in keys.spans(self.batch, self.first + row):
            mixing.left.encode(self.weights(row, span, norm)).store(
                start + span.position[-1] * mixing.dot.element_size
            )

    def _round_weights(self, row: Index, keys: KeyRange) -> None:
        """Each run's codes add up to the largest one. Its sum gives way to the scale of its products."""
        norm, start = self.norm(row).load("float32"), self._staged(row)
        for number, run in keys.runs(self.run):
            size = self.code.let(
                tirx.Max(tirx.const(SMALLEST_SIZE, "float32"), self._of_run(row, number).load("float32"))
            )
            self._of_run(row, number).store(size * norm * (1 / LARGEST_CODE))
            inverse = self.code.let(splat(float(LARGEST_CODE) / size, self.isa.lanes))
            for span in run.spans(self.batch, self.first + row):
                steps = [self.code.let(x * inverse) for x in self._load(self.scoring, row, span, "float32")]
                codes_of(self.writer.lanes(span), steps).store(start + 2 * span.position[-1])

    def _mix_by_runs(self, count: Index, keys: KeyRange) -> None:
        mixing = self.mixing
        mixing.clear(mixing.results, self.block_rows * mixing.pitch)
        for number, run in keys.runs(self.run):

            def add(place: Pointer, row: Index, sums: Expr, number: Index = number) -> None:
                scale = self.spread(self._of_run(row, number))
                place.store(fma(cast("float32", sums), scale, place.load("float32", self.isa.lanes)))

            mixing.multiply(count, depth=run.bounds, finish=add)

    def product(self, product: BlockProduct, row: Index, span: Span) -> Chunk:
        """Part of a row of a product's result, with the scales of rounded operands applied."""
        lanes, left, right = self.writer.lanes(span), product.left, product.right
        if not isinstance(right, ScaledOperand):
            return Vectors(
                lanes, product.dot.accumulator, self._load(product, row, span, product.dot.accumulator)
            )
        scales = self._vectors(right.scales, span, "float32")
        if product is self.mixing:
            return Vectors(
                lanes, "float32", lanes.map(tirx.Mul, self._load(product, row, span, "float32"), scales)
            )
        assert isinstance(left, ScaledOperand)
        own, sums = (
            self.spread(left.scales + 4 * (self.first + row)),
            self._load(product, row, span, "int32"),
        )
        return Vectors(lanes, "float32", lanes.map(lambda x, by: cast("float32", x) * own * by, sums, scales))

    def _vectors(self, line: Pointer, span: Span, dtype: str) -> list[Expr]:
        start, lanes = (line + 4 * span.position[-1]).pinned(), self.isa.lanes
        return [(start + 4 * first).load(dtype, lanes) for first in range(0, span.count, lanes)]

    def _load(self, product: BlockProduct, row: Index, span: Span, dtype: str) -> list[Expr]:
        return self._vectors(product.results + row * product.pitch, span, dtype)

    def store(self, row: Index, span: Span, vectors: list[Expr]) -> None:
        start = (self.scoring.results + (row * self.scoring.pitch + 4 * span.position[-1])).pinned()
        for number, vector in enumerate(vectors):
            (start + number * self.isa.width).store(vector)

    def _staged(self, row: Index) -> Pointer:
        return (self.mixing.rows.staged + row * self.mixing.rows.row_size).pinned()

    def spread(self, place: Pointer) -> Expr:
        return self.code.let(splat(place.load("float32"), self.isa.lanes))

    def _peak(self, row: Index) -> Pointer:
        return self.scalars + row * self.scalar_pitch

    def norm(self, row: Index) -> Pointer:
        return self._peak(row) + 4

    def _of_run(self, row: Index, number: Index) -> Pointer:
        return self._peak(row) + (8 + 4 * number)
