"""Up to one register of bytes' worth of neighbouring elements, in whichever form is at hand.

Codes are cheapest to store, clamp and look up as packed bytes, and to do arithmetic on as 32-bit lanes.
A chunk converts only when asked, so that a chain of ops pays for no form that it does not use.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.targets.cpu.vector.code import VectorCode
from bridge.targets.cpu.vector.expressions import (
    bits_as,
    cast,
    concat,
    intrinsic,
    like,
    part,
    splat,
    widen,
)
from bridge.targets.cpu.vector.isa import Isa
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Expr, ceil_div
from bridge.targets.kernel.writer import Tail


@dataclass(frozen=True)
class Lanes:
    """What all chunks at one position have in common."""

    code: VectorCode
    isa: Isa
    count: int
    tail: Tail | None = None

    @property
    def live(self) -> Expr | None:
        return self.tail and self.tail.live

    @property
    def counts(self) -> list[int]:
        """How many lanes of each vector are in use."""
        lanes = self.isa.lanes
        return [min(lanes, self.count - i * lanes) for i in range(ceil_div(self.count, lanes))]

    def map(self, function: Callable[..., Expr], *operands: list[Expr]) -> list[Expr]:
        return [self.code.let(function(*vectors)) for vectors in zip(*operands, strict=True)]

    def at_once(self, function: Callable[[VectorCode, Expr], Expr], vectors: list[Expr]) -> list[Expr]:
        result = self.code.let(function(self.code, self.code.let(concat(vectors))))
        return [self.code.let(part(result, i * self.isa.lanes, self.isa.lanes)) for i in range(len(vectors))]


class Chunk:
    centers_to_negative_zero = False
    """Whether `centered` may give -0.0 for the zero point."""
    bound = math.inf
    """On the magnitude of floats, as `Step.bound` has it, but through all the ops before."""
    least = 0.0
    """A lower bound on it, for dividing by constants."""
    with_nans: list[Expr] | None = None
    """Its vectors before their NaNs were made zeros, if they were."""

    def __init__(self, lanes: Lanes, dtype: str) -> None:
        self.lanes, self.dtype = lanes, dtype
        self.code, self.isa = lanes.code, lanes.isa

    def vectors(self) -> list[Expr]:
        """In the chunk's own dtype, with as many lanes each as a register has 32-bit ones."""
        raise NotImplementedError

    def ints(self) -> list[Expr]:
        return self.lanes.map(lambda vector: cast("int32", vector), self.vectors())

    def packed(self) -> Expr:
        """8-bit codes, in one register."""
        return self.code.let(widen(concat(self.vectors()), self.isa.width))

    def centered(self, zero_point: "Chunk", known: np.ndarray | None) -> list[Expr]:
        """Codes less a zero point, as floats. `known` is the zero point's value."""
        if known is not None and not known.any() and self.dtype == "int32":
            return self.lanes.map(lambda code: cast("float32", code), self.ints())
        return self.lanes.map(lambda code, zero: cast("float32", code - zero), self.ints(), zero_point.ints())

    def store(self, place: Pointer) -> None:
        if self.dtype in BYTE_DTYPES:
            place.store(part(self.packed(), 0, self.lanes.count), self.lanes.live)
            return
        for number, (vector, count) in enumerate(zip(self.vectors(), self.lanes.counts, strict=True)):
            (place + number * self.isa.lanes * size_of(self.dtype)).store(
                part(vector, 0, count), self.lanes.live
            )


class Vectors(Chunk):
    def __init__(self, lanes: Lanes, dtype: str, vectors: list[Expr]) -> None:
        super().__init__(lanes, dtype)
        self._vectors = vectors

    def vectors(self) -> list[Expr]:
        return self._vectors


class Packed(Chunk):
    def __init__(self, lanes: Lanes, dtype: str, register: Expr) -> None:
        super().__init__(lanes, dtype)
        self._register = lanes.code.let(bits_as(dtype, register))

    def packed(self) -> Expr:
        return self._register

    def vectors(self) -> list[Expr]:
        lanes = self.isa.lanes
        return [part(self._register, number * lanes, lanes) for number in range(len(self.lanes.counts))]


