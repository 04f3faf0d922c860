"""What the kernels that interpolate an image share."""

import functools

from bridge.targets.cpu.vector.expressions import fma
from bridge.targets.kernel.code import Expr


def blend(weights: list[Expr], values: list[Expr]) -> Expr:
    pairs = zip(weights[1:], values[1:], strict=True)
    return functools.reduce(lambda total, pair: fma(pair[0], pair[1], total), pairs, weights[0] * values[0])
