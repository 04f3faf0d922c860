"""Element types, by NumPy's names."""

import functools

import numpy as np

from bridge.relay_ops.errors import ArtifactError

HALF_DTYPES = ("bfloat16", "float16")
"""A model may take, return and store these. It computes in float32."""

DTYPES = (
    *("bool", *HALF_DTYPES, "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
"""Those that a model's inputs, outputs and constants may have."""


def is_float(dtype: str | np.dtype) -> bool:
    """NumPy's own test does not know bfloat16."""
    return "float" in str(dtype)


def stored_as(dtype: str) -> str:
    """Kernels hold a 16-bit float as its bits."""
    return "uint16" if dtype in HALF_DTYPES else dtype


@functools.cache
def size_of(dtype: str) -> int:
    return np.dtype(stored_as(dtype)).itemsize


def numpy_dtype(dtype: str) -> np.dtype:
    """ml_dtypes is imported only for bfloat16, so that other models run with NumPy alone."""
    if dtype != "bfloat16":
        return np.dtype(dtype)
    try:
        import ml_dtypes
    except ImportError:
        raise ArtifactError(
            "A model that takes or returns bfloat16 needs the package ml_dtypes: pip install ml_dtypes"
        ) from None
    return np.dtype(ml_dtypes.bfloat16)
