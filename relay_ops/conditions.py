"""What a model requires of the sizes of its open axes. Every call is checked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from bridge.relay_ops import sizes
from bridge.relay_ops.sizes import Extent, Size


class Condition(NamedTuple):
    violation: Extent
    """It is 0 on a call that meets the condition."""
    text: str
    """As in "tokens <= 512"."""
    reason: str = ""
    """Who asks for it, as in "layer 'pool'"."""

    def holds_at(self, values: Mapping[str, int]) -> bool:
        return bool(sizes.substitute(self.violation, values) == 0)

    @property
    def fixed_axis(self) -> str | None:
        """The axis to which it leaves one size, if there is one."""
        names = sizes.axes_in(self.violation)
        if len(names) != 1:
            return None
        (name,) = names
        factors = (factor for product, _ in self.violation.terms for factor in product)
        return name if all(factor.kind == "axis" for factor in factors) else None

    def to_json(self) -> list[Any]:
        return [sizes.to_json(self.violation), self.text, self.reason]

    @staticmethod
    def from_json(value: list[Any]) -> Condition:
        return Condition(sizes.from_json(value[0]), *value[1:])


def at_least(a: Extent, b: Extent) -> Condition:
    gap = a - b
    if not isinstance(gap, Size):
        return Condition(max(-gap, 0), f"{a} >= {b}")
    if (solved := _without_division(gap)) is not None:
        return at_least(solved, 0)
    larger, smaller = _sides(gap)
    text = f"{larger} >= {smaller}" if sizes.is_open(larger) else f"{smaller} <= {larger}"
    return Condition(sizes.positive(-gap), text)


def equal(a: Extent, b: Extent) -> Condition:
    gap = a - b
    if not isinstance(gap, Size):
        return Condition(gap, f"{a} == {b}")
    for factor in (factor for product, _ in gap.terms for factor in product):
        part = factor.parts[0]
        if factor.kind == "positive" and _is_multiple(gap, sizes.positive(part)):
            return at_least(0, part)
        if factor.kind == "positive" and _is_multiple(gap, sizes.positive(-part)):
            return at_least(part, 0)
        if factor.kind == "//" and _is_multiple(gap, rest := part % factor.parts[1]):
            return Condition(rest, f"{part} is a multiple of {factor.parts[1]}")
    return Condition(gap if gap.terms[0][1] > 0 else -gap, "{} == {}".format(*_sides(gap)))


def unequal(a: Extent, b: Extent) -> Condition:
    distance = sizes.positive(a - b) + sizes.positive(b - a)
    return Condition(sizes.positive(1 - distance), f"{a} != {b}")


def _is_multiple(extent: Extent, unit: Extent) -> bool:
    return sizes.divides(unit, extent) and not sizes.is_open(extent // unit)


def _sides(gap: Size) -> tuple[Extent, Extent]:
    """Two sums with no minus sign, whose difference is the gap."""
    larger = sum(Size((term,)) if term[0] else term[1] for term in gap.terms if term[1] > 0)
    return larger, larger - gap


def _without_division(gap: Size) -> Extent | None:
    """For a quotient plus a number, something simpler that is negative on the same calls."""
    (factors, count), *rest = gap.terms
    if len(factors) > 1 or factors[0].kind != "//" or abs(count) != 1 or any(product for product, _ in rest):
        return None
    (part, divisor), offset = factors[0].parts, sum(number for _, number in rest)
    if sizes.is_open(divisor):
        return None
    return part + offset * divisor if count > 0 else (offset + 1) * divisor - 1 - part
