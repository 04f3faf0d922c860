"""Sum and product of two quantized tensors: equations (5) and (6) of docs/arithmetic.md."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from bridge.relay_ops.qnn.base import PointwiseOp, Type, register
from bridge.relay_ops.qnn.rounding import centered, code_constants, to_code
from bridge.relay_ops.quantization import BYTE_DTYPES, Quantization


@dataclass(frozen=True, eq=False)
class Binary(PointwiseOp):
    lhs: Quantization
    rhs: Quantization
    output: Quantization

    def result_type(self, lhs: Type, rhs: Type) -> Type:
        plain = all(
            each.per_tensor and each.dtype in BYTE_DTYPES for each in (self.lhs, self.rhs, self.output)
        )
        self.require(plain, "8-bit codes with one scale a tensor")
        self.require((lhs.dtype, rhs.dtype) == (self.lhs.dtype, self.rhs.dtype), "codes of the stated dtypes")
        return Type(np.broadcast_shapes(lhs.shape, rhs.shape), self.output.dtype)

    def multipliers(self) -> list[np.ndarray]:
        raise NotImplementedError

    def constants(self, rank: int) -> list[np.ndarray]:
        multipliers = [np.asarray(each, "float32") for each in self.multipliers()]
        return [self.lhs.zero_point, self.rhs.zero_point, *multipliers, *code_constants(self.output, rank)]

    def _centered(self, lhs: np.ndarray, rhs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (
            (lhs.astype("int32") - self.lhs.zero_point).astype("float32"),
            (rhs.astype("int32") - self.rhs.zero_point).astype("float32"),
        )


@register
class Add(Binary):
    """The codes of the sum of two broadcast tensors."""

    name = "qnn.add"

    def multipliers(self) -> list[np.ndarray]:
        return [each.scale / self.output.scale for each in (self.lhs, self.rhs)]

    def reference(self, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        left, right = self._centered(lhs, rhs)
        by_left, by_right = self.constants(0)[2:4]
        fused = (
            left.astype("float64") * by_left + right * by_right
        )  # float64 stands in for a fused multiply-add
        return self.output.round_steps(fused.astype("float32"))

    def element(self, lhs: tirx.Expr, rhs: tirx.Expr, *constants: tirx.Expr) -> tirx.Expr:
        lhs_zero, rhs_zero, by_left, by_right, *code = constants
        left, right = centered(lhs, lhs_zero).astype("float32"), centered(rhs, rhs_zero).astype("float32")
        fused = left.astype("float64") * by_left.astype("float64") + (right * by_right).astype("float64")
        return to_code(self.output.dtype, fused.astype("float32"), *code)


@register
class Mul(Binary):
    """The codes of the product of two broadcast tensors."""

    name = "qnn.mul"

    def multipliers(self) -> list[np.ndarray]:
        return [self.lhs.scale * self.rhs.scale * (np.float32(1) / self.output.scale)]

    def reference(self, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        left, right = self._centered(lhs, rhs)
        return self.output.round_steps(left * right * self.constants(0)[2])

    def element(self, lhs: tirx.Expr, rhs: tirx.Expr, *constants: tirx.Expr) -> tirx.Expr:
        lhs_zero, rhs_zero, multiplier, *code = constants
        product = centered(lhs, lhs_zero) * centered(rhs, rhs_zero)
        return to_code(self.output.dtype, product.astype("float32") * multiplier, *code)
