"""A warp's share of a product: its accumulators in registers, and the dot instructions that add to them.

Whatever the instruction, the accumulators lie as mma leaves them. Of each 16x8 tile, lane 4g + t holds rows g and
g + 8 at columns 2t and 2t + 1. A sum along the depth, which a zero point needs, is a product with ones.
"""

from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.formulas import fma, number
from bridge.targets.cuda.device.grid import VECTOR, Grid, Pointer, int32
from bridge.targets.cuda.product.shared_memory import SharedTile
from bridge.targets.cuda.product.tiling import Tiling
from bridge.targets.kernel.code import Expr, Index, divide, modulo

ONES = 0x01010101
Sums = tuple[bool, bool]
"""Whether to sum the rows of the left side, and of the right."""


def dot(dtypes: tuple[str, str], left: Expr, right: Expr, accumulator: Expr) -> Expr:
    """Add the product of two words: four bytes each, or one float."""
    if dtypes[0] == "float32":
        return fma(ptx.bits_as("float32", left), ptx.bits_as("float32", right), accumulator)
    return ptx.dp4a(dtypes, left, right, accumulator)


class Warp:
    def __init__(self, code: Grid, tiling: Tiling, thread: Index, kind: str, sums: Sums) -> None:
        self.code, self.kind, self.sums = code, kind, sums
        self.down, self.across = tiling.warp_rows // 16, tiling.warp_columns // 8
        """Its tiles."""
        warps = tiling.rows // tiling.warp_rows, tiling.columns // tiling.warp_columns
        row, column, self.lane = code.digits(thread, *warps, ptx.WARP)
        self.first_row, self.first_column = row * tiling.warp_rows, column * tiling.warp_columns
        self.g, self.t = code.digits(self.lane, 8, 4)
        # The sums are one more column of tiles, and one more row.
        self._pitch = self.across + sums[0]
        self.size = 4 * (self.down + sums[1]) * self._pitch
        self.registers = code.filled(self.size, number(0) if kind == "fma" else int32(0), "accumulators")

    def accumulator(self, row: Index, column: Index) -> Pointer:
        """One of the lane's own, which has 2 * down rows and 2 * across columns of them."""
        tile = divide(row, 2) * self._pitch + divide(column, 2)
        return self.registers + (4 * tile + 2 * modulo(row, 2) + modulo(column, 2))

    def row_sum(self, row: Index) -> Expr:
        return self.accumulator(row, 2 * self.across)[0]

    def column_sum(self, column: Index) -> Expr:
        return self.accumulator(2 * self.down, column)[0]

    def accumulate(self, dtypes: tuple[str, str], left: SharedTile, right: SharedTile, stage: Index) -> None:
        (self._on_tensor_cores if self.kind == "mma" else self._by_words)(dtypes, left, right, stage)

    def _on_tensor_cores(
        self, dtypes: tuple[str, str], left: SharedTile, right: SharedTile, stage: Index
    ) -> None:
        code = self.code
        high, middle, low = code.digits(self.lane, 2, 2, 8)
        with code.unrolled(left.depth // 32, "k") as k:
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

    def _by_words(self, dtypes: tuple[str, str], left: SharedTile, right: SharedTile, stage: Index) -> None:
        code, rows, columns = self.code, 2 * self.down + self.sums[1], 2 * self.across + self.sums[0]
        with code.repeat(left.depth // VECTOR, "k", unroll=2) as k:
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
