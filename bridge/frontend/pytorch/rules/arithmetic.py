"""Elementwise ops. Their operands get one dtype here, since TVM's converters promote by other rules."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.primitives import ARITHMETIC, COMPARISONS, FLOAT_FUNCTIONS, ROUNDING, aten
from bridge.frontend.pytorch.rules.registry import record, rule

Operand = Any
"""A tensor or a number."""


def _cast(dtype: torch.dtype, *operands: Operand) -> list[Tensor]:
    return [(x if isinstance(x, Tensor) else torch.tensor(x, dtype=_wide(x))).to(dtype) for x in operands]


def _wide(number: float) -> torch.dtype:
    return torch.float64 if isinstance(number, float) else torch.int64


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float32


def _binary(op: Any, a: Operand, b: Operand) -> Tensor:
    dtype = torch.result_type(a, b)
    if dtype == torch.bool:
        return record(op, *_cast(torch.int32, a, b)).bool()
    return record(op, *_cast(dtype, a, b))


def _register_binary(op: Any) -> None:
    def apply(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
        return _binary(op, a, b if alpha == 1 else b * alpha)

    rule(op)(apply)
    if "Scalar" in op.overloadpacket.overloads():
        rule(op.overloadpacket.Scalar)(apply)


for _op in ARITHMETIC + COMPARISONS:
    _register_binary(_op)
for _op in FLOAT_FUNCTIONS:
    rule(_op)(lambda x, op=_op: record(op, x.to(_floating(x.dtype))))
for _op in ROUNDING:
    rule(_op)(lambda x: NotImplemented if x.is_floating_point() else x.clone())

rule("rsub.Tensor rsub.Scalar")(
    lambda a, b, alpha: aten.sub.Tensor(*_cast(torch.result_type(a, b), b, a), alpha=alpha)
)
rule("where.self")(
    lambda mask, a, b: record(aten.where.self, mask.bool(), *_cast(torch.result_type(a, b), a, b))
)
rule("masked_fill.Scalar masked_fill.Tensor")(
    lambda x, mask, value: torch.where(mask, *_cast(x.dtype, value), x)
)
rule("bitwise_not")(lambda x: x.logical_not() if x.dtype == torch.bool else NotImplemented)
rule("isnan")(lambda x: NotImplemented if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool))
rule("isinf")(lambda x: x.abs() == math.inf)
rule("gelu")(lambda x, approximate: record(aten.gelu.default, x, approximate=approximate))


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    dtype = torch.result_type(a, b)
    if rounding_mode is None:
        return record(aten.div.Tensor, *_cast(_floating(dtype), a, b))
    a, b = _cast(dtype, a, b)
    if dtype.is_floating_point and rounding_mode == "trunc":
        return (a / b).trunc()
    if dtype.is_floating_point:  # A quotient just under a whole number can round up to it.
        rest = a.fmod(b)
        return torch.where(b == 0, a / b, ((a - rest) / b - _signs_differ(rest, b).to(dtype)).round())
    quotient = record(aten.floor_divide.default, a, b)
    return quotient + _signs_differ(a - quotient * b, a) if rounding_mode == "trunc" else quotient


rule("floor_divide floor_divide.Scalar")(lambda a, b: _divide(a, b, "floor"))


def _signs_differ(rest: Tensor, other: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (other < 0))


@rule("fmod.Tensor fmod.Scalar")
def _truncated_remainder(a: Operand, b: Operand) -> Tensor:
    a, b = _cast(torch.result_type(a, b), a, b)
    return record(aten.fmod.Tensor, a, b) if a.is_floating_point() else a - _divide(a, b, "trunc") * b


@rule("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def _remainder(a: Operand, b: Operand) -> Tensor:
    a, b = _cast(torch.result_type(a, b), a, b)
    if not a.is_floating_point():
        return a - _divide(a, b, "floor") * b
    rest = a.fmod(b)
    return torch.where(_signs_differ(rest, b), rest + b, rest)


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(base: Operand, exponent: Operand) -> Tensor:
    dtype = torch.result_type(base, exponent)
    x, y = _cast(dtype, base, exponent)
    if not isinstance(exponent, Tensor) and exponent in (1, 2, 3, 4):
        return math.prod([x] * (int(exponent) - 1), start=x.clone())
    if not isinstance(exponent, Tensor) and exponent in (0.5, -0.5):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if not dtype.is_floating_point:
        return record(aten.pow.Tensor_Tensor, x.double(), y.double()).to(dtype)
    return record(aten.pow.Tensor_Tensor, x, y)


@rule("clamp clamp.Tensor hardtanh")
def _clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    if (
        x.is_floating_point()
        and isinstance(low, int | float)
        and isinstance(high, int | float)
        and low <= high
    ):
        return record(aten.hardtanh.default, x, float(low), float(high))
    x = x if low is None else _binary(aten.maximum.default, x, low)
    return x if high is None else _binary(aten.minimum.default, x, high)


rule("clamp_min clamp_min.Tensor")(lambda x, low: _clamp(x, low, None))
rule("clamp_max clamp_max.Tensor")(lambda x, high: _clamp(x, None, high))
rule("leaky_relu")(lambda x, slope: record(aten.leaky_relu.default, x, float(slope)))
rule("round.decimals")(lambda x, decimals: (x * 10.0**decimals).round() / 10.0**decimals)
rule("fmax")(lambda a, b: torch.where(a.isnan() | (b > a), b, a))
rule("fmin")(lambda a, b: torch.where(a.isnan() | (b < a), b, a))
rule("exp2")(lambda x: 2.0**x)
rule("erfc")(lambda x: 1 - x.erf())
rule("atan2")(lambda a, b: record(aten.atan2.default, *_cast(_floating(torch.result_type(a, b)), a, b)))


@rule("hypot")
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    length = (a.double() ** 2 + b.double() ** 2).sqrt().to(torch.result_type(a, b))
    return torch.where(a.isinf() | b.isinf(), math.inf, length)


@rule("log1p")
def _log1p(x: Tensor) -> Tensor:
    """Near 0, where adding 1 would lose digits, this and expm1 use their series."""
    return torch.where(
        x.abs() < 0.05, x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x / 5)))), (x + 1).log()
    )


@rule("expm1")
def _expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.05, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), x.exp() - 1)
