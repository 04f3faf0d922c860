"""A formula's steps, in instructions that give the reference's bits under any compiler option.

TVM compiles the source with fast math, which fuses multiplies into adds, approximates division and flushes
subnormal numbers. So each float32 step names its instruction. Integers under 32 bits are held as int32.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from bridge.relay_ops.dtypes import size_of, stored_as
from bridge.relay_ops.formula import Formula, Step
from bridge.relay_ops.scalar import step_in_tir
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.grid import Grid, Pointer
from bridge.targets.kernel.code import Expr

_OPCODES = {"Add": "add.rn.f32", "Sub": "sub.rn.f32", "Mul": "mul.rn.f32", "Div": "div.rn.f32"}
_APPROXIMATED = ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "pow")
_NARROW = ("int8", "uint8", "int16", "uint16")
# Conversions run at a fraction of the rate of additions. Around 1.5 * 2**23, floats are whole numbers that
# count up with their bits, so adding it both rounds and converts.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def held_as(dtype: str) -> str:
    return "int32" if stored_as(dtype) in _NARROW else dtype


def number(value: float) -> Expr:
    return tirx.const(value, "float32")


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return ptx.scalar("fma.rn.f32", a, b, c)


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


def exactly(code: Expr) -> Expr:
    """An expression or a function, with the float32 steps that fast math would approximate spelled out."""
    return tvm_ffi.structural_map(code, [(tirx.Div, _rounded), (tvm.ir.Call, _function)], order="post")


def _step(step: Step, values: list[Expr]) -> Expr:
    match step.kind, values:
        case "center", [codes, zero_point]:
            return _to_float(codes.astype("int32") - zero_point, step.sources[0])
        case "dequantize", [codes, zero_point, scale]:
            return _rounded(tirx.Mul(_to_float(codes.astype("int32") - zero_point, step.sources[0]), scale))
        case "Cast", [value] if step.dtype == "float32" and step.sources[0].dtype in _NARROW:
            return _to_float(value.astype("int32"), step.sources[0])
        case "reinterpret", [value]:
            return value if size_of(step.dtype) == 2 else ptx.bits_as(step.dtype, value)
        case "fma", [a, b, c]:
            return fma(a, b, c)
        case "fence", [value]:
            return value
        case "round_to_code", [real, zero_point, low, high]:
            rounded = _rounded(tirx.Add(tirx.min(tirx.max(real, low), high), number(_ROUNDER)))
            return ptx.bits_as("int32", rounded) + (zero_point.astype("int32") - _ROUNDER_BITS)
    values = [value.astype(source.dtype) for value, source in zip(values, step.sources, strict=True)]
    if step.kind in ("Min", "Max"):
        return extreme(step.kind, *values)
    if step.kind in ("Div", "Mod") and step.dtype == "int32":  # In 32 bits, it would pass for a position's.
        return step_in_tir(step, [value.astype("int64") for value in values]).astype("int32")
    value = step_in_tir(step, values)
    return _function(value) if isinstance(value, tvm.ir.Call) else _rounded(value)


def _rounded(value: Expr) -> Expr:
    opcode = _OPCODES.get(type(value).__name__)
    return ptx.scalar(opcode, value.a, value.b) if opcode and str(value.ty) == "float32" else value


def _function(call: Expr) -> Expr:
    name = str(getattr(call.op, "name", "")).split(".")[-1]
    if str(call.ty) != "float32":
        return call
    if name in _APPROXIMATED:
        return ptx.library(name, *call.args)
    if name in ("sqrt", "rsqrt"):
        root = ptx.scalar("sqrt.rn.f32", *call.args)
        return root if name == "sqrt" else _rounded(number(1) / root)
    if name == "sigmoid":
        return _rounded(number(1) / (number(1) + ptx.library("exp", -call.args[0])))
    return call


def _to_float(integer: Expr, codes: Step) -> Expr:
    """`integer` is the codes, less any zero point. For narrow ones it is far below 2**22."""
    if codes.dtype not in _NARROW:
        return integer.astype("float32")
    return _rounded(tirx.Sub(ptx.bits_as("float32", integer + _ROUNDER_BITS), number(_ROUNDER)))
