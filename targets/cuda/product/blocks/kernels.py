"""The product kernel with a float result beside each accumulator, and a kernel for a few rows."""

from dataclasses import dataclass

from bridge.relay_ops.dtypes import HALF_DTYPES, size_of
from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.formulas import ROUNDER, ROUNDER_BITS, fma, number
from bridge.targets.cuda.device.grid import VECTOR, Pointer, below, clamped, int32
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.product.blocks.operands import BlockForm, BlockWeights, Unpacked, left_side
from bridge.targets.cuda.product.driver import ProductKernel
from bridge.targets.cuda.product.microkernel import Dtypes, Warp
from bridge.targets.cuda.product.shared_memory import SharedTile
from bridge.targets.cuda.product.tiling import ProductShape, Tiling
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, least, modulo
from bridge.targets.kernel.problems import BlockMatmul, problem_of
from bridge.targets.kernel.writer import Span

_COLUMNS, _MOST_LANES, _MOST_TURNS = 8, 32, 4
"""For a few rows: a thread block's columns, its threads for each, and a thread's blocks of weights in a round."""


class BlockProduct:
    """Its two kernels read one copy of the weights."""

    def __init__(self, writer: CudaWriter, product: Node) -> None:
        problem = problem_of(product)
        assert isinstance(problem, BlockMatmul)
        self.writer, self.code, self.problem, self.form = writer, writer.code, problem, BlockForm.of(product)
        self.weights, self.left = (
            BlockWeights(writer, product, self.form),
            left_side(writer, problem, self.form),
        )

    @property
    def description(self) -> str:
        return f"{self.problem.bits}-bit weights in blocks of {self.problem.block_size}"

    def own_scale(self, row: Index, block: Index) -> Expr | None:
        """The left side's, if it has any."""
        span = Span((self.problem.m, self.form.blocks), (row, block))
        return next(
            (self.code.let(self.writer.read(term, span)(0)) for term in self.writer.group.operands[2:]), None
        )

    def write_tiles(self, shape: ProductShape, tiling: Tiling) -> None:
        sides = [self.left], [Unpacked(self.weights)]
        if shape.half:
            ProductKernel(self.writer, shape, tiling, *sides, None).write()
        else:
            _ScaledKernel(self.writer, shape, tiling, *sides, None, self).write()

    def write_few_rows(self) -> None:
        """Threads sum blocks side by side. Then one for each column scales and adds those sums, in their order."""
        code, problem, blocks = self.code, self.problem, self.form.blocks
        lanes = min(1 << (max(blocks, ptx.WARP // _COLUMNS) - 1).bit_length(), _MOST_LANES)
        turns = min(ceil_div(blocks, lanes), _MOST_TURNS)
        in_round, groups = lanes * turns, ceil_div(problem.n, _COLUMNS)
        rounds = ceil_div(blocks, in_round)
        with code.launch(groups * problem.m, lanes * _COLUMNS) as (block_number, thread):
            group, row = code.digits(block_number, groups, problem.m)
            lane, own = code.digits(thread, lanes, _COLUMNS)
            wanted = code.let(group * _COLUMNS + own)
            column = code.let(clamped(wanted, problem.n, groups * _COLUMNS))
            totals, scales = (
                code.array(in_round * _COLUMNS, "float32", name, "shared") for name in ("totals", "scales")
            )
            result = code.filled(1, number(0), "result")
            with code.repeat(rounds, "round") as round_:
                with code.unrolled(turns, "turn") as turn:
                    # Those past the last redo it, so that no branch keeps their loads from being in flight together.
                    block = code.let(
                        clamped(round_ * in_round + turn * lanes + lane, blocks, rounds * in_round)
                    )
                    scale, by = (
                        code.let(self.weights.scales.run(block, column)(0)),
                        self.own_scale(row, block),
                    )
                    totals[turn * lanes * _COLUMNS + thread] = self._block_sum(row, column, block)
                    scales[turn * lanes * _COLUMNS + thread] = scale if by is None else by * scale
                code.do(ptx.barrier())
                count = least(blocks - round_ * in_round, in_round)
                with (
                    code.when(lane < 1),
                    code.repeat(count if rounds == 1 else count.astype("int32"), "block", unroll=8) as at,
                ):
                    result[0] = fma(totals[at * _COLUMNS + own], scales[at * _COLUMNS + own], result[0])
                if rounds > 1:
                    code.do(ptx.barrier())
            with code.when(lane < 1):
                inside = below(wanted, problem.n, groups * _COLUMNS)
                self.writer.emit(Span((problem.m, problem.n), (row, column)), lambda i: result[0], inside)

    def _block_sum(self, row: Index, column: Index, block: Index) -> Expr:
        code, weights, form = self.code, self.weights, self.form
        count = 2 * VECTOR if weights.bits == 4 and form.pitch % (2 * VECTOR) == 0 else VECTOR
        size, zero = size_of(form.dtype), code.let(weights.zeros.run(block, column)(0))
        total = code.filled(1, int32(0) if form.dtype == "int8" else number(0), "total")
        with code.repeat(form.pitch // count, "piece", unroll=min(form.pitch // count, 4)) as piece:
            k = code.let(block * form.pitch + piece * count)
            packed, left = (
                code.array(count // weights.in_word, "int32", "packed"),
                code.array(count * size // 4, "int32", "left"),
            )
            packed.copy_from(weights.word_at(column, k), count * weights.bits // 8)
            with code.unrolled(count * size // VECTOR) as i:
                self.left.fetch(left + 4 * i, 0, row, k + i * (VECTOR // size), form.depth)
            with code.unrolled(count // 4, "four") as at:
                four = weights.four(packed, at)
                if form.dtype == "int8":
                    total[0] = ptx.dp4a(("int8", "int8"), left[at], weights.as_bytes(four, zero), total[0])
                else:
                    with code.unrolled(4) as i:
                        total[0] = fma(
                            self._real(left, 4 * at + i), weights.as_float(four, i, zero), total[0]
                        )
        return total[0].astype("float32")

    def _real(self, words: Pointer, i: Index) -> Expr:
        if self.form.dtype in HALF_DTYPES:
            return ptx.widen(self.form.dtype, words[divide(i, 2)] >> int32(16 * modulo(i, 2)))
        return ptx.bits_as("float32", words[i])


@dataclass
class _ScaledKernel(ProductKernel):
    """At the end of each block, the accumulators are scaled into the results, and start again."""

    product: BlockProduct

    def start(self) -> Expr:
        """An integer sum that starts from these bits is a float, which saves a slow conversion."""
        return int32(ROUNDER_BITS) if self.product.form.dtype == "int8" else number(0)

    def begin(self) -> None:
        code, warp = self.writer.code, self.warp
        self.sums = warp
        self.warp = Warp(code, self.tiling, warp.thread, warp.kind, number(0), warp.run)

    def add_step(
        self, dtypes: Dtypes, left: SharedTile, right: SharedTile, step: Index, stage: Index
    ) -> None:
        code, sums, form = self.writer.code, self.sums, self.product.form
        in_block, in_step = (
            form.pitch * size_of(form.dtype) // sums.granule,
            self.tiling.depth // sums.granule,
        )
        with sums.granules() as k:
            sums.add_granule(dtypes, left, right, stage, k)
            done = code.let(step * in_step + k)
            block = code.let(divide(done, in_block))
            place = int32(modulo(k if in_step % in_block == 0 else done, in_block))
            reach = ceil_div(self.steps * in_step, in_block)
            with (
                code.when(in_block == 1 or place >= in_block - 1),
                code.when(below(block, form.blocks, reach)),
            ):
                self._scale(block)

    def _scale(self, block: Index) -> None:
        code, sums, product = self.writer.code, self.sums, self.product
        with code.unrolled(sums.runs, "run") as number_:
            scales = product.weights.scales.run(block, self.columns(number_)[0], sums.run)
            with code.unrolled(sums.rows, "row") as row:
                by = product.own_scale(self.row(row)[0], block)
                with code.unrolled(sums.run) as i:
                    total, result = (
                        warp.accumulator(row, number_ * sums.run + i) for warp in (sums, self.warp)
                    )
                    real = (
                        ptx.bits_as("float32", total[0]) - number(ROUNDER)
                        if total.dtype == "int32"
                        else total[0]
                    )
                    result[0] = fma(real, scales(i) if by is None else by * scales(i), result[0])
                    total[0] = self.start()
