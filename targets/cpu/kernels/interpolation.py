"""What the kernels that interpolate an image share."""

import functools

from tvm import tirx

from bridge.targets.cpu.vector.expressions import fma, like, splat
from bridge.targets.kernel.code import Expr, Index, index


def as_real(count: Index, lanes: int = 1) -> Expr:
    return splat(index(count).astype("float32"), lanes)


def clipped(x: Expr, last: Expr) -> Expr:
    """NaN becomes 0, so that no position is ever outside the image."""
    return tirx.Min(tirx.Max(x, like(x, 0)), last)


def blend(weights: list[Expr], values: list[Expr]) -> Expr:
    pairs = zip(weights[1:], values[1:], strict=True)
    return functools.reduce(lambda total, pair: fma(pair[0], pair[1], total), pairs, weights[0] * values[0])
