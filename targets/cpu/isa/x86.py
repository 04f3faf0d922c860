"""An x86 instruction set, as the kernels see it: a vector width, some registers, and dot products."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import tvm
from tvm.target.codegen import target_has_features

from bridge.targets.cpu.vector.expressions import bits_as, fenced, filled, fma, intrinsic
from bridge.targets.kernel.code import Expr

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
    "permute_two_tables": ("avx512.vpermi2var.qi.512", "", "uint8"),
}


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int
    """32-bit lanes in a register."""
    registers: int
    vnni: bool
    byte_permutes: bool = False

    @property
    def width(self) -> int:
        """Bytes in a register, and so the elements that elementwise code takes at a time."""
        return 4 * self.lanes

    def call(self, instruction: str, *operands: Expr) -> Expr:
        wide, narrow, dtype = _INSTRUCTIONS[instruction]
        result = f"{dtype}x{self.width // np.dtype(dtype).itemsize}"
        return intrinsic(result, f"x86.{wide if self.lanes == 16 else narrow}", *operands)


AVX512_VNNI = Isa("AVX-512 VNNI", 16, 32, vnni=True)
AVX512_VBMI = Isa("AVX-512 VNNI", 16, 32, vnni=True, byte_permutes=True)
AVX512 = Isa("AVX-512", 16, 32, vnni=False)
AVX_VNNI = Isa("AVX-VNNI", 8, 16, vnni=True)
AVX2 = Isa("AVX2", 8, 16, vnni=False)

_AVX512 = ["avx512f", "avx512bw", "avx512vl", "avx512dq"]
_BEST_FIRST = (
    (AVX512_VBMI, [*_AVX512, "avx512vnni", "avx512vbmi"]),
    (AVX512_VNNI, [*_AVX512, "avx512vnni"]),
    (AVX512, _AVX512),
    (AVX_VNNI, ["avx2", "fma", "avxvnni"]),
    (AVX2, ["avx2", "fma"]),
)


def isa_of(target: tvm.target.Target) -> Isa | None:
    triple = str(target.attrs.get("mtriple", tvm.target.codegen.llvm_get_system_triple()))
    if target.kind.name != "llvm" or not triple.startswith("x86_64"):
        return None
    return next((isa for isa, features in _BEST_FIRST if target_has_features(features, target)), None)


@dataclass(frozen=True)
class Dot:
    """A multiply-add on 32-bit words: each lane gains the dot product of one word of either operand.

    "uint8" takes unsigned activations and signed weights as they are, and leaves zero points to the caller.
    Without VNNI it is exact only for the activations that `excess` gives it.
    "int16" takes codes less their zero points, and is exact on every CPU.
    """

    isa: Isa
    element: str

    @property
    def element_size(self) -> int:
        return np.dtype(self.element).itemsize

    @property
    def depth(self) -> int:
        """Elements in a word."""
        return 4 // self.element_size

    @property
    def total(self) -> str:
        return "float32" if self.element == "float32" else "int32"

    @property
    def spare_registers(self) -> int:
        """Registers that it needs besides its operands."""
        return 0 if self.isa.vnni else {"uint8": 2, "int16": 1}.get(self.element, 0)

    @property
    def can_saturate(self) -> bool:
        return self.element == "uint8" and not self.isa.vnni

    def accumulate(self, total: Expr, activations: Expr, weights: Expr) -> Expr:
        operands = [bits_as(self.element, each) for each in (activations, weights)]
        if self.element == "float32":
            return fma(operands[0], operands[1], total)
        if self.can_saturate:
            operands = [
                self.isa.call("multiply_byte_pairs", *operands),
                filled(1, "int16", 2 * self.isa.lanes),
            ]
        elif self.element == "uint8":
            return self.isa.call("dot_bytes", total, *operands)
        if self.isa.vnni:
            return self.isa.call("dot_words", total, *operands)
        return fenced(total + self.isa.call("multiply_word_pairs", *operands))
