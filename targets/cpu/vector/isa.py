"""What the CPU kernels need of an instruction set, by meaning. `targets.cpu.isa` has the instruction sets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.targets.cpu.vector.expressions import bits_as, cast, fenced, fma, like, splat
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Code, Expr

Nan = Literal["second", "either", "neither"]
"""Which of two floats may be NaN, and then gives NaN. With "neither", the first may be, and is passed over."""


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
    has_tiles: bool = False
    """Whether it has `Tiles`."""
    has_matrix_dot: bool = False
    """Whether it has `matrix_dot`, and a `dot` on bytes for activations of either sign."""

    byte_element: ClassVar[str] = "uint8"
    """The activations that its `dot` on bytes takes."""
    words_per_load: ClassVar[int] = 1
    """How many words of a row `spread_word` reads at once."""
    folds_loads: ClassVar[bool] = True
    """Whether a multiply can take an operand from memory."""
    rounding_saturates: ClassVar[bool] = False
    """Whether `round_to_int32` takes any float: NaN gives 0, and a value above the range its largest."""
    has_long_multiply: ClassVar[bool] = False
    """Whether it has `multiply_long` in place of a dot on 16 bits. Those are then no faster than floats."""

    @property
    def width(self) -> int:
        """Bytes in a register, and so the elements that elementwise code takes at a time."""
        return 4 * self.lanes

    @property
    def has_exact_bytes(self) -> bool:
        """Whether its `dot` on bytes never saturates."""
        return self.has_byte_dot or self.has_long_multiply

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

    def extreme(self, kind: str, first: Expr, second: Expr, nan: Nan) -> Expr:
        """The "Max" or the "Min" of two floats. Of two zeros it may be either."""
        chosen = getattr(tirx, kind)(first, second)  # LLVM's gives the second if either is NaN.
        return tirx.Select(tirx.isnan(first), first, chosen) if nan == "either" else chosen

    def spread_word(self, start: Pointer, dtype: str, word: int, count: int) -> Expr:
        """One of the `count` words at `start`, in every lane."""
        return splat((start + 4 * word).load(dtype), self.lanes)

    def nibbles_to_floats(self, words: Expr, number: int, first: int) -> Expr:
        """One nibble of each uint32, plus `first`.

        The mask that picks the nibble also gives it the exponent at which it counts whole numbers.
        """
        upper, shift = divmod(4 * number, 16)
        filled_exponent = fenced((words >> like(words, 16) if upper else words) | like(words, 0xFF << 23))
        biased = bits_as("float32", filled_exponent & like(words, (150 - shift) << 23 | 15 << shift))
        return biased - like(biased, 2.0 ** (23 - shift) - first)

    def widen_floats(self, bits: Expr, dtype: str) -> Expr:
        """Finite 16-bit floats, from their bits."""
        wide = cast("uint32", bits)
        if dtype == "bfloat16":
            return bits_as("float32", wide << like(wide, 16))
        return cast("float32", bits_as(dtype, bits))

    def tiles(self, code: Code) -> Tiles:
        raise NotImplementedError

    def matrix_dot(self, element: str, accumulator: Expr, activations: Expr, weights: Expr) -> Expr:
        """Each operand is two runs of eight bytes. Lane 2i + j gains the dot product of run i and run j."""
        raise NotImplementedError

    def multiply_long(self, a: Expr, b: Expr) -> Expr:
        """Half a register each of int8 or of int16, to products twice as wide. Adding those costs nothing more."""
        raise NotImplementedError


class Tiles(ABC):
    """Eight registers that each hold a matrix: up to 16 rows of one vector."""

    ROWS = 16

    @abstractmethod
    def configuration(self, rows: Sequence[int]) -> np.ndarray:
        """The bytes that give each tile its number of rows."""

    @abstractmethod
    def configured(self, configuration: Pointer) -> AbstractContextManager[None]:
        """Around all of one thread's use of them."""

    @abstractmethod
    def load(self, tile: int, source: Pointer, pitch: int) -> None: ...

    @abstractmethod
    def store(self, tile: int, target: Pointer, pitch: int) -> None: ...

    @abstractmethod
    def multiply(self, accumulators: int, activations: int, weights: int) -> None:
        """Word k of each row of unsigned activations takes the `Dot` on bytes with row k of the weights."""


@dataclass(frozen=True)
class Dot:
    """A multiply-add on 32-bit words: each lane of the accumulator gains the dot product of a word of each operand.

    "uint8" and "int8" take such activations and signed weights as they are, and leave zero points to the caller.
    "int16" takes codes less their zero points, and is exact on every CPU. "int32" takes one int16 for each lane,
    and needs `multiply_long`.
    """

    isa: Isa
    element: str
    pairs_words: bool = False
    """Whether the weights are packed for `matrix_dot`."""
    has_unsigned_weights: bool = False
    """Whether they are the "uint8", and the activations signed."""

    @property
    def takes_bytes(self) -> bool:
        return self.element_size == 1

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
        if self.element == "int32":
            return accumulator + self.isa.multiply_long(activations, weights)
        if self.has_unsigned_weights:
            activations, weights = weights, activations
        lhs, rhs = bits_as(self.element, activations), bits_as(self.element, weights)
        if self.element == "float32":
            return fma(lhs, rhs, accumulator)
        return self.isa.dot(self.element, accumulator, lhs, rhs)
