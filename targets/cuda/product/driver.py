"""The one product kernel, which dense, matmul and convolution share, in integers and in float.

for each block (batch, tile of rows, tile of columns):
    for each step along the depth:
        start to copy a later step of both sides to shared memory
        accumulators in registers += this step's left x right
    the epilogue, straight from those registers
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from bridge.relay_ops.sizes import Extent
from bridge.targets.cuda.device import ptx, runs
from bridge.targets.cuda.device.grid import Pointer, all_of, below, clamped, int32
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.cuda.product.microkernel import Dtypes, Sums, Warp, zero_for
from bridge.targets.cuda.product.operands import Source
from bridge.targets.cuda.product.shared_memory import Block, Loader, SharedTile, pipelined
from bridge.targets.cuda.product.tiling import TENSOR_CORE_ARCH, ProductShape, Tiling
from bridge.targets.cuda.product.weights import Weights
from bridge.targets.kernel.code import Expr, Index, ceil_div, round_up
from bridge.targets.kernel.writer import Span


@dataclass
class ProductKernel:
    writer: CudaWriter
    shape: ProductShape
    tiling: Tiling
    left: Sequence[Source]
    """Each side's bytes, the least significant first. Nearly always there is one."""
    right: Sequence[Source]
    weights: Weights | None
    """What the right side was packed from, if it is constant. The batches are then a convolution's groups."""

    def write(self) -> None:
        code, shape, tiling = self.writer.code, self.shape, self.tiling
        down, across = ceil_div(shape.rows, tiling.rows), ceil_div(shape.columns, tiling.columns)
        with code.launch(shape.batches * down * across, tiling.threads, tiling.resident) as (number, thread):
            self.batch, row, column = code.digits(number, shape.batches, down, across)
            self.first_row, self.first_column = code.let(row * tiling.rows), code.let(column * tiling.columns)
            stage_size = tiling.stages_for(shape.depth) * tiling.depth
            shared = code.array(stage_size * (tiling.rows + tiling.columns), "uint8", "shared", "shared.dyn")
            left = SharedTile(shared, tiling.rows, tiling.depth)
            right = SharedTile(shared + stage_size * tiling.rows, tiling.columns, tiling.depth)
            block = Block(tiling.threads, thread, self.batch, shape.arch >= TENSOR_CORE_ARCH)
            run = min(vector_count(shape.columns, self.writer.group.root.dtype), tiling.warp_columns // 4)
            self.warp = warp = Warp(code, tiling, thread, shape.dot, self.start(), run, self._sums())

            def left_row(number: Index) -> Index:
                return clamped(self.first_row + number, shape.rows, down * tiling.rows)

            def right_row(number: Index) -> Index:
                return clamped(
                    self.first_column + warp.source_of(number), shape.columns, across * tiling.columns
                )

            # By Horner's rule, from the most significant bytes. Accumulators may wrap on the way.
            highest = len(self.left) + len(self.right) - 2
            for power in range(highest, -1, -1):
                if power < highest:
                    with code.unrolled(warp.size) as i:
                        warp.registers[i] = warp.registers[i] << 8
                if power == 0:
                    self.begin()
                for digit, source in enumerate(self.left):
                    if 0 <= power - digit < len(self.right):
                        if power < highest:
                            code.do(ptx.barrier())
                        other = self.right[power - digit]
                        loaders = (
                            Loader(block, source, left, left_row),
                            Loader(block, other, right, right_row),
                        )
                        add = functools.partial(
                            self.add_step, shape.dtypes(source.dtype, other.dtype), left, right
                        )
                        pipelined(code, loaders, self.steps, tiling.stages, add)
            self._epilogue()

    @property
    def steps(self) -> Extent:
        return ceil_div(self.shape.depth, self.tiling.depth)

    def start(self) -> Expr:
        """What the accumulators are before anything is added."""
        return zero_for(self.shape.dtypes(self.left[0].dtype, self.right[0].dtype))

    def begin(self) -> None:
        """Before the last pass over the depth."""
        if self.weights is None or self.weights.terms is None:
            return
        code, warp = self.writer.code, self.warp
        with code.unrolled(warp.runs, "run") as number:
            terms = self._per_column(self.writer.constant(self.weights.terms), self.columns(number)[0])
            with code.unrolled(warp.rows, "row") as row, code.unrolled(warp.run) as i:
                accumulator = warp.accumulator(row, number * warp.run + i)
                accumulator[0] = accumulator[0] + terms(i)

    def add_step(
        self, dtypes: Dtypes, left: SharedTile, right: SharedTile, step: Index, stage: Index
    ) -> None:
        self.warp.accumulate(dtypes, left, right, stage)

    def columns(self, number: Index) -> tuple[Index, Expr | bool]:
        """Where one of the lane's runs starts, and whether it is inside the result."""
        columns, reach, run = (
            self.shape.columns,
            round_up(self.shape.columns, self.tiling.columns),
            self.warp.run,
        )
        column = self.writer.code.let(self.first_column + self.warp.column(number))
        return clamped(column, columns - run + 1, reach - run + 1), below(column, columns, reach)

    def row(self, own: Index) -> tuple[Index, Expr | bool]:
        """The same for one of its rows."""
        rows, reach = self.shape.rows, round_up(self.shape.rows, self.tiling.rows)
        row = self.writer.code.let(self.first_row + self.warp.row(own))
        return clamped(row, rows, reach), below(row, rows, reach)

    def _sums(self) -> Sums:
        if self.weights is None:
            return self.right[0].zero_point != 0, self.left[0].zero_point != 0
        return self.weights.zero_points is not None, False

    def _per_column(self, start: Pointer, column: Index) -> runs.Run:
        return runs.load(
            start + (self.batch * self.shape.columns + column), "int32", self.warp.run, self.warp.run
        )

    def _epilogue(self) -> None:
        writer, code, shape, warp = self.writer, self.writer.code, self.shape, self.warp
        with code.unrolled(warp.runs, "run") as number:
            column, in_columns = self.columns(number)
            left_zero, right_zero = self._zero_points(column)
            with code.unrolled(warp.rows, "row") as own:

                def result(i: Index) -> Expr:
                    depth = self.steps * self.tiling.depth
                    return warp.centered(own, number * warp.run + i, (left_zero, right_zero(i)), depth)

                row, in_rows = self.row(own)
                if self.weights is None:
                    span = Span(
                        (shape.batches, shape.rows, shape.columns), (self.batch, row, column), warp.run
                    )
                else:
                    whole = (shape.rows, shape.batches * shape.columns)
                    span = Span(whole, (row, self.batch * shape.columns + column), warp.run)
                writer.emit(span, result, all_of(in_rows, in_columns))

    def _zero_points(self, column: Index) -> tuple[Expr, runs.Run]:
        """Those of the two sides, where their terms are not already in the accumulators."""
        writer, left, right = self.writer, int32(0), int32(0)
        if self.weights is not None and self.weights.zero_points is not None:
            return left, self._per_column(writer.constant(self.weights.zero_points), column)
        if any(self.warp.sums):
            left, right = (writer.scalar(side[0].zero_point, "int32") for side in (self.left, self.right))
        return left, lambda i: right
