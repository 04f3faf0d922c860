"""Small tensors that are computed from shapes. They stay formulas in the open axes for as long as they can."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from tvm import relax

from bridge.relay_ops import sizes
from bridge.relay_ops.ir.views import scalar_of
from bridge.relay_ops.sizes import Extent, OpenSizeError

_MOST_ELEMENTS = 64
_MOST_DENOMINATOR = 1024
_MOVED = {
    **dict.fromkeys(("Gather", "Slice", "Unsqueeze", "Squeeze", "Reshape", "Flatten"), slice(1)),
    **dict.fromkeys(("Identity", "Transpose", "Split", "Expand", "Tile"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}
"""Ops that only move elements, and the inputs whose elements those are."""


@dataclass(frozen=True, eq=False)
class OpenValue:
    """Extents over a denominator, which only floats have."""

    extents: np.ndarray
    dtype: str
    denominator: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extents.shape

    def as_tensor(self) -> relax.Expr:
        parts = [relax.op.reshape(scalar_of(extent, "int64"), [1]) for extent in self.extents.flat]
        tensor = relax.op.astype(relax.op.reshape(relax.op.concat(parts), self.shape), self.dtype)
        return tensor if self.denominator == 1 else tensor / relax.const(self.denominator, self.dtype)


def value_of(extents: Any, dtype: str = "int64", denominator: int = 1) -> OpenValue | np.ndarray:
    """An array, unless some extent is open."""
    array = np.array(extents, object)
    if sizes.is_open(*array.flat):
        return OpenValue(array, dtype, denominator)
    return np.asarray(array.astype(dtype) if denominator == 1 else array.astype(dtype) / denominator, dtype)


def fold(
    op_type: str, inputs: Sequence[Any], to: str, evaluate: Callable[[Sequence[Any]], list[np.ndarray]]
) -> list[Any] | None:
    """A node's outputs, or None if they must be computed on each call.

    `to` is a cast's dtype, and `evaluate` runs the node on arrays.
    """
    is_small = (
        isinstance(x, OpenValue | None) or (isinstance(x, np.ndarray) and x.size <= _MOST_ELEMENTS)
        for x in inputs
    )
    if not any(isinstance(value, OpenValue) for value in inputs) or not all(is_small):
        return None
    try:
        if op_type in _MOVED:
            return _move(list(inputs), _MOVED[op_type], evaluate)
        result = _compute(op_type, [_as_open(value) for value in inputs if value is not None], to)
    except OpenSizeError:
        return None
    return None if result is None else [result]


def _as_open(value: OpenValue | np.ndarray) -> OpenValue:
    if isinstance(value, OpenValue):
        return value
    if value.dtype.kind != "f":
        return OpenValue(value.astype("int64").astype(object), str(value.dtype))
    fractions = [Fraction(float(number)) for number in value.flat if math.isfinite(number)]
    denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    if len(fractions) < value.size or denominator > _MOST_DENOMINATOR:
        raise OpenSizeError("a size times this number would be rounded")
    whole = np.array([int(fraction * denominator) for fraction in fractions], object)
    return OpenValue(whole.reshape(value.shape), str(value.dtype), denominator)


def _together(values: Sequence[OpenValue]) -> tuple[list[Any], int]:
    denominator = math.lcm(*(value.denominator for value in values))
    return [
        _each(operator.mul, value.extents, denominator // value.denominator) for value in values
    ], denominator


def _each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _move(
    inputs: list[Any], moved: slice, evaluate: Callable[[Sequence[Any]], list[np.ndarray]]
) -> list[Any] | None:
    """Run the op on the elements' numbers."""
    values = list(map(_as_open, inputs[moved]))
    arrays, denominator = _together(values)
    pool, first = np.concatenate([array.ravel() for array in arrays]), 0
    for position, array in zip(range(len(inputs))[moved], arrays, strict=True):
        inputs[position], first = (
            np.arange(first, first + array.size).reshape(array.shape),
            first + array.size,
        )
    if any(isinstance(value, OpenValue) for value in inputs):
        return None
    return [value_of(pool[numbers], values[0].dtype, denominator) for numbers in evaluate(inputs)]


def _truncated(a: Extent, b: Extent) -> Extent:
    if not sizes.is_at_least(b, 0):
        return -_truncated(a, -b) if sizes.is_at_least(0, b) else b.refuse()
    return sizes.positive(a) // b - sizes.positive(-a) // b


def _is_equal(a: Extent, b: Extent) -> bool:
    differs = sizes.is_at_least(a, b + 1) or sizes.is_at_least(b, a + 1)
    return a == b or (not differs and (a - b).refuse())


_ON_ONE_SCALE = {"Add": operator.add, "Sub": operator.sub, "Min": sizes.minimum, "Max": sizes.maximum}
_COMPARISONS = {
    "Equal": _is_equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_ROUNDINGS = {"Floor": operator.floordiv, "Ceil": lambda a, b: -(-a // b)}


def _compute(op_type: str, values: list[OpenValue], to: str) -> OpenValue | np.ndarray | None:
    first, last, (arrays, denominator) = values[0], values[-1], _together(values)
    if op_type in _ON_ONE_SCALE:
        combined = functools.reduce(functools.partial(_each, _ON_ONE_SCALE[op_type]), arrays)
        return value_of(combined, first.dtype, denominator)
    if op_type in _COMPARISONS:
        return _each(_COMPARISONS[op_type], *arrays).astype(bool)
    if op_type in _ROUNDINGS:
        return value_of(_each(_ROUNDINGS[op_type], first.extents, denominator), first.dtype)
    is_float = "float" in first.dtype
    match op_type:
        case "Neg":
            return value_of(_each(operator.neg, first.extents), first.dtype, denominator)
        case "Mul":
            product = _each(operator.mul, first.extents, last.extents)
            return value_of(product, first.dtype, first.denominator * last.denominator)
        case "Div" if not is_float:
            return value_of(_each(_truncated, *arrays), first.dtype)
        case "Div" if (
            last.extents.size == 1 and not sizes.is_open(divisor := arrays[1].item()) and divisor > 0
        ):
            return value_of(np.broadcast_arrays(*arrays)[0], first.dtype, divisor)
        case "Mod" if not is_float and all(sizes.is_at_least(n, 0) for array in arrays for n in array.flat):
            return value_of(_each(operator.mod, *arrays), first.dtype)
        case "Cast" if to in ("float32", "float64"):
            return value_of(first.extents, to, denominator)
        case "Cast" if to in ("int32", "int64"):
            return value_of(_each(_truncated, first.extents, denominator), to)
    return None
