"""The steps by which a library computes, from the sizes of a call's open axes, all that depends on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bridge.relay_ops import sizes
from bridge.relay_ops.sizes import Extent


@dataclass(frozen=True)
class Slot:
    """One of the values."""

    program: Program
    number: int

    def __add__(self, other: Slot) -> Slot:
        return self.program.apply("sum", self, other)

    def __mul__(self, other: Slot) -> Slot:
        return self.program.apply("product", self, other)


class Program:
    """A list of the `Step`s of runtime/c/library/library.h. The first values are the axes' sizes."""

    def __init__(self, axes: Sequence[str]) -> None:
        self._axes = {name: Slot(self, number) for number, name in enumerate(axes)}
        self._steps: dict[tuple[str, int, int], Slot] = {}
        self._known: dict[Extent, Slot] = {}

    @property
    def steps(self) -> list[str]:
        return [f"{{{kind.upper()}, {a}, {b}}}" for kind, a, b in self._steps]

    def apply(self, kind: str, a: Slot, b: Slot) -> Slot:
        return self._step(kind, a.number, b.number)

    def slot(self, extent: Extent) -> Slot:
        if extent not in self._known:
            self._known[extent] = sizes.interpret(
                extent,
                self._axes.__getitem__,
                lambda a, b: self.apply("quotient", a, b),
                lambda part: self.apply("larger", part, self.slot(0)),
                lambda number: self._step("number", number, 0),
            )
        return self._known[extent]

    def reference(self, value: Extent | Slot) -> int:
        """For a table: a fixed number as it is, and any other as the complement of its slot's."""
        if isinstance(value, Slot):
            return ~value.number
        return ~self.slot(value).number if sizes.is_open(value) else int(value)

    def _step(self, kind: str, a: int, b: int) -> Slot:
        return self._steps.setdefault((kind, a, b), Slot(self, len(self._axes) + len(self._steps)))
