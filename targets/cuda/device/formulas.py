"""A formula's steps, in instructions that give the reference's bits. Integers under 32 bits are held as int32."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from bridge.relay_ops.dtypes import size_of, stored_as
from bridge.relay_ops.formula import Formula, Step
from bridge.relay_ops.scalar import step_in_tir
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.grid import Grid, Pointer
from bridge.targets.kernel.code import Expr

_NARROW = ("int8", "uint8", "int16", "uint16")
# Conversions run at a fraction of the rate of additions. Around 1.5 * 2**23, floats are whole numbers that
# count up with their bits, so adding it both rounds and converts.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def held_as(dtype: str) -> str:
    return "int32" if stored_as(dtype) in _NARROW else dtype


def number(value: float) -> Expr:
    return tirx.const(value, "float32")


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return ptx.scalar("fma.rn.f32", a, b, c)


def exp_of_negative(value: Expr) -> Expr:
    """As 2 ** (x * log2(e)). Where the product's rounding error is large, the result is tiny."""
    return ptx.scalar("ex2.approx.ftz.f32", value * number(math.log2(math.e)))


def lower_formula(
    code: Grid,
    formula: Formula,
    operands: Sequence[Expr],
    constants: Sequence[Expr],
    table_of: Callable[[np.ndarray], Pointer],
) -> Expr:
    def apply(step: Step, values: list[Expr]) -> Expr:
        if step.kind == "lookup":
            return code.let(table_of(step.value)[values[0].astype("int32") & 255].astype(held_as(step.dtype)))
        return code.let(_step(step, values))

    return formula.evaluate(operands, constants, apply).astype(held_as(formula.dtype))


def extreme(kind: str, a: Expr, b: Expr) -> Expr:
    """The "Min" or "Max" of two values. Unlike CUDA's own, it is NaN if either is."""
    if not str(a.ty).startswith("float"):
        return getattr(tirx, kind)(a, b)
    return tirx.Select(tirx.any(a > b if kind == "Max" else a < b, tirx.isnan(a)), a, b)


def _step(step: Step, values: list[Expr]) -> Expr:
    match step.kind, values:
        case "center", [codes, zero_point]:
            return _to_float(codes.astype("int32") - zero_point, step.sources[0])
        case "dequantize", [codes, zero_point, scale]:
            return tirx.Mul(_to_float(codes.astype("int32") - zero_point, step.sources[0]), scale)
        case "Cast", [value] if step.dtype == "float32" and step.sources[0].dtype in _NARROW:
            return _to_float(value.astype("int32"), step.sources[0])
        case "reinterpret", [value]:
            return value if size_of(step.dtype) == 2 else ptx.bits_as(step.dtype, value)
        case "fma", [a, b, c]:
            return fma(a, b, c)
        case "fence", [value]:
            return value
        case "round_to_code", [real, zero_point, low, high]:
            rounded = tirx.Add(tirx.min(tirx.max(real, low), high), number(ROUNDER))
            return ptx.bits_as("int32", rounded) + (zero_point.astype("int32") - ROUNDER_BITS)
    values = [value.astype(source.dtype) for value, source in zip(values, step.sources, strict=True)]
    if step.kind in ("Min", "Max"):
        return extreme(step.kind, *values)
    if step.kind in ("Div", "Mod") and step.dtype == "int32":  # In 32 bits, it would pass for a position's.
        return step_in_tir(step, [value.astype("int64") for value in values]).astype("int32")
    if step.kind == "rsqrt":  # CUDA's own is approximate.
        return tirx.const(1, step.dtype) / tirx.sqrt(*values)
    return step_in_tir(step, values)


def _to_float(integer: Expr, codes: Step) -> Expr:
    """`integer` is the codes, less any zero point. For narrow ones it is far below 2**22."""
    if codes.dtype not in _NARROW:
        return integer.astype("float32")
    return tirx.Sub(ptx.bits_as("float32", integer + ROUNDER_BITS), number(ROUNDER))
