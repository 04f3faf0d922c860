"""x86-64, from AVX2 to AVX-512 with VNNI and AMX."""

from __future__ import annotations

import dataclasses
import functools
import operator

import numpy as np
import tvm
from tvm import tirx
from tvm.target.codegen import target_has_features

from bridge.relay_ops.dtypes import size_of
from bridge.targets.cpu.isa.amx import Amx
from bridge.targets.cpu.vector.expressions import (
    any_set,
    bits_as,
    cast,
    concat,
    fenced,
    filled,
    intrinsic,
    like,
    part,
    shuffle,
    splat,
    widen,
)
from bridge.targets.cpu.vector.isa import Isa, Tiles
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Code, Expr

# LLVM's name for an instruction at 16 lanes and at 8, and the dtype of its result's elements.
_INSTRUCTIONS = {
    "dot_bytes": ("avx512.vpdpbusd.512", "avx512.vpdpbusd.256", "int32"),
    "dot_words": ("avx512.vpdpwssd.512", "avx512.vpdpwssd.256", "int32"),
    "multiply_word_pairs": ("avx512.pmaddw.d.512", "avx2.pmadd.wd", "int32"),
    "multiply_byte_pairs": ("avx512.pmaddubs.w.512", "avx2.pmadd.ub.sw", "int16"),
    "average_bytes": ("avx512.pavg.b.512", "avx2.pavg.b", "uint8"),
    "pack_to_int16": ("avx512.packssdw.512", "avx2.packssdw", "int16"),
    "pack_to_int8": ("avx512.packsswb.512", "avx2.packsswb", "int8"),
    "pack_to_uint8": ("avx512.packuswb.512", "avx2.packuswb", "uint8"),
    "round_to_int32": ("avx512.mask.cvtps2dq.512", "avx.cvt.ps2dq.256", "int32"),
    "shuffle_bytes": ("avx512.pshuf.b.512", "avx2.pshuf.b", "uint8"),
    "permute_floats": ("avx512.permvar.sf.512", "", "float32"),
    "permute_two_tables": ("avx512.vpermi2var.qi.512", "", "uint8"),
}


