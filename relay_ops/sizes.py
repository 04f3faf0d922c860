"""Extents that are known only on a call: polynomials, in one normal form, in the sizes of the inputs' open axes.

Arithmetic gives a plain int wherever it can, so code that meets no open axis meets no `Size`. Two sizes are
`==` if they are equal on every call. Whatever would fix a size, such as `int` or a comparison that depends on the
call, raises `OpenSizeError`.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, NoReturn, TypeAlias

import tvm
import tvm_ffi
from tvm import tirx

from bridge.relay_ops.errors import UnsupportedModelError

Extent: TypeAlias = Any
"""An int or a `Size`."""
Shape: TypeAlias = tuple[Extent, ...]

_TYPICAL = 256
"""What rules about speed take an open axis to be."""
SPELLING: ContextVar[Callable[[Size], tirx.Expr] | None] = ContextVar("spelling", default=None)
"""What a size is in TIR, where that is not its formula in int64."""


class OpenSizeError(UnsupportedModelError):
    """Something needs the value of a size that is open."""


class Factor(NamedTuple):
    """An "axis" by its name, a quotient "//" of two extents, or the "positive" part of one. None is negative."""

    kind: str
    parts: tuple[Any, ...]

    def __str__(self) -> str:
        if self.kind == "//":
            return "({} // {})".format(*(f"({part})" if _is_compound(part) else part for part in self.parts))
        return self.parts[0] if self.kind == "axis" else f"max({self.parts[0]}, 0)"


_Monomial = tuple[Factor, ...]
_Terms = Iterable[tuple[_Monomial, int]]


def _arithmetic(on_sizes: Callable[[Any, Any], Extent], on_tir: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator and its reflection. With a TIR expression they give one."""

    on_sizes = functools.lru_cache(2**12)(on_sizes)

    def apply(a: Any, b: Any) -> Any:
        if type(a) in (Size, int) and type(b) in (Size, int):
            return on_sizes(a, b)
        if isinstance(a, tvm.ir.Expr) or isinstance(b, tvm.ir.Expr):
            return on_tir(*(each.asobject() if type(each) is Size else each for each in (a, b)))
        if all(isinstance(each, Size | Integral) for each in (a, b)):
            return on_sizes(*(each if isinstance(each, Size) else int(each) for each in (a, b)))
        (a if isinstance(a, Size) else b).refuse()

    return apply, lambda b, a: apply(a, b)


@dataclass(frozen=True, repr=False)
class Size(tvm_ffi.ObjectConvertible):
    terms: tuple[tuple[_Monomial, int], ...]
    """Products of factors, each with its coefficient. The highest degree comes first."""

    __add__, __radd__ = _arithmetic(lambda a, b: _sum([*_terms(a), *_terms(b)]), operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: a + -1 * b, operator.sub)
    __mul__, __rmul__ = _arithmetic(
        lambda a, b: _sum((m + n, c * d) for m, c in _terms(a) for n, d in _terms(b)), operator.mul
    )
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: _floor_divide(a, b), operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b, operator.mod)

    def __neg__(self) -> Extent:
        return -1 * self

    def __ge__(self, other: Any) -> Any:
        if isinstance(other, tvm.ir.Expr):
            return self.asobject() >= other
        if is_at_least(self, other) or is_at_least(other, self + 1):
            return is_at_least(self, other)
        (self - other).refuse()

    def __gt__(self, other: Any) -> Any:
        return self >= other + 1

    def __lt__(self, other: Any) -> Any:
        return self.asobject() < other if isinstance(other, tvm.ir.Expr) else not self >= other

    def __le__(self, other: Any) -> Any:
        return self < other + 1

    def refuse(self, *_: object) -> NoReturn:
        names = " and ".join(map(repr, sorted(axes_in(self))))
        raise OpenSizeError(f"it needs a fixed size where {names} is open; give that axis one")

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = refuse

    def asobject(self) -> tirx.Expr:
        return (SPELLING.get() or to_tir)(self)

    def __str__(self) -> str:
        text = ""
        for factors, count in sorted(self.terms, key=lambda term: term[1] < 0):
            product = "*".join([str(abs(count))] * (abs(count) != 1 or not factors) + list(map(str, factors)))
            text += f" {'-' if count < 0 else '+'} {product}"
        return text.removeprefix(" + ").strip()

    def __repr__(self) -> str:
        return repr(str(self))


