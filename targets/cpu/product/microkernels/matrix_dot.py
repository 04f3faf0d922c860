"""Arm's matrix multiply: two words of two rows by two words of two columns, in one instruction.

The panels have their words in pairs for it, as `pair_words` leaves them. Rows are paired as they are loaded, so
they can lie anywhere, as the windows of an image do.
"""

from collections.abc import Iterator
from dataclasses import replace

from bridge.targets.cpu.product.microkernels.base import Accumulators, Microkernel, Run, Values, Weights
from bridge.targets.cpu.product.panels import pair_words
from bridge.targets.cpu.vector.expressions import bits_as, like, shuffle, widen
from bridge.targets.cpu.vector.isa import Dot, Isa
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Code, Expr, Index, divide, modulo

_HALVES = ((0, 1, 4, 5), (2, 3, 6, 7))


def _crossed(code: Code, first: Expr, second: Expr) -> list[Expr]:
    """The low halves of both, and the high halves. Done twice, it changes nothing."""
    return [code.let(shuffle([first, second], picks)) for picks in _HALVES]


class MatrixDot(Microkernel):
    """Each row of its accumulators serves two rows of the tile, with two registers for each vector."""

    name, element, row_granule = "matrix_dot", "uint8", 2

    @classmethod
    def dot_for(cls, isa: Isa) -> Dot:
        return replace(super().dot_for(isa), pairs_words=True)

    @classmethod
    def registers(cls, isa: Isa, rows: int, vectors: int) -> int:
        return cls.accumulators(rows, vectors + 1) + 6

    def arranged(self, tile: Values) -> Values:
        pairs = (zip(tile[at], tile[at : at + 2][-1], strict=True) for at in range(0, len(tile), 2))
        return [[half for vectors in pair for half in _crossed(self.code, *vectors)] for pair in pairs]

    def restored(self, arranged: Values, rows: int) -> Values:
        found: Values = []
        for pair in arranged:
            vectors = (_crossed(self.code, *pair[at : at + 2]) for at in range(0, len(pair), 2))
            found += map(list, zip(*vectors, strict=True))
        return found[:rows]

    def vectors_in(self, accumulators: Accumulators) -> int:
        return len(accumulators[0]) // 2

    def pieces(self, run: Run, length: int) -> Iterator[tuple[Index, int]]:
        """No piece begins in the middle of a pair."""
        if isinstance(run.words, int):
            yield from super().pieces(run, length)
            return
        code, done = self.code, self.code.let(divide(run.words, length) * length)
        yield from super().pieces(replace(run, words=done), length)
        for first, count in code.pieces(code.let(modulo(run.words, length)), 2, "word"):
            yield done + first, count

    def add_words(
        self, accumulators: Accumulators, rows: list[Pointer], count: int, weights: Weights
    ) -> None:
        code, isa = self.code, self.isa
        for word in range(0, count, 2):
            if word % isa.words_per_load == 0:
                loaded = min(count - word, isa.words_per_load)
                activations = [
                    self._paired([row + 4 * word for row in rows[at : at + 2]], loaded)
                    for at in range(0, len(rows), 2)
                ]
            firsts = weights(word)
            if word + 1 < count:
                halves = [list(each) for each in zip(firsts, weights(word + 1), strict=True)]
            else:  # A run's odd word is stored as it is.
                halves = [pair_words(code, each, like(each, 0)) for each in firsts]
            for number, half in enumerate(each for vector in halves for each in vector):
                for registers, pairs in zip(accumulators, activations, strict=True):
                    left = bits_as(self.element, pairs[word % isa.words_per_load // 2])
                    register = registers[number]
                    register.set(isa.matrix_dot(self.element, register.value, left, bits_as("int8", half)))

    def _paired(self, rows: list[Pointer], words: int) -> list[Expr]:
        """Words 0 and 1 of two rows, and then words 2 and 3. What stands for a missing row is never used."""
        lanes = self.isa.lanes
        if len(rows) == 1:
            return [
                widen((rows[0] + 4 * at).load("int32", min(words - at, 2)), lanes)
                for at in range(0, words, 2)
            ]
        return _crossed(self.code, *(self.code.let(widen(row.load("int32", words), lanes)) for row in rows))


class SignedMatrixDot(MatrixDot):
    name, element = "signed_matrix_dot", "int8"
