"""Vector forms of the common float32 functions, to a few units in the last place. LLVM would call libm per lane.

The polynomials are Chebyshev interpolants, worked out on first use.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from bridge.targets.cpu.vector.code import VectorCode
from bridge.targets.cpu.vector.expressions import (
    any_set,
    bits_as,
    cast,
    fma,
    intrinsic,
    like,
    unary,
)
from bridge.targets.kernel.code import Code, Expr


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = Chebyshev.interpolate(np.vectorize(function), degree, domain=(low, high))
    return np.real(series.convert(kind=Polynomial).coef).tolist()


def _horner(code: Code, x: Expr, coefficients: list[float]) -> Expr:
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = code.let(fma(total, x, like(x, coefficient)))
    return total


def _with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    return intrinsic(str(x.ty), "copysign", magnitude, x)


def _exp_slope(r: float) -> float:
    return 2 * math.expm1(r) / r if r else 2.0


_ROUNDER = 1.5 * 2**23 + 126
"""Adding 1.5 * 2**23 leaves a whole number n in the low bits; 126 makes it the exponent of 2**(n - 1)."""


def _scaled_power(code: Code, shifted: Expr, r: Expr) -> Expr:
    """2**n * exp(r), given n plus the rounder."""
    twice = _horner(code, r, [2.0, *_fit(_exp_slope, -0.347, 0.347, 4)])
    return code.let(twice * bits_as("float32", bits_as("int32", shifted) << 23))


def _not_too_low(code: VectorCode, x: Expr) -> Expr:
    return code.isa.extreme("Max", like(x, -87.3), x, "second")


def exp(code: VectorCode, x: Expr) -> Expr:
    """Results below 2e-38 are zero."""
    x = code.let(code.isa.extreme("Min", like(x, 88.8), _not_too_low(code, x), "second"))
    shifted = code.let(fma(x, like(x, 1 / math.log(2)), like(x, _ROUNDER)))
    n = code.let(shifted - like(x, _ROUNDER))
    coarse = 0.693359375  # So few bits of log(2) that its product with n is exact.
    r = code.let(fma(n, like(x, coarse - math.log(2)), fma(n, like(x, -coarse), x)))
    return _scaled_power(code, shifted, r)


def exp_of_negative(code: VectorCode, x: Expr) -> Expr:
    """For a softmax. Its small results need no finer log(2), and it has no large ones."""
    x = code.let(_not_too_low(code, x))
    shifted = code.let(fma(x, like(x, 1 / math.log(2)), like(x, _ROUNDER)))
    return _scaled_power(code, shifted, code.let(fma(shifted - like(x, _ROUNDER), like(x, -math.log(2)), x)))


def _atanh_ratio(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def log(code: Code, x: Expr) -> Expr:
    """log(m * 2**e) = e * log(2) + 2 * atanh((m - 1) / (m + 1)), with m near 1."""
    is_tiny = code.let(x < like(x, 2.0**-120))
    bits = code.let(bits_as("int32", code.let(tirx.Select(is_tiny, x * 2.0**32, x))))
    e = code.let((bits - int(np.float32(0.5**0.5).view("int32"))) >> 23)
    m = code.let(bits_as("float32", bits - (e << 23)))
    ratio = code.let((m - 1.0) / (m + 1.0))
    series = ratio * _horner(code, code.let(ratio * ratio), _fit(_atanh_ratio, 0.0, 0.0295, 3))
    exponent = cast("float32", e) - tirx.Select(is_tiny, like(x, 32), like(x, 0))
    usual = tirx.And(x > like(x, 0), x < like(x, math.inf))
    unusual = tirx.Select(tirx.EQ(x, like(x, 0)), like(x, -math.inf), unary("sqrt", x))  # Infinity or NaN.
    return tirx.Select(usual, fma(exponent, like(x, math.log(2)), series), unusual)


def sigmoid(code: VectorCode, x: Expr) -> Expr:
    return like(x, 1) / (exp(code, like(x, 0) - x) + 1.0)


def _tanh_ratio(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def tanh(code: VectorCode, x: Expr) -> Expr:
    size = code.let(unary("fabs", x))
    near_zero = x * _horner(code, code.let(x * x), _fit(_tanh_ratio, 0.0, 0.25, 4))
    elsewhere = like(x, 1) - like(x, 2) / (exp(code, size + size) + 1.0)
    return tirx.Select(size < like(x, 0.5), near_zero, _with_sign_of(elsewhere, x))


_ERF_LIMIT = 3.92
"""From here on, erf is 1 in float32."""


@functools.cache
def _erf_fraction() -> tuple[list[float], list[float]]:
    """erf(x) / x as P(x * x) / Q(x * x), by least squares that are reweighted towards the relative error."""
    x = _ERF_LIMIT * np.sin(np.linspace(1e-3, math.pi / 2, 200))
    ratio, powers = np.vectorize(math.erf)(x) / x, np.vander(x * x, 6, increasing=True)
    system, denominator = np.hstack([powers, -ratio[:, None] * powers[:, 1:]]), np.ones(1)
    for _ in range(8):
        weights = 1 / (ratio * Polynomial(denominator)(x * x))
        solution = np.linalg.lstsq(system * weights[:, None], ratio * weights)[0]
        denominator = np.concatenate([[1], solution[6:]])
    return solution[:6].tolist(), denominator.tolist()


def erf(code: Code, x: Expr) -> Expr:
    square = code.let(x * x)
    numerator, denominator = (_horner(code, square, terms) for terms in _erf_fraction())
    return tirx.Select(
        square > like(x, _ERF_LIMIT**2), _with_sign_of(like(x, 1), x), x * numerator / denominator
    )


def _sine_ratio(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


@functools.cache
def _turns_per_radian() -> list[float]:
    """1 / (2 pi) as a sum of numbers of 28 bits, whose products with a float32 are exact in float64."""
    one = 2**256

    def arctangent_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1)) // (2 * k + 1) for k in range(64))

    inverse = one * one // (32 * arctangent_of_inverse(5) - 8 * arctangent_of_inverse(239))  # By Machin.
    return [(inverse >> (256 - end)) % 2**28 / 2**end for end in range(28, 197, 28)]


def _wide_angle(code: Code, x: Expr) -> Expr:
    """In float64, and small enough to be reduced there: a huge angle first loses its whole turns."""
    wide = code.register(cast("float64", x))
    is_huge = tirx.Select(unary("fabs", x) > like(x, 2.0**40), like(x, 1), like(x, 0))
    with code.when(any_set(code.let(is_huge))):
        angle = code.let(wide.value)
        products = [code.let(angle * like(angle, coefficient)) for coefficient in _turns_per_radian()]
        turns = functools.reduce(tirx.Add, [product - unary("nearbyint", product) for product in products])
        wide.set(
            tirx.Select(unary("fabs", angle) > like(angle, 2.0**40), turns * like(angle, math.tau), angle)
        )
    return code.let(wide.value)


_SMALL_ANGLE = 2.0**15


def _small_remainder(code: Code, x: Expr, half_turns: float) -> tuple[Expr, Expr]:
    """The angle less its nearest number of half turns, and an int32 whose last bit is that number's."""
    rounder = like(x, 1.5 * 2**23)
    turns = fma(x, like(x, 1 / math.pi), like(x, half_turns) if half_turns else rounder)
    shifted = code.let(turns + rounder if half_turns else turns)
    back, rest = code.let(like(x, half_turns) - (shifted - rounder)), math.pi
    for _ in range(3):  # A fused multiply-add leaves the first difference exact, and the others small.
        piece = float(np.float32(rest))
        x, rest = code.let(fma(back, like(x, piece), x)), rest - piece + math.sin(math.pi) * (rest == math.pi)
    return x, bits_as("int32", shifted)


