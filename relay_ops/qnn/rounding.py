"""The scalar steps that the portable lowerings share."""

import numpy as np
from tvm import tirx

from bridge.relay_ops.quantization import Quantization, along


def code_constants(output: Quantization, rank: int) -> list[np.ndarray]:
    """The arguments of `to_code`: the zero point, and the range measured from it."""
    zero = along(output.zero_point, output.axis, rank).astype("float32")
    return [zero, np.asarray(np.float32(output.low) - zero), np.asarray(np.float32(output.high) - zero)]


def to_code(dtype: str, steps: tirx.Expr, zero: tirx.Expr, low: tirx.Expr, high: tirx.Expr) -> tirx.Expr:
    """clip(rint(steps) + zero point). The bounds are whole numbers, so clipping may come first."""
    return (tirx.nearbyint(tirx.min(tirx.max(steps, low), high)) + zero).astype("int32").astype(dtype)


def nan_to_zero(value: tirx.Expr) -> tirx.Expr:
    return tirx.Select(tirx.isnan(value), tirx.const(0, "float32"), value)


def centered(code: tirx.Expr, zero_point: tirx.Expr) -> tirx.Expr:
    return code.astype("int32") - zero_point
