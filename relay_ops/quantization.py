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
    block_size: int | None = None
    """If set, each run of this many codes along `axis` has a scale of its own, and the last run may be short.

    The scale then has the tensor's rank, and may be any finite number. The zero point has the scale's shape or is
    a scalar, and is float32 where it is not a code.
    """

    @staticmethod
    def of(
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        dtype: str = "uint8",
        axis: int | None = None,
        low: int | None = None,
        high: int | None = None,
        block_size: int | None = None,
    ) -> Quantization:
        """Check and normalize. `axis` counts from the front; the range defaults to the dtype's."""
        if isinstance(scale, float) and isinstance(zero_point, int) and not block_size:
            return _of_numbers(scale, zero_point, dtype, low, high)
        if dtype not in CODE_DTYPES:
            raise UnsupportedModelError(f"{dtype} codes are not supported; quantize to uint8 or int8")
        limits = np.iinfo(dtype)
        low, high = int(limits.min if low is None else low), int(limits.max if high is None else high)
        if not limits.min <= low <= high <= limits.max:
            raise UnsupportedModelError(f"the range {low}..{high} does not fit {dtype}; correct the qconfig")
        if block_size:
            return Quantization(*_of_blocks(scale, zero_point, dtype), dtype, axis, low, high, block_size)
        scales, zeros = np.asarray(scale, "float32").ravel(), np.asarray(zero_point).ravel()
        if (unusable := ~_is_positive(scales)).any():
            raise UnsupportedModelError(
                f"a scale is {scales[unusable][0]}, but must be positive and finite; calibrate again"
            )
        if not _are_codes(zeros, dtype):
            raise UnsupportedModelError(f"a zero point is not a {dtype} code; calibrate the model again")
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
    def zero_points(self) -> np.ndarray:
        """A scalar if all channels have the same one."""
        first = np.array(self.zero_point.flat[0])
        return first if (self.zero_point == first).all() else self.zero_point

    @property
    def bits(self) -> int:
        return max((self.high - self.low).bit_length(), 1)

    @property
    def reach(self) -> int:
        """The largest distance between any code of the dtype and a zero point."""
        return reach(self.dtype, self.zero_point)

    def same_meaning(self, other: Quantization) -> bool:
        """Whether each code stands for the same real number in both; the ranges may differ."""
        return (
            (self.dtype, self.axis, self.block_size) == (other.dtype, other.axis, other.block_size)
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )

    def permuted(self, order: tuple[int, ...]) -> Quantization:
        """The parameters of the tensor transposed by `order`."""
        if self.axis is None:
            return self
        moved = replace(self, axis=order.index(self.axis))
        if not self.block_size:
            return moved
        zeros = self.zero_point.transpose(order) if self.zero_point.ndim else self.zero_point
        return replace(moved, scale=self.scale.transpose(order), zero_point=zeros)

    def without_blocks(self) -> Quantization | None:
        """The same, per channel or per tensor, if the blocks are whole channels."""
        if not self.block_size:
            return self
        varying = [axis for axis, extent in enumerate(self.scale.shape) if extent > 1]
        is_plain = self.zero_point.dtype == "int32" and _is_positive(self.scale).all()
        if not is_plain or len(varying) > 1 or self.axis in varying:
            return None
        axis = varying[0] if varying else None
        return Quantization.of(self.scale, self.zero_point, self.dtype, axis, self.low, self.high)

    def in_blocks(self, shape: tuple[int, ...], axis: int, size: int) -> Quantization:
        """The same, in blocks of `size` along `axis`. None of them may span two scales."""
        starts = np.arange(0, shape[axis], size) // (self.block_size or shape[axis])

        def spread(values: np.ndarray) -> np.ndarray:
            if not self.block_size:
                whole = (*shape[:axis], 1, *shape[axis + 1 :])
                values = np.broadcast_to(along(values, self.axis, len(shape)), whole)
            return values.take(starts, axis) if values.ndim else values

        parts = (spread(self.scale), spread(self.zero_point))
        return Quantization.of(*parts, self.dtype, axis, self.low, self.high, size)


def _is_positive(scales: np.ndarray) -> np.ndarray:
    return np.isfinite(scales) & (scales >= np.finfo("float32").tiny)


def _are_codes(values: np.ndarray, dtype: str) -> bool:
    limits = np.iinfo(dtype)
    is_whole = values.dtype.kind in "iu" or (values == np.rint(values)).all()
    return bool(is_whole and limits.min <= values.min(initial=0) and values.max(initial=0) <= limits.max)


def _of_blocks(scale: ArrayLike, zero_point: ArrayLike, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    scales, zeros = np.asarray(scale, "float32"), np.asarray(zero_point)
    if not (np.isfinite(scales).all() and np.isfinite(zeros).all()):
        raise UnsupportedModelError("a block's scale or zero point is not finite; quantize the model again")
    zeros = zeros.astype("int32" if _are_codes(zeros, dtype) else "float32", copy=False)
    if zeros.min() == zeros.max():
        return scales, np.array(zeros.flat[0])
    return scales, np.broadcast_to(zeros, scales.shape)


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
