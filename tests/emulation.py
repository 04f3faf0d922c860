"""AVX-512, VNNI and AMX instructions, spelled in AVX2, so that their kernels can be tested on a CPU without them."""

import contextlib
import functools
import operator

from tvm import tirx

from bridge.targets.cpu.isa.amx import Amx
from bridge.targets.cpu.isa.x86 import AVX2, X86
from bridge.targets.cpu.vector.expressions import (
    bits_as,
    concat,
    filled,
    intrinsic,
    kind_of,
    like,
    part,
    splat,
)
from bridge.targets.cpu.vector.memory import Pointer, byte_buffer


class Emulated(X86):
    def call(self, instruction, *operands):
        if instruction in ("dot_bytes", "dot_words", "permute_two_tables", "permute_floats"):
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

    def permute_floats(self, table, keys):
        halves = [part(keys, start, 8) for start in (0, 8)]

        def pick(start, half):
            return intrinsic("float32x8", "x86.avx2.permps", part(table, start, 8), half)

        return concat(
            [tirx.Select(tirx.EQ(h & like(h, 8), like(h, 0)), pick(0, h), pick(8, h)) for h in halves]
        )

    def tiles(self, code):
        return EmulatedTiles(code, self)

    def permute_two_tables(self, low, keys, high):
        found = []
        for block in range(8):
            entries = concat([part((low, high)[block // 4], block % 4 * 16, 16)] * 4)
            within = (keys & like(keys, 127)) ^ like(keys, 16 * block)
            # A key of another block gains its top bit, for which the shuffle gives zero.
            key = intrinsic(str(keys.ty), "uadd.sat", within, like(keys, 112))
            found.append(self.call("shuffle_bytes", entries, key))
        return functools.reduce(operator.or_, found)


class EmulatedTiles(Amx):
    """The registers are memory. Each op takes as many rows as the configuration gives its register."""

    def __init__(self, code, isa):
        self.code, self.isa = code, isa

    @contextlib.contextmanager
    def configured(self, configuration):
        buffer = byte_buffer(8 * 1024, "tiles")
        self.code.add(tirx.AllocBuffer(buffer))
        self.row = lambda tile, row: Pointer(self.code, buffer) + (tile * 1024 + row * 64)
        self.rows = lambda tile: self.code.loop(
            (configuration + (48 + tile)).load("uint8").astype("int64"), "row"
        )
        yield

    def load(self, tile, source, pitch):
        with self.rows(tile) as row:
            self.row(tile, row).store((source + row * pitch).load("int32", 16))

    def store(self, tile, target, pitch):
        with self.rows(tile) as row:
            (target + row * pitch).store(self.row(tile, row).load("int32", 16))

    def multiply(self, accumulators, activations, weights):
        with self.rows(accumulators) as row, self.rows(weights) as k:
            word = bits_as("uint8", splat((self.row(activations, row) + 4 * k).load("int32"), 16))
            total = self.row(accumulators, row)
            total.store(
                self.isa.dot_bytes(total.load("int32", 16), word, self.row(weights, k).load("uint8", 64))
            )
