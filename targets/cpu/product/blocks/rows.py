"""The left side of a product in blocks."""

import math

from bridge.relay_ops.sizes import Extent
from bridge.targets.cpu.product.blocks.weights import GRANULE, BlockWeights
from bridge.targets.cpu.product.lhs.base import ConsecutiveRows
from bridge.targets.cpu.product.operands import Operand
from bridge.targets.cpu.vector.expressions import filled, intrinsic, part, widen
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div
from bridge.targets.kernel.writer import Span

_TERMS = 8
"""Bytes for each block of a row of codes: its sum, and its scale."""


class BlockRows(ConsecutiveRows):
    """Staged as (segment of K, row, block), so that the tiles read a segment from one run of memory."""

    def __init__(
        self, writer: CpuWriter, weights: BlockWeights, rows: Extent, depth: int, segment: int
    ) -> None:
        """A `segment` is so many blocks."""
        self.writer, self.weights, self.dot, self.segment = writer, weights, weights.dot, segment
        self.rows, self.shape = rows, (rows, depth)
        term, _, *self.scales = writer.group.operands
        self.operand = Operand(writer, term, 0, self.dot.element.removeprefix("u"))
        self.words = weights.granules * GRANULE // self.dot.k_step
        self.block_size = 4 * self.words
        self.pitch = segment * self.block_size
        self.has_sums = not weights.is_centered

    def reserve(self, rows: int) -> None:
        self.capacity, segments = rows, ceil_div(self.weights.blocks, self.segment)
        self.staged = self.writer.scratch(segments * rows * self.pitch)
        if self.has_sums or self.scales:
            self.terms = self.writer.scratch(self.weights.blocks * rows * _TERMS)

    def start(self, segment: Index, row: Index, block: Index) -> Pointer:
        """`block` counts from the segment's first."""
        return self.staged + ((segment * self.capacity + row) * self.pitch + block * self.block_size)

    def sum(self, block: Index, row: Index) -> Pointer:
        """An int32: the sum times minus the weights' zero point if they have one, and else its low 16 bits."""
        return self.terms + (block * self.capacity + row) * _TERMS

    def scale(self, block: Index, row: Index) -> Pointer:
        return self.sum(block, row) + 4

    def stage_rows(self, batch: Index, first: Index, count: Index) -> Index:
        code, length = self.writer.code, self.weights.block_size
        with code.loop(count, "row") as row:
            whole, rest = divmod(self.shape[1], length)
            if whole:
                with code.loop(whole, "block") as block:
                    self._stage_block(first, row, block, length)
            if rest:
                self._stage_block(first, row, whole, rest)
        return 0

    def _stage_block(self, first: Index, row: Index, block: Index, count: int) -> None:
        writer, code, dot, length = self.writer, self.writer.code, self.dot, self.weights.block_size
        segment, within = code.digits(block, self.weights.blocks, self.segment)
        to, total = (
            self.start(segment, row, within).pinned(),
            code.register(filled(0, "int32", dot.isa.lanes)),
        )
        for start, size in code.pieces(count, dot.isa.width):
            span = Span(
                self.shape, (first + row, block * length + start), size, math.gcd(length, dot.isa.width)
            )
            chunk = self.operand.read(span)
            chunk.store(to + start * dot.element_size)
            for vector, used in zip(chunk.ints(), chunk.lanes.counts, strict=True) if self.has_sums else ():
                total.set(total.value + widen(part(vector, 0, used), dot.isa.lanes))
        for start, size in code.pieces(self.block_size - count * dot.element_size, dot.isa.width):
            (to + (count * dot.element_size + start)).store(filled(0, "uint8", size))
        if self.has_sums:
            self.sum(block, row).store(self._term(intrinsic("int32", "vector.reduce.add", total.value)))
        for scales in self.scales:
            at = Span((self.rows, self.weights.blocks), (first + row, block))
            self.scale(block, row).store(part(writer.evaluate(scales, at).vectors()[0], 0, 1))

    def _term(self, total: Expr) -> Expr:
        if self.weights.zero_point is None:
            return total & 0xFFFF
        return total * self.writer.scalar(-self.weights.zero_point, "int32").load("int32")
