"""Products by Arm's long multiplies: those of bytes where it has no dot, and those of 16-bit integers.

Half a register of each side makes a whole one of products. So each column has two lanes, and each vector two
registers, which are added when the tile ends.
"""

from typing import ClassVar

import numpy as np

from bridge.targets.cpu.isa.arm import Arm
from bridge.targets.cpu.product.microkernels.base import Accumulators, Microkernel, Values, Weights
from bridge.targets.cpu.product.panels import pair_words
from bridge.targets.cpu.vector.expressions import bits_as, fenced, like, splat
from bridge.targets.cpu.vector.isa import Isa
from bridge.targets.cpu.vector.memory import Pointer


def pairs_fit(weights: np.ndarray) -> bool:
    """Whether any two products that are a word apart add up in int16. They do unless all four factors are -128.

    The weights have their output channels first and their input channels second, which is where K varies fastest.
    """
    is_least = np.moveaxis(weights, 1, -1).reshape(len(weights), -1) == -128
    return not (is_least[:, 4:] & is_least[:, :-4]).any()


class LongProducts(Microkernel):
    isa: Arm
    summed: ClassVar[int] = 1
    """The words whose products of bytes are added in 16 bits."""

    @classmethod
    def words_in_step(cls, isa: Isa) -> int:
        """With more in one turn, LLVM makes all the products first, and spills them."""
        return cls.summed

    @classmethod
    def accumulators(cls, rows: int, vectors: int) -> int:
        return 2 * rows * vectors

    @classmethod
    def registers(cls, isa: Isa, rows: int, vectors: int) -> int:
        return cls.accumulators(rows, vectors) + 2 * vectors + 6

    def accumulators_from(self, arranged: Values) -> Accumulators:
        return super().accumulators_from(
            [
                [half for each in row for half in pair_words(self.code, each, like(each, 0))]
                for row in arranged
            ]
        )

    def sums_in(self, accumulators: Accumulators) -> Values:
        return [
            [self.code.let(self.isa.add_pairs(*row[at : at + 2])) for at in range(0, len(row), 2)]
            for row in super().sums_in(accumulators)
        ]

    def vectors_in(self, accumulators: Accumulators) -> int:
        return len(accumulators[0]) // 2

    def add_words(
        self, accumulators: Accumulators, rows: list[Pointer], count: int, weights: Weights
    ) -> None:
        code, isa, element = self.code, self.isa, self.element
        for first in range(0, count, self.summed):
            words = range(first, min(first + self.summed, count))
            vectors = [weights(word) for word in words]
            for registers, row in zip(accumulators, rows, strict=True):
                # If LLVM saw that a register's halves are alike, it would move the weights' upper half down.
                spreads = [
                    code.let(fenced(splat((row + 4 * word).load("int32"), isa.lanes))) for word in words
                ]
                for number, register in enumerate(registers):
                    vector, half = divmod(number, 2)
                    total, *others = (
                        isa.multiply_half(bits_as(element, spread), bits_as(element, own[vector]), half)
                        for spread, own in zip(spreads, vectors, strict=True)
                    )
                    register.set(fenced(register.value + isa.in_32_bits(sum(others, total))))


class LongWords(LongProducts):
    name, element = "long_words", "int16"


class LongBytes(LongProducts):
    name, element = "long_bytes", "int8"


class LongBytePairs(LongBytes):
    """For weights whose `pairs_fit`."""

    name, summed = "long_byte_pairs", 2
