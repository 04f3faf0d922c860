"""What a model requires of the sizes of its open axes. Every call is checked."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from bridge.relay_ops import sizes
from bridge.relay_ops.sizes import Extent, OpenSizeError, Size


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
    def is_plain(self) -> bool:
        """Whether it equates sums of products of axes, with no quotient, minimum or maximum among them."""
        terms = self.violation.terms if isinstance(self.violation, Size) else ()
        return all(factor.kind == "axis" for product, _ in terms for factor in product)

    @property
    def fixed_axis(self) -> str | None:
        """The axis to which it leaves one size, if there is one."""
        names = sizes.axes_in(self.violation)
        return names.pop() if len(names) == 1 and self.is_plain else None

    def refuse_if_it_fixes(self, may_fix: Collection[str]) -> None:
        if self.fixed_axis not in (None, *may_fix):
            raise OpenSizeError(
                f"it needs {self.text}, so {self.fixed_axis!r} cannot be open; give that axis a fixed size"
            )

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
    return Condition(sizes.positive(1 - _magnitude(a - b)), f"{a} != {b}")


def all_of(parts: Sequence[Condition]) -> Condition:
    kept = [part for part in parts if part.violation != 0]
    return Condition(
        sum(_magnitude(part.violation) for part in kept), " and ".join(part.text for part in kept)
    )


def any_of(parts: Sequence[Condition]) -> Condition:
    return Condition(
        math.prod(part.violation for part in parts), " or ".join(f"({part.text})" for part in parts)
    )


def _magnitude(extent: Extent) -> Extent:
    return sizes.positive(extent) + sizes.positive(-extent)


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
