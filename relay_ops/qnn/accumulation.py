"""Exact sums of products: equations (3) and (8) of docs/arithmetic.md."""

import numpy as np

INT32_MAX = 2**31 - 1


def exact_matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """float64 holds these sums exactly, and has a fast product where integers have none."""
    return (left.astype("float64") @ right.astype("float64")).astype("int64").astype("int32")


def heaviest_filter(centered_weights: np.ndarray) -> int:
    """The largest sum of magnitudes over one output channel. Times the input's reach, it bounds an accumulator."""
    return int(np.abs(centered_weights).reshape(len(centered_weights), -1).sum(1, dtype="int64").max())


def exact_fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """a * b + c in float32, rounded once.

    The product is exact in float64. The sum is rounded to odd there, which makes its second rounding harmless.
    """
    with np.errstate(all="ignore"):
        product = a.astype("float64") * b
        total = product + c
        part = total - product
        error = (product - (total - part)) + (c - part)
        moves = (np.abs(error) > 0) & (total.view("int64") & 1 == 0)
        total[moves] = np.nextafter(total[moves], np.copysign(np.inf, error[moves]))
        return total.astype("float32")
