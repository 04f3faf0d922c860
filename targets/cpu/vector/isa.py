"""What the CPU kernels need of an instruction set, by meaning. `targets.cpu.isa` has the instruction sets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bridge.relay_ops.dtypes import size_of
from bridge.targets.cpu.vector.expressions import bits_as, fma
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Code, Expr


@dataclass(frozen=True)
class Isa(ABC):
    name: str
    lanes: int
    """32-bit lanes in a register."""
    registers: int
    has_byte_dot: bool
    """Whether one instruction adds four exact products of bytes to a lane."""
    has_byte_permutes: bool = False
    """Whether byte lookups are so cheap that four of them beat a gather of floats."""

    @property
    def width(self) -> int:
        """Bytes in a register, and so the elements that elementwise code takes at a time."""
        return 4 * self.lanes

    @abstractmethod
    def dot(self, element: str, accumulator: Expr, activations: Expr, weights: Expr) -> Expr:
        """The integer forms of `Dot`."""

    @abstractmethod
    def dot_temporaries(self, element: str) -> int:
        """The registers that `dot` needs besides its operands."""

    @abstractmethod
    def round_to_int32(self, floats: Expr) -> Expr:
        """To nearest, ties to even. A value below the range of int32 gives its least; none may be above it."""

    @abstractmethod
    def narrow(self, code: Code, vectors: list[Expr], zero_point: Expr, dtype: str) -> Expr:
        """Up to four vectors of int32, plus an int16 scalar, saturated to one register of 8-bit codes."""

    @abstractmethod
    def prepare_table(self, entries: np.ndarray) -> np.ndarray:
        """256 bytes in the form that `look_up` reads."""

    @abstractmethod
    def look_up(self, table: Pointer, keys: Expr, count: int) -> Expr:
        """The entries for the first `count` bytes of a register."""


@dataclass(frozen=True)
class Dot:
    """A multiply-add on 32-bit words: each lane of the accumulator gains the dot product of a word of each operand.

    "uint8" takes unsigned activations and signed weights as they are, and leaves zero points to the caller.
    "int16" takes codes less their zero points, and is exact on every CPU.
    """

    isa: Isa
    element: str

    @property
    def element_size(self) -> int:
        return size_of(self.element)

    @property
    def k_step(self) -> int:
        """Elements in a word."""
        return 4 // self.element_size

    @property
    def accumulator(self) -> str:
        return "float32" if self.element == "float32" else "int32"

    @property
    def temporaries(self) -> int:
        return 0 if self.element == "float32" else self.isa.dot_temporaries(self.element)

    def accumulate(self, accumulator: Expr, activations: Expr, weights: Expr) -> Expr:
        lhs, rhs = bits_as(self.element, activations), bits_as(self.element, weights)
        if self.element == "float32":
            return fma(lhs, rhs, accumulator)
        return self.isa.dot(self.element, accumulator, lhs, rhs)