@functools.lru_cache(2**12)
def axis(name: str) -> Size:
    return _single(Factor("axis", (name,)))


def is_open(*extents: Extent) -> bool:
    return Size in map(type, extents)


def axes_in(*extents: Extent) -> set[str]:
    factors = (factor for extent in extents for product, _ in _terms(extent) for factor in product)
    return {
        name for each in factors for name in (each.parts if each.kind == "axis" else axes_in(*each.parts))
    }


def interpret(
    extent: Extent,
    of_axis: Callable[[str], Any],
    quotient: Callable[[Any, Any], Any],
    positive_part: Callable[[Any], Any],
    number: Callable[[int], Any] = int,
) -> Any:
    """The extent in another arithmetic, whose values can be added and multiplied."""

    def of_factor(factor: Factor) -> Any:
        if factor.kind == "axis":
            return of_axis(*factor.parts)
        parts = (interpret(part, of_axis, quotient, positive_part, number) for part in factor.parts)
        return quotient(*parts) if factor.kind == "//" else positive_part(*parts)

    products = [
        functools.reduce(
            operator.mul, [*map(of_factor, factors), *[number(count)] * (count != 1 or not factors)]
        )
        for factors, count in _terms(extent)
    ]
    return functools.reduce(operator.add, products) if products else number(0)