class X86(Isa):
    def call(self, instruction: str, *operands: Expr) -> Expr:
        wide, narrow, dtype = _INSTRUCTIONS[instruction]
        result = f"{dtype}x{self.width // size_of(dtype)}"
        return intrinsic(result, f"x86.{wide if self.lanes == 16 else narrow}", *operands)

    def dot(self, element: str, accumulator: Expr, activations: Expr, weights: Expr) -> Expr:
        """Without VNNI, the dot on bytes saturates if two neighbouring activations add up to more than 256."""
        if self.has_byte_dot:
            return self.call(
                "dot_bytes" if element == "uint8" else "dot_words", accumulator, activations, weights
            )
        if element == "uint8":
            activations = self.call("multiply_byte_pairs", activations, weights)
            weights = filled(1, "int16", 2 * self.lanes)
        return fenced(accumulator + self.call("multiply_word_pairs", activations, weights))

    def dot_temporaries(self, element: str) -> int:
        return 0 if self.has_byte_dot else 2 if element == "uint8" else 1

    def round_to_int32(self, floats: Expr) -> Expr:
        if self.lanes == 8:
            return self.call("round_to_int32", floats)
        all_lanes, current_rounding = tirx.const(-1, "int16"), tirx.const(4, "int32")
        return self.call("round_to_int32", floats, filled(0, "int32", 16), all_lanes, current_rounding)

    def narrow(self, code: Code, vectors: list[Expr], zero_point: Expr, dtype: str) -> Expr:
        shift, last = splat(zero_point, 2 * self.lanes), len(vectors) - 1
        pairs = [
            self.call("pack_to_int16", vectors[i], vectors[min(i + 1, last)]) for i in range(0, last + 1, 2)
        ]
        words = [code.let(intrinsic(str(shift.ty), "sadd.sat", pair, shift)) for pair in pairs]
        codes = code.let(self.call(f"pack_to_{dtype}", words[0], words[-1]))
        # Packs work within 128-bit blocks, which leaves groups of four codes transposed.
        order = (4 * block + i for i in range(4) for block in range(self.lanes // 4))
        return code.let(bits_as(dtype, shuffle([bits_as("int32", codes)], order)))

    def prepare_table(self, entries: np.ndarray) -> np.ndarray:
        """For shuffles: each block of 16 entries, exclusive-or the block before it in the same half."""
        if self.has_byte_permutes:
            return entries
        blocks = entries.reshape(2, 8, 16)
        return (blocks ^ np.pad(blocks, ((0, 0), (1, 0), (0, 0)))[:, :-1]).reshape(256)

    def look_up(self, table: Pointer, keys: Expr, count: int) -> Expr:
        return (
            self._by_permutes(table, keys)
            if self.has_byte_permutes
            else self._by_shuffles(table, keys, count)
        )

    def nibbles_to_floats(self, words: Expr, number: int, first: int) -> Expr:
        if self.lanes < 16:
            return super().nibbles_to_floats(words, number, first)
        values = cast("float32", tirx.Ramp(tirx.const(first, "int32"), tirx.const(1, "int32"), 16))
        return self.call("permute_floats", values, bits_as("int32", words >> like(words, 4 * number)))

    def tiles(self, code: Code) -> Tiles:
        return Amx(code)

    def _by_permutes(self, table: Pointer, keys: Expr) -> Expr:
        quarters = [(table + 64 * i).load("uint8", 64) for i in range(4)]
        low, high = (self.call("permute_two_tables", quarters[i], keys, quarters[i + 1]) for i in (0, 2))
        signed = bits_as("int8", keys)
        return table.code.let(tirx.Select(tirx.LT(signed, like(signed, 0)), high, low))

    def _by_shuffles(self, table: Pointer, keys: Expr, count: int) -> Expr:
        """A byte shuffle gives zero for a negative key. Taking 16 off the key for each block therefore
        picks from the key's own block and those before it, whose differences cancel down to the entry.

        Up to 16 keys are repeated across the register, and each copy takes other blocks.
        """
        code, span = table.code, self.width if count <= 16 else 16  # Entries that one shuffle covers.
        if span > 16:
            keys = code.let(concat([part(keys, 0, 16)] * (span // 16)))
        starts = code.let(concat([filled(start % span, "int8", 16) for start in range(0, self.width, 16)]))
        found = code.register(like(keys, 0))

        def search(half: int) -> None:
            key, step = bits_as("int8", keys ^ like(keys, half)), starts
            for start in range(half, half + 128, span):
                key = code.let(intrinsic(str(key.ty), "ssub.sat", key, step))
                entries = concat([(table + start).load("uint8", span)] * (self.width // span))
                found.set(found.value ^ self.call("shuffle_bytes", entries, key))
                step = like(key, span)

        search(0)
        with code.when(any_set(keys & like(keys, 128))):  # Seldom, for codes calibrated to 7 bits.
            search(128)
        if span == 16:
            return code.let(found.value)
        copies = [part(found.value, start, 16) for start in range(0, span, 16)]
        return widen(functools.reduce(operator.xor, copies), self.width)


AVX512_VNNI = X86("AVX-512 VNNI", 16, 32, has_byte_dot=True)
AVX512_VBMI = X86("AVX-512 VNNI", 16, 32, has_byte_dot=True, has_byte_permutes=True)
AVX512_AMX = dataclasses.replace(AVX512_VBMI, has_tiles=True)
AVX512 = X86("AVX-512", 16, 32, has_byte_dot=False)
AVX_VNNI = X86("AVX-VNNI", 8, 16, has_byte_dot=True)
AVX2 = X86("AVX2", 8, 16, has_byte_dot=False)

_AVX512 = ["avx512f", "avx512bw", "avx512vl", "avx512dq"]
_BEST_FIRST = (
    (AVX512_AMX, [*_AVX512, "avx512vnni", "avx512vbmi", "amx-tile", "amx-int8"]),
    (AVX512_VBMI, [*_AVX512, "avx512vnni", "avx512vbmi"]),
    (AVX512_VNNI, [*_AVX512, "avx512vnni"]),
    (AVX512, _AVX512),
    (AVX_VNNI, ["avx2", "fma", "avxvnni"]),
    (AVX2, ["avx2", "fma"]),
)


def best_for(target: tvm.target.Target) -> X86 | None:
    return next((isa for isa, features in _BEST_FIRST if target_has_features(features, target)), None)
