"""Quantization whose scale and zero point are chosen on each call: equation (7) of docs/arithmetic.md."""

from dataclasses import dataclass

import numpy as np
from tvm import relax, te, tirx

from bridge.relay_ops.formula import Step, center, number, round_around
from bridge.relay_ops.qnn.base import QnnOp, Type, register
from bridge.relay_ops.qnn.pointwise import PointwiseOp
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.relay_ops.traits import Trait


@register
@dataclass(frozen=True, eq=False)
class ChooseParams(QnnOp):
    """float32 [scale, zero point] that map a tensor's range, widened to hold 0, onto `low`..`high`.

    NaN is passed over. An infinity makes the scale infinite, and so all that follows NaN.
    """

    name = "qnn.choose_params"
    traits = Trait.FINDS_RANGE
    low: int
    high: int
    min_scale: float = float(np.finfo("float32").tiny)

    def result_type(self, data: Type) -> Type:
        self.require(data.dtype == "float32" and self.low < self.high, "float32, and a range of codes")
        return Type((2,), "float32")

    def reference(self, data: np.ndarray) -> np.ndarray:
        least, most = np.fmin.reduce(data, None, initial=0), np.fmax.reduce(data, None, initial=0)
        scale = np.maximum((most - least) / np.float32(self.high - self.low), np.float32(self.min_scale))
        return np.array([scale, min(self.low - np.rint(least / scale), self.high)], "float32")

    def from_range(self, least: tirx.Expr, most: tirx.Expr) -> tuple[tirx.Expr, tirx.Expr]:
        """Scale and zero point, where least <= 0 <= most."""
        low, high, floor = (tirx.const(number, "float32") for number in (self.low, self.high, self.min_scale))
        scale = tirx.max((most - least) / (high - low), floor)
        return scale, tirx.min(low - tirx.nearbyint(least / scale), high)

    def lower(self, data: te.Tensor) -> te.Tensor:
        zero = tirx.const(0, "float32")

        def extreme(reduce: tirx.CommReducer, name: str) -> te.Tensor:
            axes = [te.reduce_axis((0, extent)) for extent in data.shape]
            value = data(*axes)
            return te.compute((), lambda: reduce(tirx.Select(tirx.isnan(value), zero, value), axes), name)

        least, most = tirx.min(extreme(te.min, "least")(), zero), tirx.max(extreme(te.max, "most")(), zero)
        return te.compute((2,), lambda i: tirx.Select(i == 0, *self.from_range(least, most)), "params")


def scale_and_zero_point(params: relax.Expr) -> tuple[relax.Expr, relax.Expr]:
    """The two scalars in the result of `qnn.choose_params`."""
    scale, zero = (relax.op.reshape(relax.op.strided_slice(params, [0], [i], [i + 1]), []) for i in (0, 1))
    return scale, zero


@register
@dataclass(frozen=True, eq=False)
class DynamicQuantize(PointwiseOp):
    """`qnn.quantize` with the scale and zero point as float32 operands."""

    name = "qnn.dynamic_quantize"
    traits = Trait.QUANTIZES
    dtype: str
    low: int
    high: int

    def formula(self, data: Step, scale: Step, zero_point: Step) -> Step:
        return round_around(data * (number(1) / scale), zero_point, self.dtype, self.low, self.high)

    def check(self, data: Type, scale: Type, zero_point: Type) -> None:
        self.require({data.dtype, scale.dtype, zero_point.dtype} == {"float32"}, "float32 operands")


@register
@dataclass(frozen=True, eq=False)
class DynamicDequantize(PointwiseOp):
    """`qnn.dequantize` with the scale and zero point as float32 operands."""

    name = "qnn.dynamic_dequantize"
    traits = Trait.DEQUANTIZES

    def formula(self, codes: Step, scale: Step, zero_point: Step) -> Step:
        return center(codes, zero_point) * scale

    def check(self, data: Type, scale: Type, zero_point: Type) -> None:
        self.require(data.dtype in BYTE_DTYPES, "8-bit codes")
        self.require(scale.dtype == zero_point.dtype == "float32", "a float32 scale and zero point")