def substitute(extent: Extent, values: Mapping[str, Extent]) -> Extent:
    """Only an empty tensor divides by zero, and the result is then zero."""
    if type(extent) is int:
        return extent
    return interpret(extent, lambda name: values.get(name, axis(name)), lambda a, b: b and a // b, positive)


def typical(extent: Extent) -> int:
    """For choices on which only speed depends."""
    return _typical(extent) if type(extent) is Size else extent


@functools.lru_cache(2**12)
def _typical(size: Size) -> int:
    return max(substitute(size, dict.fromkeys(axes_in(size), _TYPICAL)), 1)


def positive(extent: Extent) -> Extent:
    """max(extent, 0). With one choice of sign, every minimum and maximum has one spelling."""
    if is_at_least(extent, 0) or is_at_least(0, extent):
        return extent if is_at_least(extent, 0) else 0
    if extent.terms[0][1] < 0:
        return extent + positive(-extent)
    scale = math.gcd(*(count for _, count in extent.terms))
    return scale * _single(Factor("positive", (extent // scale,)))


def maximum(a: Extent, b: Extent) -> Extent:
    return b + positive(a - b)


def minimum(a: Extent, b: Extent) -> Extent:
    return a - positive(a - b)


def is_at_least(a: Extent, b: Extent) -> bool:
    """Whether a >= b is known to hold on every call."""
    gap = a - b
    negative = [(factors, count) for factors, count in _terms(gap) if count < 0]
    for factors, count in negative:
        if len(factors) == 1 and factors[0].kind != "axis":
            part, rest = factors[0].parts[0], gap - count * _single(factors[0])
            if factors[0].kind == "positive":
                return is_at_least(rest, 0) and is_at_least(rest + count * part, 0)
            divisor = factors[0].parts[1]
            return isinstance(divisor, int) and is_at_least(rest * divisor + count * part, 1 - divisor)
    return not negative


def divides(divisor: Extent, extent: Extent) -> bool:
    """On every call."""
    return divisor != 0 and _exact_quotient(extent, divisor) is not None


def gcd(*extents: Extent) -> Extent:
    """A common divisor: the greatest, if one of them is it or if it is a single product."""
    if not is_open(*extents):
        return math.gcd(*extents)
    if found := next((one for one in extents if all(divides(one, other) for other in extents)), None):
        return found
    terms = [term for extent in extents for term in _terms(extent)]
    shared = functools.reduce(operator.and_, (collections.Counter(factors) for factors, _ in terms))
    return _sum([(tuple(shared.elements()), math.gcd(*(count for _, count in terms)))])


def broadcast_shapes(*shapes: Sequence[Extent]) -> Shape:
    """As NumPy's. An open extent matches only itself and 1."""
    rank, result = max(map(len, shapes), default=0), []
    for extents in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        if len(others := set(extents) - {1}) > 1:
            raise ValueError(
                f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
            )
        result.append(others.pop() if others else 1)
    return tuple(result)


@functools.cache
def variable(name: str) -> tirx.Var:
    """TIR tells variables apart by identity, so each name has one."""
    return tirx.Var(name, "int64")


_OPERATIONS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": minimum,
    "Max": maximum,
}


def from_tir(expr: tirx.Expr) -> Extent:
    if isinstance(expr, tirx.IntImm):
        return int(expr.value)
    if isinstance(expr, tirx.Var):
        return axis(str(expr.name))
    if (operation := _OPERATIONS.get(type(expr).__name__)) is None:
        raise OpenSizeError(
            "its result's shape is not plain arithmetic on the open axes; give them fixed sizes"
        )
    return operation(from_tir(expr.a), from_tir(expr.b))


@functools.lru_cache(2**12)
def to_tir(size: Size) -> tirx.Expr:
    number = functools.partial(tirx.IntImm, "int64")
    return interpret(size, variable, tirx.FloorDiv, lambda part: tirx.Max(part, number(0)), number)


def to_json(extent: Any) -> Any:
    if not isinstance(extent, Size):
        return extent
    return [
        [[[kind, *map(to_json, parts)] for kind, parts in factors], count] for factors, count in extent.terms
    ]


def from_json(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return _sum(
        (tuple(Factor(kind, tuple(map(from_json, parts))) for kind, *parts in factors), count)
        for factors, count in value
    )


def _is_compound(extent: Extent) -> bool:
    return isinstance(extent, Size) and extent != _single(extent.terms[0][0][0])


def _single(factor: Factor) -> Size:
    return Size((((factor,), 1),))


def _terms(extent: Extent) -> tuple[tuple[_Monomial, int], ...]:
    return extent.terms if type(extent) is Size else (((), int(extent)),) if extent else ()


_rank = functools.lru_cache(2**12)(repr)


def _sum(terms: _Terms) -> Extent:
    counts: dict[_Monomial, int] = collections.defaultdict(int)
    for factors, count in terms:
        counts[tuple(sorted(factors, key=_rank))] += count
    kept = sorted(
        (term for term in counts.items() if term[1]), key=lambda term: (-len(term[0]), *map(_rank, term[0]))
    )
    return Size(tuple(kept)) if kept and kept[0][0] else counts[()]


@functools.lru_cache(2**12)
def _exact_quotient(extent: Extent, divisor: Extent) -> Extent | None:
    """Long division."""
    (lead, by), quotient = _terms(divisor)[0], 0
    while extent != 0:
        factors, count = _terms(extent)[0]
        left = collections.Counter(factors)
        left.subtract(lead)
        if count % by or min(left.values(), default=0) < 0:
            return None
        term = _sum([(tuple(left.elements()), count // by)])
        quotient, extent = quotient + term, extent - term * divisor
    return quotient


def _floor_divide(extent: Extent, divisor: Extent) -> Extent:
    """What stays under the bar has coefficients from 0 to below the divisor, and no other bar that could join it."""
    if divisor == 0:
        raise ZeroDivisionError("a size is divided by zero")
    if (exact := _exact_quotient(extent, divisor)) is not None:
        return exact
    if isinstance(divisor, Size):
        return _single(Factor("//", (extent, divisor)))
    if divisor < 0:
        return -extent // -divisor
    whole = _sum((factors, count // divisor) for factors, count in _terms(extent))
    rest = extent - whole * divisor
    if not isinstance(rest, Size):
        return whole
    if (common := math.gcd(divisor, *(count for factors, count in rest.terms if factors))) > 1:
        return whole + _sum((factors, count // common) for factors, count in rest.terms) // (
            divisor // common
        )
    (inner, *others), count = rest.terms[0]
    offset = rest - _single(inner)
    if inner.kind == "//" and not others and count == 1 and not is_open(offset, inner.parts[1]):
        return whole + (inner.parts[0] + offset * inner.parts[1]) // (inner.parts[1] * divisor)
    return whole + _single(Factor("//", (rest, divisor)))
