"""The right side of a Winograd convolution: G g G' for each 3x3 filter g, one panel for each of 36 positions."""

from collections.abc import Iterator

import numpy as np

from bridge.targets.cpu.product.operands import DotWeights, Operand
from bridge.targets.cpu.product.panels import ConstantPanels, load_weights, pack_words
from bridge.targets.cpu.vector.expressions import filled, splat
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide

SPAN = 6
POSITIONS = SPAN * SPAN
# 24 times the usual G, but for a factor 4 of the last row that is applied to the products, so that it fits 16 bits.
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]], "int16")


class Filters(ConstantPanels):
    def __init__(self, operand: Operand, runs: np.ndarray) -> None:
        super().__init__(operand, DotWeights(Dot(operand.writer.isa, "int16"), runs[0]), runs)
        self.words = ceil_div(runs.shape[-1], 2)

    def positions(self, column: Index) -> Iterator[tuple[Index, Pointer]]:
        """Loop over the positions of the panel that begins at this column. Gives each one's number and weights."""
        raise NotImplementedError


class StoredFilters(Filters):
    """Transformed when compiling, which makes them 8 times as large."""

    def __init__(self, operand: Operand, weights: np.ndarray) -> None:
        transformed = np.einsum("ai,ncij,bj->nabc", _G, weights, _G, optimize=True).astype("int16")
        super().__init__(operand, transformed.reshape(1, len(weights), POSITIONS, -1))

    def allocate(self, vectors: int) -> None:
        super().allocate(vectors)
        self.size = self.words * vectors * self.vector_size

    def positions(self, column: Index) -> Iterator[tuple[Index, Pointer]]:
        panel = (self.start + column * (4 * POSITIONS * self.words)).pinned()
        with self.writer.code.loop(POSITIONS, "position") as position:
            yield position, panel + position * self.size


class FreshFilters(Filters):
    """Transformed on each call, a row of positions at a time. Few patches would not repay fetching stored ones."""

    def __init__(self, operand: Operand, weights: np.ndarray) -> None:
        super().__init__(operand, weights.transpose(0, 2, 3, 1).reshape(1, len(weights), 9, -1))
        self.tap_size = self.vector_size
        self.dtype, self.vector_size = "int16", self.dot.isa.width

    def allocate(self, vectors: int) -> None:
        self.width, self.count = vectors * self.dot.isa.lanes, self.words * vectors
        packed = pack_words(self.dot, self.runs, self.width)
        by_tap = packed.reshape(packed.shape[1], 9, self.count, -1)
        self.start = self.writer.constant(by_tap.transpose(0, 2, 1, 3))
        self.plane = self.count * self.vector_size + CACHE_LINE  # So that planes differ in cache set.
        self.planes = self.writer.scratch(SPAN * self.plane)

    def positions(self, column: Index) -> Iterator[tuple[Index, Pointer]]:
        code, size = self.writer.code, 9 * self.tap_size
        panel = (self.start + divide(column, self.width) * (self.count * size)).pinned()
        with code.loop(SPAN, "y") as y:
            factors = [(self.writer.constant(_G) + 2 * (3 * y + i)).load("int16") for i in range(3)]
            with code.loop(self.count, "vector") as number:
                (panel + (self.count * size + (y * self.count + number) * (size // SPAN))).prefetch()
                for x, vector in enumerate(self._transform(panel + number * size, factors)):
                    (self.planes + (x * self.plane + number * self.vector_size)).store(vector)
            with code.loop(SPAN, "x") as x:
                yield code.let(y * SPAN + x), self.planes + x * self.plane

    def _transform(self, taps: Pointer, factors: list[Expr]) -> list[Expr]:
        """A row of G g G', given that row of G."""
        code, lanes = self.writer.code, 2 * self.dot.isa.lanes
        g = [load_weights(self.dot, taps + i * self.tap_size, self.runs.dtype.name) for i in range(9)]
        first, second, third = (splat(coefficient, lanes) for coefficient in factors)
        a, b, c = (code.let(g[x] * first + g[3 + x] * second + g[6 + x] * third) for x in range(3))
        ends, far, twice = code.let(a + c), code.let(a + (c << 2)), code.let(b + b)
        six, less_four = (filled(number, "int16", lanes) for number in (6, -4))
        return [a * six, (ends + b) * less_four, (ends - b) * less_four, far + twice, far - twice, c * six]
