"""Sum and product of two quantized tensors: equations (5) and (6) of docs/arithmetic.md."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bridge.relay_ops.formula import Step, center, fma, round_to_code
from bridge.relay_ops.qnn.base import Type, register
from bridge.relay_ops.qnn.pointwise import PointwiseOp
from bridge.relay_ops.quantization import BYTE_DTYPES, Quantization


@dataclass(frozen=True, eq=False)
class Binary(PointwiseOp):
    lhs: Quantization
    rhs: Quantization
    output: Quantization

    def check(self, lhs: Type, rhs: Type) -> None:
        sides = (self.lhs, self.rhs, self.output)
        is_plain = all(side.per_tensor and side.dtype in BYTE_DTYPES for side in sides)
        self.require(is_plain, "8-bit codes with one scale a tensor")
        self.require((lhs.dtype, rhs.dtype) == (self.lhs.dtype, self.rhs.dtype), "codes of the stated dtypes")


@register
class Add(Binary):
    """The codes of the sum of two broadcast tensors."""

    name = "qnn.add"

    def multipliers(self) -> list[np.ndarray]:
        return [side.scale / self.output.scale for side in (self.lhs, self.rhs)]

    def formula(self, lhs: Step, rhs: Step) -> Step:
        by_lhs, by_rhs = self.multipliers()
        real = fma(center(lhs, self.lhs.zero_point), by_lhs, center(rhs, self.rhs.zero_point) * by_rhs)
        return round_to_code(real, self.output)


@register
class Mul(Binary):
    """The codes of the product of two broadcast tensors."""

    name = "qnn.mul"

    def multipliers(self) -> list[np.ndarray]:
        return [self.lhs.scale * self.rhs.scale * (np.float32(1) / self.output.scale)]

    def formula(self, lhs: Step, rhs: Step) -> Step:
        product = center(lhs, self.lhs.zero_point) * center(rhs, self.rhs.zero_point)
        return round_to_code(product * self.multipliers()[0], self.output)
