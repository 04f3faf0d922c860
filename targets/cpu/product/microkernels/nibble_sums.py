"""Products with 4-bit weights are so small that eight words of them add up in 16 bits, on x86 with no byte dot."""

from bridge.targets.cpu.isa.x86 import X86
from bridge.targets.cpu.product.microkernels.base import Accumulators, Microkernel, Weights
from bridge.targets.cpu.vector.expressions import bits_as, fenced, filled, like
from bridge.targets.cpu.vector.memory import Pointer


class NibbleSums(Microkernel):
    name, element, sum_length = "nibble_sums", "uint8", 8
    isa: X86

    def add_words(
        self, accumulators: Accumulators, rows: list[Pointer], count: int, weights: Weights
    ) -> None:
        """The weights are the unsigned side."""
        assert count <= self.sum_length
        code, isa = self.code, self.isa
        sums = [[code.register(filled(0, "int16", 2 * isa.lanes)) for _ in row] for row in accumulators]
        for word in range(count):
            vectors = weights(word)
            for row, start in zip(sums, rows, strict=True):
                spread = bits_as("int8", code.let(isa.spread_word(start, "int32", word, count)))
                for short, vector in zip(row, vectors, strict=True):
                    short.set(
                        fenced(
                            short.value + isa.call("multiply_byte_pairs", bits_as("uint8", vector), spread)
                        )
                    )
        for wide_row, short_row in zip(accumulators, sums, strict=True):
            for wide, short in zip(wide_row, short_row, strict=True):
                wide.set(wide.value + isa.call("multiply_word_pairs", short.value, like(short.value, 1)))
