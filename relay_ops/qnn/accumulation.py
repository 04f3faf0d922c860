"""Exact integer sums of products: equation (3) of docs/arithmetic.md."""

import numpy as np

INT32_MAX = 2**31 - 1


def exact_matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """float64 holds these sums exactly, and has a fast product where integers have none."""
    return (left.astype("float64") @ right.astype("float64")).astype("int64").astype("int32")


def heaviest_filter(centered_weights: np.ndarray) -> int:
    """The largest sum of magnitudes over one output channel. Times the input's reach, it bounds an accumulator."""
    return int(np.abs(centered_weights).reshape(len(centered_weights), -1).sum(1, dtype="int64").max())
