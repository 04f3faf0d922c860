"""The formula of a pointwise op: the scalar steps that give one element of its result.

A `qnn` op writes its formula once, with the operators and functions here. NumPy evaluates it as the op's
reference, and each backend lowers it step by step. Every step that can be written here is one IEEE 754
operation or is exact, so all of them give the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from bridge.relay_ops.quantization import Quantization, along

Value = TypeVar("Value")
Real: TypeAlias = "Step | float | np.ndarray"

FLOAT32_MAX = float(np.finfo("float32").max)
_CHEAP = {"operand", "number", "Add", "Sub", "Mul", "Min", "Max", "Cast", "Select"}
_CHEAP |= {"EQ", "NE", "LT", "LE", "GT", "GE", "And", "Or", "Not"}
_CHEAP |= {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"}


@dataclass(frozen=True, eq=False)
class Step:
    """One value in a formula. Its kind is a TIR node such as "Add", an intrinsic such as "exp", or one of these:

    operand          the operand at position `value`
    number           `value`, written into the code
    constant         the array `value`, broadcast. It is an argument, so that layers share code
    center           float(codes - zero point)
    dequantize       float(codes - zero point) * scale, for a positive scale
    fma              a * b + c, rounded once
    reinterpret      the same bits, as another dtype
    fence            its source, which must be rounded before it is added
    bounded          its first source, whose magnitude is at most `value` unless its second is NaN
    nan_to_zero      its second source, or 0 where its first is NaN
    round_to_code    rint(clip(real, low, high)) + zero point. `value` is the least code and the greatest
    lookup           the entry of the table `value` for a code
    """

    kind: str
    dtype: str
    sources: tuple[Step, ...] = ()
    value: Any = None
    rank: int = 0
    """Of an operand, that of the op's result. Per-channel constants are shaped by it."""

    @cached_property
    def bound(self) -> np.ndarray:
        """An upper bound on the magnitude. It is infinite if nothing is known, or if the value may be NaN."""
        return self.bound_from([source.bound for source in self.sources])

    def bound_from(self, bounds: Sequence[np.ndarray]) -> np.ndarray:
        """The same, given those of the sources."""
        if self.kind in ("number", "constant", "lookup"):
            found = magnitudes(self.value)
            return np.asarray(found.max()) if self.kind == "lookup" else found
        if "int" in self.dtype:
            limits = np.iinfo(self.dtype)
            return np.array(max(-float(limits.min), float(limits.max)))
        if self.kind == "bounded":
            return np.where(bounds[1] <= FLOAT32_MAX, self.value, np.inf)
        if self.kind not in _BOUNDS or not all(np.all(bound <= FLOAT32_MAX / 2) for bound in bounds):
            return np.array(np.inf)
        return np.asarray(_BOUNDS[self.kind](*bounds))

    def is_below(self, limit: float) -> bool:
        """Whether it is known to be a number of smaller magnitude."""
        return bool(np.all(self.bound < limit))

    def __add__(self, other: Real) -> Step:
        if "int" in self.dtype:
            return _integer("Add", self, other)
        return _float("Add", _addend(self), _addend(other))

    def __sub__(self, other: Real) -> Step:
        if "int" in self.dtype:
            return _integer("Sub", self, other)
        return _float("Sub", _addend(self), _addend(other))

    def __mul__(self, other: Real) -> Step:
        return _float("Mul", self, other)

    def __truediv__(self, other: Real) -> Step:
        return _float("Div", self, other)

    def __lt__(self, other: Step | float) -> Step:
        return Step("LT", "bool", _alike(self, other))

    def __gt__(self, other: Step | float) -> Step:
        return Step("GT", "bool", _alike(self, other))

    def __and__(self, other: Step | int) -> Step:
        return _integer("BitwiseAnd", self, other)

    def __or__(self, other: Step | int) -> Step:
        return _integer("BitwiseOr", self, other)

    def __lshift__(self, count: int) -> Step:
        return _integer("LShift", self, count)

    def __rshift__(self, count: int) -> Step:
        return _integer("RShift", self, count)


_BOUNDS: dict[str, Callable[..., Any]] = {
    "Cast": lambda a: a,
    "fence": lambda a: a,
    "fabs": lambda a: a,
    "Add": np.add,
    "Sub": np.add,
    "center": np.add,
    "Mul": np.multiply,
    "dequantize": lambda codes, zero_point, scale: (codes + zero_point) * scale,
    "fma": lambda a, b, c: a * b + c,
    "Min": np.maximum,
    "Max": np.maximum,
    "nan_to_zero": lambda _tested, value: value,
    **dict.fromkeys(("sigmoid", "tanh", "erf", "sin", "cos"), lambda _: 1.0),
}


def magnitudes(values: Any) -> np.ndarray:
    """With NaN as infinite."""
    return np.nan_to_num(np.abs(np.asarray(values, "float64")), nan=np.inf, posinf=np.inf)


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]
    """Each comes after its sources, and the last is the result."""

    @staticmethod
    def of(result: Step) -> Formula:
        ordered: dict[Step, None] = {}

        def visit(step: Step) -> None:
            if step not in ordered:
                for source in step.sources:
                    visit(source)
                ordered[step] = None

        visit(result)
        return Formula(tuple(ordered))

    @property
    def dtype(self) -> str:
        return self.steps[-1].dtype

    @property
    def constants(self) -> list[np.ndarray]:
        return [step.value for step in self.steps if step.kind == "constant"]

    @property
    def is_cheap(self) -> bool:
        """Whether it calls no intrinsic and does not divide."""
        return all(step.kind in _CHEAP for step in self.steps)

    @property
    def shows_sign_of_zero(self) -> bool:
        """Whether -0.0 in place of 0.0 could change the result."""
        return "float" in self.dtype or any(step.kind == "Div" for step in self.steps)

    def evaluate(
        self,
        operands: Sequence[Value],
        constants: Sequence[Value],
        apply: Callable[[Step, list[Value]], Value],
    ) -> Value:
        """`constants` stand for those of the formula, and `apply` gives any other step from its sources."""
        values: dict[Step, Value] = {}
        remaining = iter(constants)
        for step in self.steps:
            if step.kind == "operand":
                values[step] = operands[step.value]
            elif step.kind == "constant":
                values[step] = next(remaining)
            else:
                values[step] = apply(step, [values[source] for source in step.sources])
        return values[self.steps[-1]]