def _large_remainder(code: Code, x: Expr, half_turns: float) -> tuple[Expr, Expr]:
    wide = _wide_angle(code, x)
    rounder = like(wide, 1.5 * 2**52)
    shifted = code.let(fma(wide, like(wide, 1 / math.pi), like(wide, half_turns)) + rounder)
    back = code.let(like(wide, half_turns) - (shifted - rounder))
    rest_of_pi = math.sin(math.pi)
    r = cast("float32", fma(back, like(wide, rest_of_pi), fma(back, like(wide, math.pi), wide)))
    return r, cast("int32", bits_as("int64", shifted))


def _sine(code: Code, x: Expr, half_turns: float) -> Expr:
    """sin(x + half_turns * pi). A lane's result does not depend on whether another's angle is large."""
    rest, turns = map(code.register, _small_remainder(code, x, half_turns))
    size = code.let(unary("fabs", x))
    with code.when(any_set(code.let(tirx.Select(size > like(x, _SMALL_ANGLE), like(x, 1), like(x, 0))))):
        for register, value in zip((rest, turns), _large_remainder(code, x, half_turns), strict=True):
            register.set(tirx.Select(size > like(x, _SMALL_ANGLE), code.let(value), register.value))
    r = code.let(rest.value)
    value = r * _horner(code, code.let(r * r), _fit(_sine_ratio, 0.0, 2.5, 5))
    return bits_as("float32", bits_as("int32", value) ^ (turns.value << 31))


def _instruction(name: str, code: Code, x: Expr) -> Expr:
    return unary(name, x)


FUNCTIONS: dict[str, Callable[[VectorCode, Expr], Expr]] = {
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "erf": erf,
    "sin": lambda code, x: _sine(code, x, 0.0),
    "cos": lambda code, x: _sine(code, x, 0.5),
    "rsqrt": lambda code, x: like(x, 1) / unary("sqrt", x),
    **{
        name: functools.partial(_instruction, name)
        for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "nearbyint")
    },
}
