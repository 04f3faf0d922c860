"""The one product kernel, which dense, matmul and convolution share, in integers and in float.

for each block (batch, tile of rows, tile of columns):
    for each step along the depth:
        start to copy a later step of both sides to shared memory
        accumulators in registers += this step's left x right
    the epilogue, straight from those registers
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bridge.targets.cuda.device import ptx, runs
from bridge.targets.cuda.device.grid import Pointer, all_of, below, clamped
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.cuda.product.microkernel import Warp
from bridge.targets.cuda.product.operands import Matrix, Source
from bridge.targets.cuda.product.shared_memory import Block, Loader, SharedTile
from bridge.targets.cuda.product.tiling import TENSOR_CORE_ARCH, ProductShape, Tiling
from bridge.targets.cuda.product.weights import Weights
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, modulo, round_up
from bridge.targets.kernel.writer import Span


@dataclass(frozen=True)
class ProductKernel:
    writer: CudaWriter
    shape: ProductShape
    tiling: Tiling
    left: Sequence[Source]
    """Each side's bytes, the least significant first. Nearly always there is one."""
    right: Sequence[Matrix]
    weights: Weights | None
    """What the right side was packed from, if it is constant. The batches are then a convolution's groups."""

    @property
    def _run(self) -> int:
        """How many neighbouring columns a lane ends up with: enough for its widest store."""
        return min(
            vector_count(self.shape.columns, self.writer.group.root.dtype), self.tiling.warp_columns // 4
        )

    @property
    def _steps(self) -> int:
        return ceil_div(self.shape.depth, self.tiling.depth)

    def _column(self, t: Index, own: Index) -> Index:
        """The column of the result that is a lane's `own`th. The four lanes of a row take runs in turn."""
        return (divide(own, self._run) * 4 + t) * self._run + modulo(own, self._run)

    def write(self) -> None:
        code, shape, tiling = self.writer.code, self.shape, self.tiling
        down, across = ceil_div(shape.rows, tiling.rows), ceil_div(shape.columns, tiling.columns)
        if self.weights is None:
            sums = (self.right[0].zero_point != 0, self.left[0].zero_point != 0)
        else:
            sums = (self.weights.zero_points is not None, False)
        with code.launch(shape.batches * down * across, tiling.threads, tiling.resident) as (number, thread):
            batch, row, column = code.digits(number, shape.batches, down, across)
            first_row, first_column = code.let(row * tiling.rows), code.let(column * tiling.columns)
            stage_size = min(tiling.stages, self._steps) * tiling.depth
            shared = code.array(stage_size * (tiling.rows + tiling.columns), "uint8", "shared", "shared.dyn")
            left = SharedTile(shared, tiling.rows, tiling.depth)
            right = SharedTile(shared + stage_size * tiling.rows, tiling.columns, tiling.depth)
            block = Block(tiling.threads, thread, batch, shape.arch >= TENSOR_CORE_ARCH)
            warp = Warp(code, tiling, thread, shape.dot, sums)

            def left_row(number: Index) -> Index:
                return clamped(first_row + number, shape.rows, down * tiling.rows)

            def right_row(number: Index) -> Index:
                """Shuffled as they are copied, so that the accumulators need no shuffle before they are stored."""
                tile, t, odd = code.digits(number, tiling.columns // 8, 4, 2)
                return clamped(
                    first_column + self._column(t, 2 * tile + odd), shape.columns, across * tiling.columns
                )

            # By Horner's rule, from the most significant bytes. Accumulators may wrap on the way.
            highest = len(self.left) + len(self.right) - 2
            for power in range(highest, -1, -1):
                if power < highest:
                    with code.unrolled(warp.size) as i:
                        warp.registers[i] = warp.registers[i] << 8
                if power == 0:
                    self._add_terms(warp, batch, first_column)
                for digit, source in enumerate(self.left):
                    if 0 <= power - digit < len(self.right):
                        if power < highest:
                            code.do(ptx.barrier())
                        self._main_loop(
                            warp,
                            Loader(block, source, left, left_row),
                            Loader(block, self.right[power - digit], right, right_row),
                        )
            self._epilogue(warp, batch, first_row, first_column)

    def _main_loop(self, warp: Warp, *loaders: Loader) -> None:
        """One barrier a step does two jobs: this step has landed, and the last one's stage is free again."""
        code, stages, steps = self.writer.code, self.tiling.stages, self._steps
        ahead, is_async = stages - 1, any(loader.is_async for loader in loaders)
        with code.unrolled(ahead, "step") as step:
            with code.when(below(step, steps, ahead)):
                for loader in loaders:
                    loader.fetch(step, step)
                for loader in loaders:
                    loader.land(step)
            if is_async:
                code.do(ptx.commit_copies())
        with code.repeat(steps, "step") as step:
            if is_async:
                code.do(ptx.await_copies(ahead - 1))
            code.do(ptx.barrier())
            later = code.let(step + ahead)
            free = code.let(modulo(later, stages))
            waiting = loaders if steps > ahead else ()
            for loader in waiting:
                with code.when(later < steps):
                    loader.fetch(later, free)
            if is_async:
                code.do(ptx.commit_copies())  # Even an empty group, to keep the count that is awaited.
            left, right = loaders
            warp.accumulate(
                (left.source.dtype, right.source.dtype), left.tile, right.tile, code.let(modulo(step, stages))
            )
            for loader in (loader for loader in waiting if not loader.is_async):
                with code.when(later < steps):
                    loader.land(free)

    def _columns(self, warp: Warp, first: Index, number: Index) -> tuple[Index, Expr | bool]:
        """Where one of the lane's runs starts, and whether it is inside the result."""
        columns, reach = self.shape.columns, round_up(self.shape.columns, self.tiling.columns)
        column = self.writer.code.let(first + warp.first_column + self._column(warp.t, number * self._run))
        return clamped(column, columns - self._run + 1, reach - self._run + 1), below(column, columns, reach)

    def _per_column(self, start: Pointer, batch: Index, column: Index) -> runs.Run:
        return runs.load(start + (batch * self.shape.columns + column), "int32", self._run, self._run)

    def _add_terms(self, warp: Warp, batch: Index, first_column: Index) -> None:
        if self.weights is None or self.weights.terms is None:
            return
        code = self.writer.code
        with code.unrolled(2 * warp.across // self._run, "run") as number:
            column, _ = self._columns(warp, first_column, number)
            terms = self._per_column(self.writer.constant(self.weights.terms), batch, column)
            with code.unrolled(2 * warp.down, "row") as row, code.unrolled(self._run) as i:
                accumulator = warp.accumulator(row, number * self._run + i)
                accumulator[0] = accumulator[0] + terms(i)

    def _epilogue(self, warp: Warp, batch: Index, first_row: Index, first_column: Index) -> None:
        writer, code, shape, run = self.writer, self.writer.code, self.shape, self._run
        reach = round_up(shape.rows, self.tiling.rows)
        with code.unrolled(2 * warp.across // run, "run") as number:
            column, in_columns = self._columns(warp, first_column, number)
            left_zero, right_zero = self._zero_points(warp, batch, column)
            with code.unrolled(2 * warp.down, "row") as own_row:

                def result(i: Index) -> Expr:
                    value = warp.accumulator(own_row, number * run + i)[0]
                    if right_zero is not None:
                        value -= right_zero(i) * warp.row_sum(own_row)
                    if left_zero is not None:
                        value -= left_zero * warp.column_sum(number * run + i)
                    if left_zero is not None and right_zero is not None:  # Both were padded with them.
                        value += left_zero * right_zero(i) * (self._steps * self.tiling.depth)
                    return value

                row = code.let(first_row + warp.first_row + 8 * own_row + warp.g)
                at = clamped(row, shape.rows, reach)
                if self.weights is None:
                    span = Span((shape.batches, shape.rows, shape.columns), (batch, at, column), run)
                else:
                    span = Span(
                        (shape.rows, shape.batches * shape.columns), (at, batch * shape.columns + column), run
                    )
                writer.emit(span, result, all_of(below(row, shape.rows, reach), in_columns))

    def _zero_points(self, warp: Warp, batch: Index, column: Index) -> tuple[Expr | None, runs.Run | None]:
        """The zero points of the two sides. Each is None if its term is already in the accumulators."""
        writer = self.writer
        if self.weights is not None:
            zeros = self.weights.zero_points
            return None, None if zeros is None else self._per_column(writer.constant(zeros), batch, column)
        left, right = (writer.scalar(side[0].zero_point, "int32") for side in (self.left, self.right))
        return left if warp.sums[1] else None, (lambda i: right) if warp.sums[0] else None
