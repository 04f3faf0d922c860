"""Element types, by NumPy's names."""

import numpy as np

DTYPES = (
    *("bool", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
"""Those that a model's inputs, outputs and constants may have."""


def size_of(dtype: str) -> int:
    return np.dtype(dtype).itemsize
