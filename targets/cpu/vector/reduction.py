"""Combine vectors into one, and a vector's lanes into a scalar."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from bridge.targets.cpu.vector.chunks import Lanes
from bridge.targets.cpu.vector.code import VectorCode
from bridge.targets.cpu.vector.expressions import filled, first_lanes, kind_of, like, part, shuffle
from bridge.targets.cpu.vector.isa import Isa, Nan
from bridge.targets.kernel.code import Expr


@dataclass(frozen=True)
class Reduction:
    kind: str
    """One of "Add", "Max" and "Min"."""
    identity: float
    nan: Nan = "either"

    def combine(self, isa: Isa, new: Expr, running: Expr) -> Expr:
        if self.kind != "Add" and kind_of(new)[0] == "float32":
            return isa.extreme(self.kind, new, running, self.nan)
        return getattr(tirx, self.kind)(new, running)

    def start(self, dtype: str, lanes: int) -> Expr:
        if dtype == "float32" or not self.identity:
            return filled(self.identity if dtype == "float32" else 0, dtype, lanes)
        limits = np.iinfo(dtype)
        return filled(int(limits.max if self.identity > 0 else limits.min), dtype, lanes)


SUM = Reduction("Add", 0.0)
MAX = Reduction("Max", -math.inf)
MIN = Reduction("Min", math.inf)
MAX_OF_NUMBERS = Reduction("Max", -math.inf, "neither")
MIN_OF_NUMBERS = Reduction("Min", math.inf, "neither")
BY_NAME = {"sum": SUM, "mean": SUM, "max": MAX, "min": MIN}


class Running:
    """A reduction of float32 chunks that is under way."""

    def __init__(self, code: VectorCode, reduction: Reduction, lanes: int, has_tail: bool) -> None:
        self.code, self.reduction, self.lanes = code, reduction, lanes
        self._combine = functools.partial(reduction.combine, code.isa)
        self._register = code.register(reduction.start("float32", lanes))
        self._pairs = [code.register(reduction.start("float32", lanes)) for _ in range(2 * has_tail)]
        """Of a tail's vectors. They make the tree that a fixed length gets, so a sum has the same bits."""

    def add(self, lanes: Lanes, vectors: list[Expr]) -> None:
        if lanes.tail:
            (vector,), (number, live) = vectors, lanes.tail
            vector = self.code.let(
                tirx.Select(first_lanes(live, self.lanes), vector, like(vector, self.reduction.identity))
            )
            for pair, is_own in zip(self._pairs, (number < 2, number >= 2), strict=True):
                pair.set(tirx.Select(is_own, self._combine(vector, pair.value), pair.value))
            return
        used = lanes.counts[-1]
        if used < self.lanes:
            blank = like(vectors[-1], self.reduction.identity)
            masked = shuffle(
                [vectors[-1], blank], (i if i < used else self.lanes + i for i in range(self.lanes))
            )
            vectors = [*vectors[:-1], self.code.let(masked)]
        while len(vectors) > 1:  # As a tree, so that only one step waits for the running value.
            vectors = [*vectors[2:], self.code.let(self._combine(*vectors[:2]))]
        self._register.set(self._combine(vectors[0], self._register.value))

    def scalar(self) -> Expr:
        value, lanes = self.code.let(self._register.value), self.lanes
        if self._pairs:
            tail = self.code.let(self._combine(*(self.code.let(pair.value) for pair in self._pairs)))
            value = self.code.let(self._combine(tail, value))
        while lanes > 1:
            lanes //= 2
            halves = [self.code.let(part(value, start, lanes)) for start in (0, lanes)]
            value = self.code.let(self._combine(*halves))
        return value
