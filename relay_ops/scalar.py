"""A formula's steps in NumPy, which defines them, and in scalar TIR, which any target can run."""

import math
from collections.abc import Callable

import numpy as np
from tvm import tirx

from bridge.relay_ops.formula import Formula, Step


def _truncated_division(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _center(codes: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    return (codes.astype("int32") - zero_point).astype("float32")


def _round_to_code(real: np.ndarray, zero_point: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (np.rint(np.clip(real, low, high)) + zero_point).astype("int32")


# The kinds of step that are not a NumPy ufunc of the same name.
_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _truncated_division,
    "Mod": np.fmod,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "BitwiseNot": np.invert,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
    "Select": np.where,
    "Cast": np.asarray,
    "nearbyint": np.rint,
    "erf": np.vectorize(math.erf, otypes=["float64"]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "center": _center,
    "dequantize": lambda codes, zero_point, scale: _center(codes, zero_point) * scale,
    "fma": lambda a, b, c: a.astype("float64") * b + c,
    "fence": np.asarray,
    "bounded": lambda value, _tested: value,
    "nan_to_zero": lambda tested, value: np.where(np.isnan(tested), 0, value),
    "round_to_code": _round_to_code,
}


def numpy_function(kind: str) -> Callable[..., np.ndarray] | None:
    return _NUMPY.get(kind) or (getattr(np, kind) if isinstance(getattr(np, kind, None), np.ufunc) else None)


def in_numpy(formula: Formula, *operands: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return formula.evaluate(operands, formula.constants, _step_in_numpy)


def _step_in_numpy(step: Step, values: list[np.ndarray]) -> np.ndarray:
    if step.kind == "lookup":
        return np.asarray(step.value[values[0]])
    if step.kind == "reinterpret":
        return np.asarray(values[0]).view(step.dtype)
    function = numpy_function(step.kind)
    return np.asarray(step.value if function is None else function(*values)).astype(step.dtype, copy=False)


def step_in_tir(step: Step, values: list[tirx.Expr]) -> tirx.Expr:
    """Any step but a lookup, which needs memory for its table."""
    match step.kind, values:
        case "number", _:
            return tirx.const(step.value, step.dtype)
        case "Cast", [value]:
            return tirx.Cast(step.dtype, value)
        case "reinterpret", [value]:
            return tirx.reinterpret(step.dtype, value)
        case "center", [codes, zero_point]:
            return centered(codes, zero_point).astype("float32")
        case "dequantize", [codes, zero_point, scale]:
            return centered(codes, zero_point).astype("float32") * scale
        case "fma", _:
            a, b, c = (value.astype("float64") for value in values)
            return (a * b + c).astype("float32")
        case "fence", [value]:
            return tirx.call_llvm_pure_intrin("float32", "llvm.arithmetic.fence", value)
        case "nan_to_zero", [tested, value]:
            return tirx.Select(tirx.isnan(tested), tirx.const(0, "float32"), value)
        case "round_to_code", [real, zero_point, low, high]:
            rounded = tirx.nearbyint(tirx.min(tirx.max(real, low), high))
            return (rounded + zero_point).astype("int32").astype(step.dtype)
    return getattr(tirx, "abs" if step.kind == "fabs" else step.kind)(*values)


def centered(codes: tirx.Expr, zero_point: tirx.Expr) -> tirx.Expr:
    return codes.astype("int32") - zero_point
