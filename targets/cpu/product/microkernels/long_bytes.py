"""Products of bytes on plain NEON, which has no dot: each is made in 16 bits, and neighbours are added in 32."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from bridge.targets.cpu.product.microkernels.base import Accumulators, Microkernel, Weights
from bridge.targets.cpu.product.panels import pair_words
from bridge.targets.cpu.vector.expressions import bits_as, fenced, like, part, splat
from bridge.targets.cpu.vector.isa import Isa, LongMultiply
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Expr


def pairs_fit(weights: np.ndarray) -> bool:
    """Whether any two products that are a word apart add up in int16. They do unless all four factors are -128.

    The weights have their output channels first and their input channels second, which is where K varies fastest.
    """
    is_least = np.moveaxis(weights, 1, -1).reshape(len(weights), -1) == -128
    return not (is_least[:, 4:] & is_least[:, :-4]).any()


class LongBytes(Microkernel):
    """Each column has two lanes, so each vector two registers. They are added when the tile ends."""

    name, element = "long_bytes", "int8"
    summed: ClassVar[int] = 1
    """The words whose products are added in 16 bits."""

    @classmethod
    def accumulators(cls, rows: int, vectors: int) -> int:
        return 2 * rows * vectors

    @classmethod
    def registers(cls, isa: Isa, rows: int, vectors: int) -> int:
        return cls.accumulators(rows, vectors) + 2 * vectors + 6

    def begin_tile(self, initial: Sequence[Sequence[Expr]]) -> Accumulators:
        return super().begin_tile(
            [[half for each in row for half in pair_words(self.code, each, like(each, 0))] for row in initial]
        )

    def end_tile(self, accumulators: Accumulators, rows: int) -> list[list[Expr]]:
        return [
            [self.code.let(self._long.add_pairs(*row[at : at + 2])) for at in range(0, len(row), 2)]
            for row in super().end_tile(accumulators, rows)
        ]

    def vectors_in(self, accumulators: Accumulators) -> int:
        return len(accumulators[0]) // 2

    def add_words(
        self, accumulators: Accumulators, rows: list[Pointer], count: int, weights: Weights
    ) -> None:
        long, half = self._long, self.isa.width // 2
        for first in range(0, count, self.summed):
            words = range(first, min(first + self.summed, count))
            vectors = [[self.code.let(bits_as("int8", each)) for each in weights(word)] for word in words]
            for registers, row in zip(accumulators, rows, strict=True):
                spreads = [
                    bits_as("int8", splat((row + 4 * word).load("int32"), self.isa.lanes)) for word in words
                ]
                for number, register in enumerate(registers):
                    at = number % 2 * half
                    total, *others = (
                        long.multiply_long(part(spread, at, half), part(own[number // 2], at, half))
                        for spread, own in zip(spreads, vectors, strict=True)
                    )
                    register.set(fenced(register.value + long.add_pairs_long(sum(others, total))))

    @property
    def _long(self) -> LongMultiply:
        assert isinstance(self.isa, LongMultiply)
        return self.isa


class LongBytePairs(LongBytes):
    """For weights whose `pairs_fit`."""

    name, summed = "long_byte_pairs", 2
