"""How integer codes stand for real numbers: real = (code - zero_point) * scale."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from bridge.relay_ops.errors import UnsupportedModelError

CODE_DTYPES = ("uint8", "int8", "uint16", "int16", "int32")
BYTE_DTYPES = ("uint8", "int8")


@dataclass(frozen=True, eq=False)
class Quantization:
    """Scale and zero point are scalars, or vectors along `axis`. Codes lie in `low`..`high`."""

    scale: np.ndarray
    zero_point: np.ndarray
    dtype: str
    axis: int | None
    low: int
    high: int

    @staticmethod
    def of(
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        dtype: str = "uint8",
        axis: int | None = None,
        low: int | None = None,
        high: int | None = None,
    ) -> Quantization:
        """Check and normalize. `axis` counts from the front; the range defaults to the dtype's."""
        if isinstance(scale, float) and isinstance(zero_point, int):
            return _of_numbers(scale, zero_point, dtype, low, high)
        if dtype not in CODE_DTYPES:
            raise UnsupportedModelError(f"{dtype} codes are not supported; quantize to uint8 or int8")
        scales, zeros = np.asarray(scale, "float32").ravel(), np.asarray(zero_point).ravel()
        unusable = ~(np.isfinite(scales) & (scales >= np.finfo("float32").tiny))
        if unusable.any():
            raise UnsupportedModelError(
                f"a scale is {scales[unusable][0]}, but must be positive and finite; calibrate again"
            )
        limits = np.iinfo(dtype)
        if ((zeros < limits.min) | (zeros > limits.max) | (zeros != np.rint(zeros))).any():
            raise UnsupportedModelError(f"a zero point is not a {dtype} code; calibrate the model again")
        low, high = int(limits.min if low is None else low), int(limits.max if high is None else high)
        if not limits.min <= low <= high <= limits.max:
            raise UnsupportedModelError(f"the range {low}..{high} does not fit {dtype}; correct the qconfig")
        scales, zeros = (np.array(array) for array in np.broadcast_arrays(scales, zeros.astype("int32")))
        if (scales == scales[0]).all() and (zeros == zeros[0]).all():
            return Quantization(np.array(scales[0]), np.array(zeros[0]), dtype, None, low, high)
        if axis is None or axis < 0:
            raise ValueError("per-channel parameters need an axis, counted from the front")
        return Quantization(scales, zeros, dtype, axis, low, high)

    @property
    def per_tensor(self) -> bool:
        return self.axis is None

    @property
    def reach(self) -> int:
        """The largest distance between any code of the dtype and a zero point."""
        return reach(self.dtype, self.zero_point)

    def same_meaning(self, other: Quantization) -> bool:
        """Whether each code stands for the same real number in both; the ranges may differ."""
        return (
            (self.dtype, self.axis) == (other.dtype, other.axis)
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )

    def permuted(self, order: tuple[int, ...]) -> Quantization:
        """The parameters of the tensor transposed by `order`."""
        return self if self.axis is None else replace(self, axis=order.index(self.axis))


def along(values: np.ndarray, axis: int | None, rank: int) -> np.ndarray:
    """Shape a per-channel vector to broadcast along `axis` of a tensor of this rank."""
    if axis is None or values.ndim == 0:
        return values
    return values.reshape((-1,) + (1,) * (rank - axis - 1))


def reach(dtype: str, zero_point: ArrayLike) -> int:
    limits = np.iinfo(dtype)
    return max(int(limits.max) - int(np.min(zero_point)), int(np.max(zero_point)) - int(limits.min))


@functools.lru_cache(4096)
def _of_numbers(scale: float, zero_point: int, dtype: str, low: int | None, high: int | None) -> Quantization:
    """Every pass reads the same few again."""
    return Quantization.of(np.array(scale), zero_point, dtype, None, low, high)