class Words(Chunk):
    """int16, from int32 lanes, which saturate."""

    def __init__(self, lanes: Lanes, ints: list[Expr]) -> None:
        super().__init__(lanes, "int16")
        self._ints = ints

    def _narrow(self, ints: Expr) -> Expr:
        return self.code.let(cast("int16", tirx.Max(tirx.Min(ints, like(ints, 32767)), like(ints, -32768))))

    def vectors(self) -> list[Expr]:
        return list(map(self._narrow, self._ints))

    def store(self, place: Pointer) -> None:
        place.store(
            part(self._narrow(self.code.let(concat(self._ints))), 0, self.lanes.count), self.lanes.live
        )


class Uniform(Chunk):
    """One value in every lane."""

    def __init__(self, lanes: Lanes, dtype: str, scalar: Expr) -> None:
        super().__init__(lanes, dtype)
        self.scalar = scalar

    def vectors(self) -> list[Expr]:
        return [splat(self.scalar, self.isa.lanes)] * len(self.lanes.counts)


class Stored(Chunk):
    """Elements in memory. `read(start, count)` loads some, and may give more."""

    def __init__(self, lanes: Lanes, dtype: str, read: Callable[[int, int], Expr]) -> None:
        super().__init__(lanes, dtype)
        self._read = read

    def vectors(self) -> list[Expr]:
        lanes = self.isa.lanes
        pieces = [self._read(number * lanes, count) for number, count in enumerate(self.lanes.counts)]
        return self.lanes.map(lambda piece: widen(piece, lanes), pieces)

    def packed(self) -> Expr:
        return self.code.let(widen(self._read(0, self.lanes.count), self.isa.width))


@dataclass(frozen=True)
class CodeRange:
    """The zero point and the bounds measured from it, as floats; and what is known of them when compiling."""

    zero: Chunk
    low: Chunk
    high: Chunk
    known_zero: np.ndarray | None
    codes: tuple[int, int]


class Rounded(Chunk):
    """The codes clip(rint(steps) + zero point), not yet computed. No step is NaN."""

    centers_to_negative_zero = True

    def __init__(self, lanes: Lanes, dtype: str, steps: Chunk, bounds: CodeRange, fits_int32: bool) -> None:
        super().__init__(lanes, dtype)
        self.steps, self.bounds, self.fits_int32 = steps.vectors(), bounds, fits_int32
        self._unguarded = steps.with_nans or self.steps

    def _clipped(self) -> list[Expr]:
        low, high = self.bounds.low.vectors(), self.bounds.high.vectors()
        extreme = functools.partial(self.isa.extreme, nan="neither")
        return self.lanes.map(lambda x, a, b: extreme("Min", extreme("Max", x, a), b), self.steps, low, high)

    def ints(self) -> list[Expr]:
        return self.lanes.map(
            lambda x, zero: self.isa.round_to_int32(x) + zero, self._clipped(), self.bounds.zero.ints()
        )

    def vectors(self) -> list[Expr]:
        return self.lanes.map(lambda vector: cast(self.dtype, vector), self.ints())

    def centered(self, zero_point: Chunk, known: np.ndarray | None) -> list[Expr]:
        own = self.bounds.known_zero
        if known is None or own is None or own.size > 1 or (known != own).any():
            return super().centered(zero_point, known)
        return self.lanes.map(lambda x: intrinsic(str(x.ty), "rint", x), self._clipped())

    def packed(self) -> Expr:
        """A saturating narrow does the clipping, on four vectors at once."""
        zero, isa = self.bounds.zero, self.isa
        if not isinstance(zero, Uniform):
            return isa.narrow(self.code, self.ints(), tirx.const(0, "int16"), self.dtype)
        steps = self._unguarded if isa.rounding_saturates else self.steps
        if not (self.fits_int32 or isa.rounding_saturates):
            steps = self.lanes.map(tirx.Min, steps, self.bounds.high.vectors())
        ints = self.lanes.map(isa.round_to_int32, steps)
        codes, limits = (
            isa.narrow(self.code, ints, cast("int16", zero.scalar), self.dtype),
            np.iinfo(self.dtype),
        )
        for clip, bound, code, limit in (
            (tirx.Max, self.bounds.low, self.bounds.codes[0], limits.min),
            (tirx.Min, self.bounds.high, self.bounds.codes[1], limits.max),
        ):
            if code != limit:
                assert isinstance(bound, Uniform)
                end = cast(self.dtype, cast("int32", bound.scalar + zero.scalar))
                codes = self.code.let(clip(codes, splat(end, isa.width)))
        return codes
