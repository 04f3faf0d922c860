"""AVX-512 and VNNI instructions, spelled in AVX2, so that their kernels can be tested on a CPU without them."""

import functools
import operator

from bridge.targets.cpu.isa.x86 import AVX2, X86
from bridge.targets.cpu.vector.expressions import bits_as, concat, filled, intrinsic, kind_of, like, part


class Emulated(X86):
    def call(self, instruction, *operands):
        if instruction in ("dot_bytes", "dot_words", "permute_two_tables"):
            return getattr(self, instruction)(*operands)
        if self.lanes == 8:
            return AVX2.call(instruction, *operands)
        # The others work within blocks of 128 bits, so each half of a register can go alone.
        operands = operands[:1] if instruction == "round_to_int32" else operands
        halves = [(argument, kind_of(argument)[1] // 2) for argument in operands]
        return concat([AVX2.call(instruction, *(part(x, i * n, n) for x, n in halves)) for i in (0, 1)])

    def dot_words(self, accumulator, left, right):
        return accumulator + self.call("multiply_word_pairs", left, right)

    def dot_bytes(self, accumulator, left, right):
        """With one byte of each pair set to zero, pmaddubsw cannot saturate."""
        pairs = bits_as("uint16", left)
        for mask in (0x00FF, 0xFF00):
            products = self.call("multiply_byte_pairs", bits_as("uint8", pairs & like(pairs, mask)), right)
            accumulator = self.dot_words(accumulator, products, filled(1, "int16", 2 * self.lanes))
        return accumulator

    def permute_two_tables(self, low, keys, high):
        found = []
        for block in range(8):
            entries = concat([part((low, high)[block // 4], block % 4 * 16, 16)] * 4)
            within = (keys & like(keys, 127)) ^ like(keys, 16 * block)
            # A key of another block gains its top bit, for which the shuffle gives zero.
            key = intrinsic(str(keys.ty), "uadd.sat", within, like(keys, 112))
            found.append(self.call("shuffle_bytes", entries, key))
        return functools.reduce(operator.or_, found)
