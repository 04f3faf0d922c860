"""One of attention's two products, from a block of staged rows to accumulators in scratch memory."""

from collections.abc import Callable

from bridge.relay_ops.ir.products import input_zero_point, rhs_zero_point
from bridge.relay_ops.sizes import is_open, typical
from bridge.targets.cpu.attention.rounding import ScaledOperand
from bridge.targets.cpu.product.lhs.matrix import MatrixRows
from bridge.targets.cpu.product.microkernels.base import Int16Dot, Run
from bridge.targets.cpu.product.operands import Operand
from bridge.targets.cpu.product.panels import ActivationPanels
from bridge.targets.cpu.product.variants import variants_of
from bridge.targets.cpu.vector.expressions import filled
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, least, round_up
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.problems import Matmul, over_batches, problem_of
from bridge.targets.kernel.terms import has_result

Finish = Callable[[Pointer, Index, Expr], None]
"""Takes a vector's place in `results`, its row in the block, and the accumulators."""

_HEIGHTS = (12, 6, 4, 3, 2, 1)
"""Of a tile. Each divides the first, so one block suits both products."""


class BlockProduct:
    def __init__(self, writer: CpuWriter, group: Group, in_16_bits: bool) -> None:
        product, (left_term, right_term) = group.anchor, group.operands
        assert product is not None
        matmul = problem_of(product)
        assert isinstance(matmul, Matmul)
        self.writer, self.code, self.matmul, isa = writer, writer.code, matmul, writer.isa
        self.kind = Int16Dot if in_16_bits else variants_of(isa, product, left_term)[0][1]
        self.dot = dot = self.kind.dot_for(isa)
        left_shape, right_shape = (matmul.batches, matmul.m, matmul.k), (matmul.batches, matmul.k, matmul.n)
        if not has_result(left_term):
            left_term = over_batches(product, left_term, product.inputs[0].shape)
        if matmul.batches != 1:
            right_term = over_batches(product, right_term, product.inputs[1].shape)
        if in_16_bits:
            self.left: Operand = ScaledOperand(writer, left_term)
            self.right: Operand = ScaledOperand(writer, right_term)
        else:
            self.left = Operand(writer, left_term, input_zero_point(product), dot.element)
            self.right = Operand(writer, right_term, rhs_zero_point(product), dot.element.removeprefix("u"))
        self.panels = ActivationPanels(self.left, self.right, dot, right_shape)
        sum_factor = -self.right.zero_point if self.panels.has_terms and self.right.zero_point else None
        self.rows = MatrixRows(self.left, dot, left_shape, sum_factor, must_copy=True)

        needed = ceil_div(typical(matmul.n), isa.lanes)
        self.vectors = ceil_div(needed, ceil_div(needed, 4 if isa.registers > 16 else 2))
        self.width = self.vectors * isa.lanes
        tallest = self.kind.most_rows(isa, self.vectors)
        self.height = next(each for each in _HEIGHTS if each <= min(tallest, typical(matmul.m)))
        self.pitch = 4 * round_up(matmul.n, self.width) + CACHE_LINE
        """Bytes of a row of `results`. The extra line keeps rows of a power of two from sharing a cache set."""

    def allocate(self, rows: Index) -> None:
        """For blocks of so many rows, which is a multiple of the tile's height."""
        self.rows.reserve(rows)
        self.panels.allocate(self.vectors)
        self.results = self.writer.scratch(rows * self.pitch)
        unroll = 2 if self.height * self.vectors < 20 else 1
        self.microkernel = self.kind(self.rows, self.panels, self.vectors, unroll)
        # Tiles are always whole. What they read past the end must not be subnormal, which is slow.
        self.clear(*self.rows.block)
        if self.dot.element == "float32":
            self.clear(self.panels.start, 4 * self.panels.words * round_up(self.matmul.n, self.width))

    def clear(self, start: Pointer, size: Index) -> None:
        width = self.writer.isa.width
        with self.code.loop(divide(size + (width - 1), width), "vector") as number:
            (start + number * width).store(filled(0, "uint8", width))

    def multiply(
        self,
        count: Index,
        *,
        columns: tuple[Index, Index] | None = None,
        depth: tuple[Index, Index] | None = None,
        finish: Finish = lambda place, _row, vector: place.store(vector),
    ) -> None:
        """The first `count` staged rows, times at least these columns, over these elements of K. The default is all."""
        code, n, lanes = self.code, self.matmul.n, self.writer.isa.lanes
        skipped, words = 0, self.rows.words
        if depth is not None:
            skipped = code.let(divide(depth[0], self.dot.k_step))
            words = code.let(divide(depth[1] + (self.dot.k_step - 1), self.dot.k_step) - skipped)
        first, end = (0, n) if columns is None else columns
        first, end = code.let(divide(first, self.width)), code.let(divide(end + (self.width - 1), self.width))
        last_vectors = self.vectors if is_open(n) else ceil_div((n - 1) % self.width + 1, lanes)
        whole = end if last_vectors == self.vectors else code.let(least(end, n // self.width))
        with code.loop(whole - first, "panel") as number:
            self._panel(code.let(first + number), self.vectors, count, skipped, words, finish)
        if last_vectors != self.vectors:
            with code.when(end > whole):
                self._panel(n // self.width, last_vectors, count, skipped, words, finish)

    def _panel(
        self, panel: Index, vectors: int, count: Index, skipped: Index, words: Index, finish: Finish
    ) -> None:
        code, kernel, lanes = self.code, self.microkernel, self.writer.isa.lanes
        weights = (self.panels.start + (panel * self.rows.words + skipped) * kernel.word_size).pinned()
        columns = [panel * self.width + number * lanes for number in range(vectors)]
        with code.loop(divide(count + (self.height - 1), self.height), "tile") as number:
            tile = self.rows.tile(0, 0, number, [number * self.height + i for i in range(self.height)])
            sums = tile.sums or [None] * self.height
            accumulators = kernel.begin_tile(
                [[kernel.initial(at, each, 0) for at in columns] for each in sums]
            )
            starts = [start + 4 * skipped for start in tile.starts]
            kernel.multiply(accumulators, Run(starts, words, weights, skipped, weights, 0))
            for row, results in zip(tile.rows, kernel.end_tile(accumulators, self.height), strict=True):
                for column, vector in zip(columns, results, strict=True):
                    finish(self.results + (row * self.pitch + 4 * column), row, vector)
