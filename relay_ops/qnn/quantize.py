"""Between real numbers and codes: equations (1) and (2) of docs/arithmetic.md."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from bridge.relay_ops.formula import Step, dequantize, quantize
from bridge.relay_ops.qnn.base import Type, register
from bridge.relay_ops.qnn.pointwise import PointwiseOp
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.traits import Trait


def _fits(parameters: Quantization, shape: tuple[int, ...]) -> bool:
    axis = parameters.axis
    return axis is None or (not parameters.block_size and shape[axis : axis + 1] == parameters.scale.shape)


@register
@dataclass(frozen=True, eq=False)
class Quantize(PointwiseOp):
    """float32 to the nearest code, ties to even."""

    name = "qnn.quantize"
    traits = Trait.QUANTIZES
    output: Quantization

    def formula(self, data: Step) -> Step:
        return quantize(data, self.output)

    def check(self, data: Type) -> None:
        self.require(data.dtype == "float32" and self.output.dtype != "int32", "float32, to 8 or 16 bits")
        self.require(_fits(self.output, data.shape), "one scale for each channel")

    def permuted(self, order: tuple[int, ...]) -> Self:
        return type(self)(self.output.permuted(order))


@register
@dataclass(frozen=True, eq=False)
class Dequantize(PointwiseOp):
    """Codes, or a product's int32 accumulators, to float32."""

    name = "qnn.dequantize"
    traits = Trait.DEQUANTIZES
    input: Quantization

    def formula(self, codes: Step) -> Step:
        return dequantize(codes, self.input)

    def check(self, data: Type) -> None:
        self.require(data.dtype == self.input.dtype, f"{self.input.dtype} codes here, not {data.dtype}")
        self.require(_fits(self.input, data.shape), "one scale for each channel")

    def permuted(self, order: tuple[int, ...]) -> Self:
        return type(self)(self.input.permuted(order))
