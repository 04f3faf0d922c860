"""AArch64: plain NEON, the dot product, and i8mm's matrix multiply."""

from __future__ import annotations

import numpy as np
import tvm
from tvm.target.codegen import target_has_features

from bridge.relay_ops.dtypes import size_of
from bridge.targets.cpu.vector.expressions import (
    bits_as,
    concat,
    intrinsic,
    kind_of,
    like,
    part,
    shuffle,
    splat,
    widen,
)
from bridge.targets.cpu.vector.isa import Isa, Nan
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Code, Expr

_TWICE_AS_WIDE = {"int8": "int16x8", "int16": "int32x4"}


def _neon(result: str, instruction: str, *operands: Expr) -> Expr:
    return intrinsic(result, f"aarch64.neon.{instruction}", *operands)


class Arm(Isa):
    byte_element = "int8"
    words_per_load = 4
    folds_loads = False
    rounding_saturates = True
    has_long_multiply = True

    def dot(self, element: str, accumulator: Expr, activations: Expr, weights: Expr) -> Expr:
        if element == "uint8":
            return _neon("int32x4", "usdot", accumulator, activations, weights)
        if element == "int8" and self.has_byte_dot:  # Only the last operand can be a lane of a register.
            return _neon("int32x4", "sdot", accumulator, weights, activations)
        halves = (self.in_32_bits(self.multiply_half(activations, weights, half)) for half in (0, 1))
        return accumulator + self.add_pairs(*halves)

    def dot_temporaries(self, element: str) -> int:
        return 0 if self.has_byte_dot and element != "int16" else 2

    def matrix_dot(self, element: str, accumulator: Expr, activations: Expr, weights: Expr) -> Expr:
        return _neon("int32x4", "smmla" if element == "int8" else "usmmla", accumulator, activations, weights)

    def multiply_long(self, a: Expr, b: Expr) -> Expr:
        return _neon(_TWICE_AS_WIDE[kind_of(a)[0]], "smull", a, b)

    def multiply_half(self, a: Expr, b: Expr, half: int) -> Expr:
        count = kind_of(a)[1] // 2
        return self.multiply_long(part(a, half * count, count), part(b, half * count, count))

    def in_32_bits(self, products: Expr) -> Expr:
        """Neighbouring int16 are added. One instruction does that and adds the result to an accumulator."""
        return _neon("int32x4", "saddlp", products) if kind_of(products)[0] == "int16" else products

    def add_pairs(self, first: Expr, second: Expr) -> Expr:
        """The sums of neighbouring lanes in one register, and then in another."""
        return _neon("int32x4", "addp", first, second)

    def extreme(self, kind: str, first: Expr, second: Expr, nan: Nan) -> Expr:
        return intrinsic(str(first.ty), kind.lower() + ("num" if nan == "neither" else "imum"), first, second)

    def spread_word(self, start: Pointer, dtype: str, word: int, count: int) -> Expr:
        """The multiplies can take any lane of a register, so one load serves four words."""
        first = word - word % self.words_per_load
        if (loaded := min(count - first, self.words_per_load)) == 1:
            return super().spread_word(start, dtype, word, count)
        words = widen((start + 4 * first).load(dtype, loaded), self.lanes)
        return shuffle([words], [word - first] * self.lanes)

    def round_to_int32(self, floats: Expr) -> Expr:
        return _neon("int32x4", "fcvtns", floats)

    def narrow(self, code: Code, vectors: list[Expr], zero_point: Expr, dtype: str) -> Expr:
        def saturated(instruction: str, to: str, sources: list[Expr]) -> Expr:
            halves = [_neon(f"{to}x{8 // size_of(to)}", instruction, each) for each in sources]
            return code.let(concat([halves[0], halves[-1]]))

        words = [saturated("sqxtn", "int16", vectors[i : i + 2]) for i in range(0, len(vectors), 2)]
        shifted = [intrinsic("int16x8", "sadd.sat", each, splat(zero_point, 8)) for each in words]
        return saturated("sqxtn" if dtype == "int8" else "sqxtun", dtype, shifted)

    def prepare_table(self, entries: np.ndarray) -> np.ndarray:
        return entries

    def look_up(self, table: Pointer, keys: Expr, count: int) -> Expr:
        """Four registers hold a quarter of the table. A key outside it leaves its byte as it was."""
        found = list[Expr]()
        for start in range(0, 256, 64):
            quarter = [(table + (start + at)).load("uint8", 16) for at in range(0, 64, 16)]
            looked_up = _neon(
                "uint8x16", "tbx4" if found else "tbl4", *found, *quarter, keys ^ like(keys, start)
            )
            found = [table.code.let(bits_as("uint8", looked_up))]
        return found[0]


NEON = Arm("NEON", 4, 32, has_byte_dot=False)
DOT_PRODUCT = Arm("NEON with dot product", 4, 32, has_byte_dot=True)
I8MM = Arm("NEON with i8mm", 4, 32, has_byte_dot=True, has_matrix_dot=True)

_BEST_FIRST = ((I8MM, ["neon", "dotprod", "i8mm"]), (DOT_PRODUCT, ["neon", "dotprod"]), (NEON, ["neon"]))


def best_for(target: tvm.target.Target) -> Arm | None:
    return next((isa for isa, features in _BEST_FIRST if target_has_features(features, target)), None)