def constant(values: float | np.ndarray, axis: int | None = None, like: Step | None = None) -> Step:
    """A float32 parameter: a scalar, or a vector along an axis of the operand `like`."""
    array = np.asarray(values, "float32")
    return Step("constant", "float32", value=along(array, axis, like.rank) if like else array)


def number(value: float) -> Step:
    return Step("number", "float32", value=value)


def to_float(integers: Step) -> Step:
    return cast(integers, "float32")


def cast(value: Step, dtype: str) -> Step:
    return Step("Cast", dtype, (value,))


def reinterpret(value: Step, dtype: str) -> Step:
    return value if value.dtype == dtype else Step("reinterpret", dtype, (value,))


def absolute(real: Step) -> Step:
    return _float("fabs", real)


def smaller(a: Real, b: Real) -> Step:
    return _float("Min", a, b)


def larger(a: Real, b: Real) -> Step:
    return _float("Max", a, b)


def where(condition: Step, if_true: Real, if_false: Real) -> Step:
    choices = _alike(if_true, if_false)
    return Step("Select", choices[0].dtype, (condition, *choices))


def fma(a: Step, b: Real, c: Real) -> Step:
    """Without the instruction it is computed in float64, so `a` should be short, as a centered code is."""
    return _float("fma", a, b, c)


def center(codes: Step, zero_point: np.ndarray | Step) -> Step:
    """Codes less their zero point, as float32. A zero point that is a step is a float32 whole number."""
    if isinstance(zero_point, Step):
        return _float("Sub", to_float(codes), zero_point)
    return Step("center", "float32", (codes, Step("constant", "int32", value=zero_point)))


def dequantize(codes: Step, parameters: Quantization) -> Step:
    """Equation (2) of docs/arithmetic.md."""
    zero_point = Step("constant", "int32", value=along(parameters.zero_points, parameters.axis, codes.rank))
    return Step(
        "dequantize", "float32", (codes, zero_point, constant(parameters.scale, parameters.axis, codes))
    )


def quantize(real: Step, output: Quantization, like: Step | None = None) -> Step:
    """Equation (1). `like` is an operand, which per-channel parameters need if `real` is not one."""
    inverse = constant(np.float32(1) / output.scale, output.axis, like or real)
    # The test of `real`, and not of the product, lets AVX-512 do both in one masked multiply.
    return round_to_code(_float("nan_to_zero", real, real * inverse), output, like or real)


def round_to_code(real: Step, output: Quantization, like: Step | None = None) -> Step:
    """clip(rint(real) + zero point), where `real` is already in units of the scale. NaN gives the zero point."""
    zero_point = output.zero_points.astype("float32")
    limits = (zero_point, np.float32(output.low) - zero_point, np.float32(output.high) - zero_point)
    sources = (_without_nan(real), *(constant(limit, output.axis, like or real) for limit in limits))
    return Step("round_to_code", output.dtype, sources, (output.low, output.high))


def round_around(real: Step, zero_point: Step, dtype: str, low: int, high: int) -> Step:
    """`round_to_code` for a zero point that is known only on the call."""
    limits = (_float("Sub", number(code), zero_point) for code in (low, high))
    return Step("round_to_code", dtype, (_without_nan(real), zero_point, *limits), (low, high))


def lookup(table: np.ndarray, codes: Step) -> Step:
    """The entry, of 256, that has the position of an 8-bit code's bit pattern."""
    return Step("lookup", table.dtype.name, (codes,), table)


def _without_nan(real: Step) -> Step:
    is_number = real.kind == "nan_to_zero" or real.is_below(np.inf)
    return real if is_number else _float("nan_to_zero", real, real)


def _real(value: Real) -> Step:
    step = value if isinstance(value, Step) else constant(value)
    if step.dtype != "float32":
        raise TypeError(f"a formula computes in float32, so dequantize or convert this {step.dtype} first")
    return step


def _float(kind: str, *sources: Real) -> Step:
    return Step(kind, "float32", tuple(map(_real, sources)))


def _alike(*values: Real) -> tuple[Step, ...]:
    """Steps of one dtype: an integer one if all that are not Python's ints have it, else float32."""
    dtypes = {getattr(value, "dtype", "float32") for value in values if not isinstance(value, int)}
    if len(dtypes) != 1 or not isinstance(dtype := dtypes.pop(), str) or "int" not in dtype:
        return tuple(map(_real, values))
    return tuple(value if isinstance(value, Step) else Step("number", dtype, value=value) for value in values)


def _integer(kind: str, *sources: Real) -> Step:
    """It wraps around."""
    steps = _alike(*sources)
    if "int" not in steps[0].dtype:
        raise TypeError(f"{kind} takes integers")
    return Step(kind, steps[0].dtype, steps)


def _addend(value: Real) -> Step:
    """LLVM would join a product, even one in the op before, with the sum into one fused multiply-add."""
    step = _real(value)
    return _float("fence", step) if step.kind in ("Mul", "dequantize", "operand") else step
