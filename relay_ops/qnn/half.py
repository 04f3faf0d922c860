"""Between float32 and the 16-bit floats, by integer steps on their bits.

TVM's own cast to bfloat16 turns some NaNs into numbers, and each target's casts keep other bits of a NaN.
No step here reads or gives a subnormal float32, so a processor that flushes those gives the same result.
"""

from dataclasses import dataclass

from bridge.relay_ops.dtypes import HALF_DTYPES
from bridge.relay_ops.formula import Step, cast, number, reinterpret, to_float, where
from bridge.relay_ops.qnn.base import Type, register
from bridge.relay_ops.qnn.pointwise import PointwiseOp

_INFINITY, _HALF_INFINITY = 0x7F800000, 0x7C00
_NAN = {"bfloat16": 0x7FC0, "float16": 0x7E00}
_DROPPED = 13
"""The bits of a float32's fraction that a float16 lacks."""
_REBIAS = (127 - 15) << 23
"""Between the exponents of the two, in a float32's field."""
_LEAST_NORMAL = 1 << 10
_ONE_HALF = 0x3F000000


@register
@dataclass(frozen=True, eq=False)
class Widen(PointwiseOp):
    """A 16-bit float, or its bits as uint16, to the equal float32."""

    name = "qnn.widen"
    dtype: str

    def formula(self, data: Step) -> Step:
        bits = cast(reinterpret(data, "uint16"), "uint32")
        if self.dtype == "bfloat16":
            return reinterpret(bits << 16, "float32")
        size = bits & 0x7FFF
        normal = (size << _DROPPED) + _REBIAS
        subnormal = reinterpret(to_float(cast(size, "int32")) * number(2.0**-24), "uint32")
        wide = where(size < _HALF_INFINITY, normal, normal + _REBIAS)
        return reinterpret(where(size < _LEAST_NORMAL, subnormal, wide) | (bits & 0x8000) << 16, "float32")

    def check(self, data: Type) -> None:
        self.require(self.dtype in HALF_DTYPES and data.dtype in (self.dtype, "uint16"), "16-bit floats")


@register
@dataclass(frozen=True, eq=False)
class Narrow(PointwiseOp):
    """float32 to the nearest 16-bit float, ties to even. Every NaN gives the same quiet one."""

    name = "qnn.narrow"
    dtype: str

    def formula(self, data: Step) -> Step:
        bits = reinterpret(data, "uint32")
        size = bits & 0x7FFFFFFF
        if self.dtype == "bfloat16":
            narrow = _rounded_shift(bits, 16)
        else:
            normal = _rounded_shift(size - _REBIAS, _DROPPED)
            # Floats just above 0.5 are as far apart as the subnormals, so the sum rounds to one.
            subnormal = reinterpret(reinterpret(size, "float32") + number(0.5), "uint32") - _ONE_HALF
            large = where(normal < _HALF_INFINITY, normal, _HALF_INFINITY)
            narrow = where(size < _REBIAS + (_LEAST_NORMAL << _DROPPED), subnormal, large)
            narrow |= bits >> 16 & 0x8000
        return reinterpret(cast(where(size > _INFINITY, _NAN[self.dtype], narrow), "uint16"), self.dtype)

    def check(self, data: Type) -> None:
        self.require(data.dtype == "float32" and self.dtype in HALF_DTYPES, "float32, to a 16-bit float")


def _rounded_shift(bits: Step, count: int) -> Step:
    """Ties go to even. A carry out of the fraction raises the exponent, as it should."""
    return (bits + (2 ** (count - 1) - 1) + (bits >> count & 1)) >> count
