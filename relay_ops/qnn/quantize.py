"""Between real numbers and codes: equations (1) and (2) of docs/arithmetic.md."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from tvm import tirx

from bridge.relay_ops.qnn.base import PointwiseOp, Type, register
from bridge.relay_ops.qnn.rounding import centered, code_constants, nan_to_zero, to_code
from bridge.relay_ops.quantization import Quantization, along


def _fits(parameters: Quantization, shape: tuple[int, ...]) -> bool:
    axis = parameters.axis
    return axis is None or shape[axis : axis + 1] == parameters.scale.shape


@register
@dataclass(frozen=True, eq=False)
class Quantize(PointwiseOp):
    """float32 to the nearest code, ties to even."""

    name = "qnn.quantize"
    output: Quantization

    def result_type(self, data: Type) -> Type:
        self.require(data.dtype == "float32" and self.output.dtype != "int32", "float32, to 8 or 16 bits")
        self.require(_fits(self.output, data.shape), "one scale for each channel")
        return Type(data.shape, self.output.dtype)

    def reference(self, data: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.output.round_steps(data * self.constants(data.ndim)[0])

    def constants(self, rank: int) -> list[np.ndarray]:
        inverse = np.asarray(np.float32(1) / self.output.scale)
        return [along(inverse, self.output.axis, rank), *code_constants(self.output, rank)]

    def element(self, value: tirx.Expr, inverse: tirx.Expr, *code: tirx.Expr) -> tirx.Expr:
        return to_code(self.output.dtype, nan_to_zero(value) * inverse, *code)

    def permuted(self, order: tuple[int, ...]) -> Self:
        return type(self)(self.output.permuted(order))

    @property
    def uniform(self) -> bool:
        return self.output.per_tensor


@register
@dataclass(frozen=True, eq=False)
class Dequantize(PointwiseOp):
    """Codes, or a product's int32 totals, to float32."""

    name = "qnn.dequantize"
    input: Quantization

    def result_type(self, data: Type) -> Type:
        self.require(data.dtype == self.input.dtype, f"{self.input.dtype} codes here, not {data.dtype}")
        self.require(_fits(self.input, data.shape), "one scale for each channel")
        return Type(data.shape, "float32")

    def reference(self, data: np.ndarray) -> np.ndarray:
        scale, zero_point = self.constants(data.ndim)
        return np.asarray((data.astype("int32") - zero_point).astype("float32") * scale)

    def constants(self, rank: int) -> list[np.ndarray]:
        return [along(each, self.input.axis, rank) for each in (self.input.scale, self.input.zero_point)]

    def element(self, code: tirx.Expr, scale: tirx.Expr, zero_point: tirx.Expr) -> tirx.Expr:
        return centered(code, zero_point).astype("float32") * scale

    def permuted(self, order: tuple[int, ...]) -> Self:
        return type(self)(self.input.permuted(order))

    @property
    def uniform(self) -> bool:
        return self.input.per_tensor
