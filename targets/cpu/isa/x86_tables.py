"""Look codes up in a table of 256 entries without leaving the registers."""

import functools
import operator

import numpy as np
from tvm import tirx

from bridge.targets.cpu.vector.chunks import Chunk, Packed, Vectors
from bridge.targets.cpu.vector.expressions import (
    any_set,
    bits_as,
    concat,
    filled,
    interleave,
    intrinsic,
    like,
    part,
    widen,
)
from bridge.targets.cpu.vector.memory import Constants
from bridge.targets.kernel.code import Expr


class Table:
    def __init__(self, constants: Constants, entries: np.ndarray) -> None:
        self.constants, self.entries = constants, entries
        self.planes = np.ascontiguousarray(entries.view("uint8").reshape(256, -1).T)
        """The entries' first bytes, their second bytes, and so on."""
        blocks = self.planes[0].reshape(2, 8, 16)
        self.differences = blocks ^ np.pad(blocks, ((0, 0), (1, 0), (0, 0)))[:, :-1]
        """Each block of 16 entries, exclusive-or the block before it in the same half."""

    def apply(self, codes: Chunk) -> Chunk:
        lanes, dtype = codes.lanes, self.entries.dtype.name
        if dtype != "float32":
            look_up = self._by_permutes if codes.isa.byte_permutes else self._by_shuffles
            return Packed(lanes, dtype, look_up(codes, bits_as("uint8", codes.packed())))
        if not codes.isa.byte_permutes:
            return Vectors(lanes, dtype, lanes.map(lambda each: self._gather(codes, each), codes.ints()))
        keys, width = bits_as("uint8", codes.packed()), codes.isa.lanes
        planes = [self._by_permutes(codes, keys, plane) for plane in range(4)]
        words = [
            interleave([part(each, i * width, width) for each in planes]) for i in range(len(lanes.counts))
        ]
        return Vectors(lanes, dtype, lanes.map(lambda each: bits_as(dtype, each), words))

    def _by_permutes(self, codes: Chunk, keys: Expr, plane: int = 0) -> Expr:
        table = self.constants.add(self.planes) + 256 * plane
        quarters = [(table + 64 * i).load("uint8", 64) for i in range(4)]
        low, high = (codes.isa.call("permute_two_tables", quarters[i], keys, quarters[i + 1]) for i in (0, 2))
        signed = bits_as("int8", keys)
        return codes.code.let(tirx.Select(tirx.LT(signed, like(signed, 0)), high, low))

    def _by_shuffles(self, codes: Chunk, keys: Expr) -> Expr:
        """A byte shuffle gives zero for a negative key. Taking 16 off the key for each block therefore
        picks from the key's own block and those before it, whose differences cancel down to the entry.

        Up to 16 keys are repeated across the register, and each copy takes other blocks.
        """
        code, isa, table = codes.code, codes.isa, self.constants.add(self.differences)
        span = isa.width if codes.lanes.count <= 16 else 16  # Entries that one shuffle covers.
        if span > 16:
            keys = code.let(concat([part(keys, 0, 16)] * (span // 16)))
        starts = code.let(concat([filled(start % span, "int8", 16) for start in range(0, isa.width, 16)]))
        found = code.register(like(keys, 0))

        def search(half: int) -> None:
            key, step = bits_as("int8", keys ^ like(keys, half)), starts
            for start in range(half, half + 128, span):
                key = code.let(intrinsic(str(key.ty), "ssub.sat", key, step))
                entries = concat([(table + start).load("uint8", span)] * (isa.width // span))
                found.set(found.value ^ isa.call("shuffle_bytes", entries, key))
                step = like(key, span)

        search(0)
        with code.when(any_set(keys & like(keys, 128))):  # Seldom, for codes calibrated to 7 bits.
            search(128)
        if span == 16:
            return code.let(found.value)
        copies = [part(found.value, start, 16) for start in range(0, span, 16)]
        return widen(functools.reduce(operator.xor, copies), isa.width)

    def _gather(self, codes: Chunk, keys: Expr) -> Expr:
        table, offsets = self.constants.add(self.entries), codes.code.let((keys & 255) * 4)
        lanes = range(codes.isa.lanes)
        return concat([(table + part(offsets, lane, 1).astype("int64")).load("float32") for lane in lanes])
