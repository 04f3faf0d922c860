"""Short formulas for gates: activations that, like SiLU and GELU, are a ReLU with a rounded corner.

    gate(x) = slope * max(x, 0) + u * P(u) / Q(u),    u = min(|x|, end)

P and Q are fitted to the model's own function, to the accuracy that its next quantization can show.
"""

import functools
from dataclasses import dataclass

import numpy as np

from bridge.relay_ops.formula import Formula, Step, absolute, fma, larger, number, smaller

DISTANCES = np.geomspace(2.0**-10, 2.0**10, 2561, dtype="float32")
"""From zero. A gate is sampled at each of these, on both sides."""
_DEGREES = ((4, 0), (5, 0), (6, 0), (7, 0), (8, 0), (3, 3), (9, 0), (3, 4), (4, 4), (5, 5))
"""Of P and Q, the cheapest first. A division costs about as much as three multiplies."""


@dataclass(frozen=True)
class Gate:
    slope: float
    corner: bytes
    """The float32 values at minus each distance."""

    @staticmethod
    def of(below: np.ndarray, above: np.ndarray) -> "Gate | None":
        """From a function's values at the distances below zero and above it."""
        slope = float(above[-1] / DISTANCES[-1])
        is_gate = np.allclose(above - below, slope * DISTANCES, 1e-6, 0) and abs(below[-1]) <= 1e-12 * abs(
            slope
        )
        return Gate(slope, below.astype("float32").tobytes()) if is_gate and 0 < abs(slope) < np.inf else None


@functools.lru_cache(256)
def short_formula(gate: Gate, error: float, is_relative: bool) -> Formula | None:
    """One that is within `error` everywhere. If that `is_relative`, it also shrinks with |x| below 1."""
    corner = np.frombuffer(gate.corner, "float32").astype("float64")
    allowed = error * (np.minimum(DISTANCES, 1) if is_relative else np.ones(len(DISTANCES)))
    count = np.flatnonzero(np.abs(corner) > allowed / 2).max(initial=0) + 2
    if not 256 <= count < len(DISTANCES):
        return None
    u, end = DISTANCES[:count], float(DISTANCES[count - 1])
    for degrees in _DEGREES:
        p, q = _fit(u.astype("float64"), corner[:count] / u, u / allowed[:count], *degrees)
        clipped = np.minimum(DISTANCES, end)
        denominator = np.polyval(q, clipped)
        ratio = np.polyval(p, clipped) / denominator
        if denominator.min() > 0 and (np.abs(clipped * ratio - corner) <= allowed).all():
            return _formula(gate.slope, end, p, q, 2 * float(np.abs(ratio).max()))
    return None


def _fit(u: np.ndarray, y: np.ndarray, weights: np.ndarray, p: int, q: int) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients, highest first, by least squares that are reweighted towards the largest error (Lawson)."""
    picks = np.unique(
        np.searchsorted(u, u[-1] * np.sin(np.linspace(0, np.pi / 2, 160)) ** 2).clip(0, len(u) - 1)
    )
    t, y, weights = u[picks] / u[-1], y[picks], weights[picks]
    system = np.hstack([np.vander(t, p + 1), -y[:, None] * np.vander(t, q + 1)[:, :-1]])
    emphasis, denominator = np.ones(len(t)), np.ones(len(t))
    for turn in range(16):
        rows = weights * np.sqrt(emphasis) / denominator
        solution = np.linalg.lstsq(system * rows[:, None], y * rows)[0]
        top, bottom = solution[: p + 1], np.append(solution[p + 1 :], 1)
        denominator = np.abs(np.polyval(bottom, t)) + 1e-12
        if turn >= 3:
            emphasis *= np.abs(np.polyval(top, t) / denominator - y) * weights + 1e-12
            emphasis /= emphasis.mean()
    top, bottom = ((each / u[-1] ** np.arange(len(each))[::-1]).astype("float32") for each in (top, bottom))
    return top, bottom


def _formula(slope: float, end: float, p: np.ndarray, q: np.ndarray, steepest: float) -> Formula:
    x = Step("operand", "float32", value=0)
    u, positive = smaller(absolute(x), number(end)), larger(x, number(0))

    def horner(coefficients: np.ndarray) -> Step:
        first, *rest = (number(float(each)) for each in coefficients)
        return functools.reduce(lambda total, coefficient: fma(total, u, coefficient), rest, first)

    ratio = Step("bounded", "float32", (horner(p) if len(q) == 1 else horner(p) / horner(q), x), steepest)
    reach = Step("bounded", "float32", (u, x), end)
    return Formula.of(fma(reach, ratio, positive if slope == 1 else positive * number(slope)))
