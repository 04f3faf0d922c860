"""Elementwise ops on chunks. The QNN ones follow their NumPy references step for step."""

import functools

import numpy as np
from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.elementwise import Step, apply_scalar, divides_integers, formula_of
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.quantization import Quantization
from bridge.targets.cpu.vector.chunks import Chunk, CodeRange, Lanes, Rounded, Uniform, Vectors
from bridge.targets.cpu.vector.expressions import (
    cast,
    concat,
    filled,
    fma,
    library_call,
    like,
    nan_to_zero,
    part,
)
from bridge.targets.cpu.vector.functions import FUNCTIONS
from bridge.targets.kernel.code import Expr
from bridge.targets.kernel.patterns import is_elementwise


def computes(node: Node) -> bool:
    # An unused lane holds zero, which an integer division would trap on.
    return is_elementwise(node) and not divides_integers(node)


def apply(node: Node, lanes: Lanes, operands: list[Chunk]) -> Chunk:
    op = node.qnn
    match op:
        case qnn.Quantize():
            data, inverse, *code = operands
            steps = lanes.map(_scaled, data.vectors(), inverse.vectors())
            return Rounded(lanes, node.dtype, steps, _code_range(op.output, code), fits_int32=False)
        case qnn.Dequantize():
            data, scale, zero = operands
            centered = data.centered(zero, op.input.zero_point)
            # Codes that were never made integers can be -0.0, and adding 0 makes that the reference's 0.0.
            times = (lambda x, by: fma(x, by, like(x, 0))) if isinstance(data, Rounded) else tirx.Mul
            return Vectors(lanes, "float32", lanes.map(times, centered, scale.vectors()))
        case qnn.Requantize():
            return _requantize(op, lanes, operands)
        case qnn.Add() | qnn.Mul():
            return _binary(op, lanes, operands)
        case qnn.DynamicQuantize():
            return _dynamic_quantize(op, lanes, *operands)
        case qnn.DynamicDequantize():
            vectors = [each.vectors() for each in operands]
            return Vectors(
                lanes, "float32", lanes.map(lambda q, by, zero: (cast("float32", q) - zero) * by, *vectors)
            )
    formula = formula_of(node)
    assert formula is not None
    step = functools.partial(_apply_step, lanes)
    vectors = lanes.map(lambda *each: formula.evaluate(each, step), *(each.vectors() for each in operands))
    return Vectors(lanes, node.dtype, vectors)


def _scaled(x: Expr, by: Expr) -> Expr:
    """nan_to_zero(x) * by, in the form that LLVM makes one masked multiply of."""
    return tirx.Select(tirx.isnan(x), like(x, 0), x * by)


def _code_range(output: Quantization, code: list[Chunk]) -> CodeRange:
    zero, low, high = code
    return CodeRange(zero, low, high, output.zero_point, (output.low, output.high))


def _requantize(op: qnn.Requantize, lanes: Lanes, operands: list[Chunk]) -> Chunk:
    total, offset, multiplier, *code = operands
    sums = lanes.map(lambda x: cast("float32", x), total.vectors())
    if op.bias.any():
        sums = lanes.map(tirx.Add, sums, offset.vectors())
    steps = lanes.map(tirx.Mul, sums, multiplier.vectors())
    offsets, multipliers = (np.abs(each, dtype="float64") for each in op.constants(op.axis + 1)[:2])
    fits_int32 = bool(((2**31 + offsets) * multipliers < 2**30).all())
    return Rounded(lanes, op.output.dtype, steps, _code_range(op.output, code), fits_int32)


def _binary(op: qnn.Add | qnn.Mul, lanes: Lanes, operands: list[Chunk]) -> Chunk:
    lhs, rhs, lhs_zero, rhs_zero = operands[:4]
    sides = (lhs.centered(lhs_zero, op.lhs.zero_point), rhs.centered(rhs_zero, op.rhs.zero_point))
    multipliers = [each.vectors() for each in operands[4:-3]]
    if isinstance(op, qnn.Add):
        steps = lanes.map(lambda a, b, by_a, by_b: fma(a, by_a, b * by_b), *sides, *multipliers)
    else:
        steps = lanes.map(lambda a, b, by: a * b * by, *sides, *multipliers)
    fits_int32 = bool(max(op.multipliers()) < 2**14)
    return Rounded(lanes, op.output.dtype, steps, _code_range(op.output, operands[-3:]), fits_int32)


def _dynamic_quantize(op: qnn.DynamicQuantize, lanes: Lanes, data: Chunk, scale: Chunk, zero: Chunk) -> Chunk:
    def from_zero(code: int) -> Chunk:
        if isinstance(zero, Uniform):
            return Uniform(lanes, "float32", tirx.const(code, "float32") - zero.scalar)
        return Vectors(lanes, "float32", lanes.map(lambda each: like(each, code) - each, zero.vectors()))

    scaled = lanes.map(lambda x, by: x * (like(by, 1) / by), data.vectors(), scale.vectors())
    bounds = CodeRange(zero, from_zero(op.low), from_zero(op.high), None, (op.low, op.high))
    return Rounded(lanes, op.dtype, lanes.map(nan_to_zero, scaled), bounds, fits_int32=False)


def _apply_step(lanes: Lanes, step: Step, values: list[Expr]) -> Expr:
    code, width = lanes.code, lanes.isa.lanes
    if step.kind == "number":
        return filled(step.number, step.dtype, width)
    if step.kind == "Cast":
        return code.let(cast(step.dtype, *values))
    if step.kind in ("Min", "Max") and step.dtype.startswith("float"):
        # x86 gives the second operand if either is NaN. PyTorch and ONNX give NaN.
        a, b = values
        return code.let(tirx.Select(tirx.isnan(a), a, getattr(tirx, step.kind)(a, b)))
    if step.kind[0].isupper() or step.kind == "isnan":
        return code.let(apply_scalar(step, values))
    if step.kind in FUNCTIONS and step.dtype == "float32":
        return code.let(FUNCTIONS[step.kind](code, *values))
    by_lane = ([code.let(part(each, lane, 1)) for each in values] for lane in range(width))
    return code.let(concat([library_call(apply_scalar(step, each)) for each in by_lane]))
