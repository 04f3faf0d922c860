"""The usual epilogue of a product: equation (4) of docs/arithmetic.md."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bridge.relay_ops.formula import Step, constant, round_to_code, to_float
from bridge.relay_ops.qnn.base import Type, register
from bridge.relay_ops.qnn.pointwise import PointwiseOp
from bridge.relay_ops.quantization import BYTE_DTYPES, Quantization


@register
@dataclass(frozen=True, eq=False)
class Requantize(PointwiseOp):
    """int32 accumulators to the codes of `accumulator * input_scale + bias`. A fused ReLU narrows the range."""

    name = "qnn.requantize"
    input_scale: np.ndarray
    """float32 and not zero: a scalar, or a vector along `axis`, as is `bias`."""
    bias: np.ndarray
    axis: int
    output: Quantization

    @property
    def offset(self) -> np.ndarray:
        """The bias, in units of the accumulator."""
        return np.asarray(self.bias / self.input_scale, "float32")

    @property
    def multiplier(self) -> np.ndarray:
        return np.asarray(self.input_scale / self.output.scale, "float32")

    def formula(self, accumulator: Step) -> Step:
        real = to_float(accumulator)
        if self.bias.any():
            real += constant(self.offset, self.axis, accumulator)
        return round_to_code(
            real * constant(self.multiplier, self.axis, accumulator), self.output, accumulator
        )

    def check(self, accumulator: Type) -> None:
        self.require(accumulator.dtype == "int32", "int32 accumulators")
        self.require(self.output.axis in (None, self.axis), "output scales on its own axis")
        self.require(self.output.dtype in BYTE_DTYPES, "an 8-bit output")
        shapes, channels = (
            {self.input_scale.shape, self.bias.shape, self.output.scale.shape},
            accumulator.shape[self.axis : self.axis + 1],
        )
        self.require(shapes <= {(), channels}, "one scale and bias a channel")

    def permuted(self, order: tuple[int, ...]) -> Self:
        return replace(self, axis=order.index(self.axis), output=self.output.permuted(order))
