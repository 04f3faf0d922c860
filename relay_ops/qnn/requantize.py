"""The output stage of a product: equation (4) of docs/arithmetic.md."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from tvm import tirx

from bridge.relay_ops.qnn.base import PointwiseOp, Type, register
from bridge.relay_ops.qnn.rounding import code_constants, to_code
from bridge.relay_ops.quantization import BYTE_DTYPES, Quantization, along


@register
@dataclass(frozen=True, eq=False)
class Requantize(PointwiseOp):
    """int32 totals to the codes of `total * input_scale + bias`. A fused ReLU narrows the output range."""

    name = "qnn.requantize"
    input_scale: np.ndarray
    """float32 and not zero: a scalar, or a vector along `axis`, as is `bias`."""
    bias: np.ndarray
    axis: int
    output: Quantization

    def result_type(self, total: Type) -> Type:
        self.require(total.dtype == "int32", "int32 totals")
        self.require(self.output.per_tensor and self.output.dtype in BYTE_DTYPES, "one 8-bit output scale")
        shapes = {self.input_scale.shape, self.bias.shape}
        self.require(shapes <= {(), total.shape[self.axis : self.axis + 1]}, "one scale and bias a channel")
        return Type(total.shape, self.output.dtype)

    def reference(self, total: np.ndarray) -> np.ndarray:
        offset, multiplier = self.constants(total.ndim)[:2]
        return self.output.round_steps((total.astype("float32") + offset) * multiplier)

    def constants(self, rank: int) -> list[np.ndarray]:
        stage = (self.bias / self.input_scale, self.input_scale / self.output.scale)
        shaped = [along(np.asarray(each, "float32"), self.axis, rank) for each in stage]
        return shaped + code_constants(self.output, rank)

    def element(
        self, total: tirx.Expr, offset: tirx.Expr, multiplier: tirx.Expr, *code: tirx.Expr
    ) -> tirx.Expr:
        return to_code(self.output.dtype, (total.astype("float32") + offset) * multiplier, *code)

    def permuted(self, order: tuple[int, ...]) -> Self:
        return replace(self, axis=order.index(self.axis))

    @property
    def uniform(self) -> bool:
        return self.input_scale.ndim == self.bias.ndim == 0
