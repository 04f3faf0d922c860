"""The ops' own scalar formulas, in instructions that give the reference's bits under any compiler option.

TVM compiles the source with fast math, which fuses multiplies into adds, approximates division and flushes
subnormal numbers. So each float32 step names its instruction. Integers under 32 bits are held as int32.
"""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.elementwise import Step, apply_scalar, formula_of
from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.grid import Grid
from bridge.targets.kernel.code import Expr

_OPCODES = {"Add": "add.rn.f32", "Sub": "sub.rn.f32", "Mul": "mul.rn.f32", "Div": "div.rn.f32"}
_APPROXIMATED = ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "pow")
_NARROW = ("int8", "uint8", "int16", "uint16")
# Conversions run at a fraction of the rate of additions. Around 1.5 * 2**23, floats are whole numbers that
# count up with their bits, so adding it both rounds and converts.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def held_as(dtype: str) -> str:
    return "int32" if dtype in _NARROW else dtype


def number(value: float) -> Expr:
    return tirx.const(value, "float32")


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return ptx.scalar("fma.rn.f32", a, b, c)


def apply(code: Grid, node: Node, operands: Sequence[Expr]) -> Expr:
    """One element of an elementwise op other than a lookup."""
    if isinstance(node.qnn, qnn.PointwiseOp):
        is_small = node.inputs[0].dtype in _NARROW
        element = node.qnn.element(*operands)
        return code.let(_to_code(element, is_small) if node.dtype in _NARROW else _select(element, is_small))
    formula = formula_of(node)
    assert formula is not None
    typed = [value.astype(source.dtype) for value, source in zip(operands, node.inputs, strict=True)]
    result = formula.evaluate(typed, lambda step, values: code.let(_step(step, values)))
    return result.astype(held_as(node.dtype))


def extreme(kind: str, a: Expr, b: Expr) -> Expr:
    """The "Min" or "Max" of two values. Unlike CUDA's own, it is NaN if either is."""
    if not str(a.ty).startswith("float"):
        return getattr(tirx, kind)(a, b)
    return tirx.Select(tirx.any(a > b if kind == "Max" else a < b, tirx.isnan(a)), a, b)


def exactly(code: Expr) -> Expr:
    """An expression or a function, with the float32 steps that fast math would approximate spelled out."""
    return tvm_ffi.structural_map(code, [(tirx.Div, _rounded), (tvm.ir.Call, _function)], order="post")


def _step(step: Step, values: list[Expr]) -> Expr:
    if step.kind in ("Min", "Max"):
        return extreme(step.kind, *values)
    if step.kind in ("Div", "Mod") and step.dtype == "int32":  # In 32 bits, it would pass for a position's.
        return apply_scalar(step, [each.astype("int64") for each in values]).astype("int32")
    value = apply_scalar(step, values)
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


def _to_code(element: Expr, is_small: bool) -> Expr:
    """`to_code` of relay_ops.qnn.rounding, whose steps are clipped before they are rounded."""
    while isinstance(element, tirx.Cast):
        element = element.value
    (steps,), zero = element.a.args, element.b
    rounded = _rounded(tirx.Add(_select(steps, is_small), number(_ROUNDER)))
    return ptx.bits_as("int32", rounded) + (zero.astype("int32") - _ROUNDER_BITS)


def _select(element: Expr, is_small: bool) -> Expr:
    """`is_small` says that every integer in the formula is far below 2**22."""

    def convert(cast: Expr) -> Expr:
        value, change = cast.value, (str(cast.value.ty), str(cast.ty))
        if change == ("int32", "float32") and is_small:
            return _rounded(tirx.Sub(ptx.bits_as("float32", value + _ROUNDER_BITS), number(_ROUNDER)))
        if change == ("float64", "float32"):  # qnn.add writes its fused multiply-add in float64.
            return fma(value.a.a.value, value.a.b.value, value.b.value)
        return cast

    steps = [(getattr(tirx, kind), _rounded) for kind in _OPCODES]
    return tvm_ffi.structural_map(element, [(tirx.Cast, convert), *steps], order="post")
