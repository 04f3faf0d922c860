"""A warp's share of a product: its accumulators in registers, and the dot instructions that add to them.

Whatever the instruction, the accumulators lie as mma leaves them. Of each 16x8 tile, lane 4g + t holds rows g and
g + 8 at columns 2t and 2t + 1. A sum along the depth, which a zero point needs, is a product with ones.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bridge.relay_ops.dtypes import HALF_DTYPES, is_float
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.formulas import fma, number
from bridge.targets.cuda.device.grid import VECTOR, Grid, Pointer, int32
from bridge.targets.cuda.product.shared_memory import SharedTile
from bridge.targets.cuda.product.tiling import Tiling
from bridge.targets.kernel.code import Expr, Index, divide, modulo

ONES = 0x01010101
Sums = tuple[bool, bool]
"""Whether to sum the rows of the left side, and of the right."""
Dtypes = tuple[str, str]


def zero_for(dtypes: Dtypes) -> Expr:
    return number(0) if is_float(dtypes[0]) else int32(0)


def dot(dtypes: Dtypes, left: Expr, right: Expr, accumulator: Expr) -> Expr:
    """Add the product of two words: four bytes each, two 16-bit floats, or one float32."""
    if dtypes[0] == "float32":
        return fma(ptx.bits_as("float32", left), ptx.bits_as("float32", right), accumulator)
    if dtypes[0] not in HALF_DTYPES:
        return ptx.dp4a(dtypes, left, right, accumulator)
    for shift in (0, 16):
        accumulator = fma(
            ptx.widen(dtypes[0], left >> shift), ptx.widen(dtypes[0], right >> shift), accumulator
        )
    return accumulator


class Warp:
    """The right side's rows are shuffled on their way to shared memory, so that each lane ends up with runs of `run`
    neighbouring columns of the result. The four lanes of a row take those runs in turn.
    """

    def __init__(
        self,
        code: Grid,
        tiling: Tiling,
        thread: Index,
        kind: str,
        start: Expr,
        run: int,
        sums: Sums = (False, False),
    ) -> None:
        self.code, self.tiling, self.thread, self.kind, self.run, self.sums = (
            code,
            tiling,
            thread,
            kind,
            run,
            sums,
        )
        self.down, self.across = tiling.warp_rows // 16, tiling.warp_columns // 8
        """Its tiles."""
        self.rows, self.runs = 2 * self.down, 2 * self.across // run
        """How many of each a lane has."""
        warps = tiling.rows // tiling.warp_rows, tiling.columns // tiling.warp_columns
        row, column, self.lane = code.digits(thread, *warps, ptx.WARP)
        self.first_row, self.first_column = row * tiling.warp_rows, column * tiling.warp_columns
        self.g, self.t = code.digits(self.lane, 8, 4)
        # The sums are one more column of tiles, and one more row.
        self._pitch = self.across + sums[0]
        self.size = 4 * (self.down + sums[1]) * self._pitch
        self.registers = code.filled(self.size, start, "accumulators")

    def row(self, own: Index) -> Index:
        """In the block's tile."""
        return self.first_row + 8 * own + self.g

    def column(self, run: Index) -> Index:
        """Where one of the lane's runs starts in the block's tile."""
        return self.first_column + (run * 4 + self.t) * self.run

    def source_of(self, number: Index) -> Index:
        """The column of the block's tile that goes to this row of the right side's shared memory."""
        tile, t, odd = self.code.digits(number, self.tiling.columns // 8, 4, 2)
        own = 2 * tile + odd
        return (divide(own, self.run) * 4 + t) * self.run + modulo(own, self.run)

    def accumulator(self, row: Index, column: Index, registers: Pointer | None = None) -> Pointer:
        """One of the lane's own, or its match in other `registers` of the same size."""
        tile = divide(row, 2) * self._pitch + divide(column, 2)
        return (registers or self.registers) + (4 * tile + 2 * modulo(row, 2) + modulo(column, 2))

    def centered(self, row: Index, column: Index, zeros: Sequence[Expr], depth: Index) -> Expr:
        """With the terms of the zero points that there are sums for. Both sides were padded to `depth` with theirs."""
        value, (left_zero, right_zero) = self.accumulator(row, column)[0], zeros
        if self.sums[0]:
            value -= right_zero * self.accumulator(row, 2 * self.across)[0]
        if self.sums[1]:
            value -= left_zero * self.accumulator(2 * self.down, column)[0]
        return value + left_zero * right_zero * depth if all(self.sums) else value

    @property
    def granule(self) -> int:
        """The bytes of depth that are taken at once."""
        return 32 if self.kind == "mma" else VECTOR

    @contextmanager
    def granules(self) -> Iterator[Index]:
        """A loop over those of a step."""
        count = self.tiling.depth // self.granule
        with self.code.repeat(count, "k", unroll=count if self.kind == "mma" else 2) as k:
            yield k

    def accumulate(self, dtypes: Dtypes, left: SharedTile, right: SharedTile, stage: Index) -> None:
        with self.granules() as k:
            self.add_granule(dtypes, left, right, stage, k)

    def add_granule(
        self, dtypes: Dtypes, left: SharedTile, right: SharedTile, stage: Index, k: Index
    ) -> None:
        (self._on_tensor_cores if self.kind == "mma" else self._by_words)(dtypes, left, right, stage, k)

    def _on_tensor_cores(
        self, dtypes: Dtypes, left: SharedTile, right: SharedTile, stage: Index, k: Index
    ) -> None:
        code = self.code
        high, middle, low = code.digits(self.lane, 2, 2, 8)
        # mma wants the left side's 8-row matrices down and then along, and the right side's along.
        a = left.at(stage, self.first_row + 8 * middle + low, 2 * k + high)
        b = right.at(stage, self.first_column + 8 * high + low, 2 * k + middle)
        lefts = code.filled(4 * (self.down + self.sums[1]), int32(ONES), "left")
        rights = code.filled(2 * self._pitch, int32(ONES), "right")
        for words, start, count in ((lefts, a, self.down), (rights, b, self.across // 2)):
            with code.unrolled(count) as i:
                code.do(ptx.load_matrices((words + 4 * i).address, (start + i * 16 * left.depth).address))
        with code.unrolled(self.down + self.sums[1]) as i, code.unrolled(self._pitch, "j") as j:
            operands = (self.accumulator(2 * i, 2 * j), lefts + 4 * i, rights + 2 * j)
            code.do(ptx.mma(dtypes, *(argument.address for argument in operands)))

    def _by_words(self, dtypes: Dtypes, left: SharedTile, right: SharedTile, stage: Index, k: Index) -> None:
        code, rows, columns = self.code, 2 * self.down + self.sums[1], 2 * self.across + self.sums[0]
        lefts, rights = (code.filled(4 * count, int32(ONES), "words") for count in (rows, columns))
        a = left.at(stage, self.first_row + self.g, k)
        with code.unrolled(2 * self.down) as i:
            (lefts + 4 * i).copy_from(a + i * 8 * left.depth, VECTOR)
        with code.unrolled(2, "odd") as odd:
            b = right.at(stage, self.first_column + 2 * self.t + odd, k)
            with code.unrolled(self.across, "j") as j:
                (rights + 4 * (2 * j + odd)).copy_from(b + j * 8 * right.depth, VECTOR)
        with code.unrolled(4, "word") as word, code.unrolled(rows) as i, code.unrolled(columns, "j") as j:
            accumulator = self.accumulator(i, j)
            accumulator[0] = dot(dtypes, lefts[4 * i + word], rights[4 * j + word], accumulator[0])
