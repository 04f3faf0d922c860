"""Constant codes stay codes while the model turns them into floats, in whatever steps it does that.

A cast of a byte matrix is a dequantize with a scale of 1. Shifts and gains that follow change its parameters.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge.frontend.pytorch.primitives import aten, decomposed
from bridge.frontend.pytorch.rules.registry import constant_rule
from bridge.frontend.pytorch.tape import ACTIVE, unrecorded
from bridge.frontend.pytorch.values import HALVES

BYTES = (torch.int8, torch.uint8)
_FLOATS = (torch.float32, *HALVES)
_SHORTEST_BLOCK = 8
"""Shorter blocks, with their scales and zero points, take about as much room as floats."""


class Weights(NamedTuple):
    """real = (codes - zero) * scale. The scale and the zero point broadcast against the codes."""

    codes: Tensor
    scale: Tensor = torch.tensor(1.0, dtype=torch.float32)
    zero: Tensor = torch.tensor(0.0, dtype=torch.float32)

    @unrecorded
    def as_floats(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        return ((self.codes.float() - self.zero.float()) * self.scale.float()).to(dtype).reshape(shape)


@unrecorded
def dequantized(weights: Weights, dtype: torch.dtype, shape: Sequence[int] | None = None) -> Any:
    """A handle for the real values, reshaped to `shape`. NotImplemented if they cannot stay codes."""
    tape, codes = ACTIVE.get(), weights.codes
    if codes.ndim < 2 or not codes.numel() or dtype not in _FLOATS:
        return NotImplemented
    scale, zero = (
        x.float().reshape((1,) * (codes.ndim - x.ndim) + x.shape).clone()
        for x in torch.broadcast_tensors(weights.scale, weights.zero)
    )
    apart, shared = _axes(codes, scale)
    size = math.prod(codes.shape[axis] for axis in shared)
    limits = _limits(codes)
    if size == 1 or limits is None or not (scale.isfinite().all() and zero.isfinite().all()):
        return NotImplemented
    order, groups = apart + shared, codes.shape[apart[-1]] if scale.numel() > 1 and len(apart) > 1 else 1
    ordered = codes.permute(order)
    matrix = tape.value(ordered.reshape(-1, groups * size).to(limits[2]))
    tape.owned.add(matrix.example.untyped_storage())
    blocks = [1 if axis in shared else extent for axis, extent in enumerate(codes.shape)]
    parameters = (tape.value(x.expand(blocks).permute(order).reshape(-1, groups)) for x in (scale, zero))
    value = tape.emit(
        decomposed.dequantize_per_channel_group.default, matrix, *parameters, *limits, size, torch.float32
    )

    back = sorted(range(codes.ndim), key=order.__getitem__)
    if back != sorted(back):
        if value.shape != ordered.shape:
            value = tape.emit(aten.reshape.default, value, list(ordered.shape))
        value = tape.emit(aten.permute.default, value, back)
    if list(value.shape) != (shape := list(shape or codes.shape)):
        value = tape.emit(aten.reshape.default, value, shape)
    own = matrix.example.view(ordered.shape).permute(back)
    value.node.meta.setdefault("weights", Weights(own, scale, zero))
    return tape.handle(value, dtype=dtype)


def _axes(codes: Tensor, scale: Tensor) -> tuple[list[int], list[int]]:
    """The axes that tell one block from another, and those within a block."""
    axes = list(range(codes.ndim))
    if scale.numel() == 1:  # A transposed matrix is taken as it lies, which saves a copy.
        axes = axes[::-1] if codes.ndim == 2 and not codes.is_contiguous() else axes
        return axes[:-1], axes[-1:]
    first = next((axis for axis in axes if scale.shape[axis] < codes.shape[axis]), codes.ndim)
    shared = [axis for axis in axes[first:] if scale.shape[axis] == 1]
    return [axis for axis in axes if axis not in shared], shared


def _limits(codes: Tensor) -> tuple[int, int, torch.dtype] | None:
    """The narrowest signed or unsigned range that holds the codes. A declared range is no promise."""
    least, most = (int(end) for end in codes.permute(codes.dim_order()).aminmax())
    for bits in range(1, 9):
        if least >= 0 and most < 2**bits:
            return 0, 2**bits - 1, torch.int8 if codes.dtype == torch.int8 and bits < 8 else torch.uint8
        if -(2 ** (bits - 1)) <= least and most < 2 ** (bits - 1):
            return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, torch.int8
    return None


def _behind(x: Tensor) -> Weights | None:
    """Those of which a handle is a reshape."""
    node = ACTIVE.get().value(x).node
    while (found := node.meta.get("weights")) is None and node.target is aten.reshape.default:
        node = node.args[0]
    return found


@unrecorded
def filters_as_rows(filters: Tensor) -> Tensor | None:
    """A convolution's weights as (filters, taps * channels), if they are in blocks of channels."""
    count, channels, *kernel = filters.shape
    if not ACTIVE.get().memory.is_traced(filters) or (found := _behind(filters)) is None:
        return None
    if found.codes.shape == filters.shape:
        found = Weights(*(x.unsqueeze(1) for x in found))
    shape = found.codes.shape
    if (shape[0], *shape[3:]) != (count, *kernel) or found.scale.shape[2] != 1 or shape[2] < _SHORTEST_BLOCK:
        return None
    parts = (
        x.expand(*shape[:2], -1, *kernel).movedim((1, 2), (-2, -1)).reshape(count, -1, x.shape[2])
        for x in found
    )
    return dequantized(Weights(*parts), torch.float32, (count, channels * math.prod(kernel)))


def _weights_of(x: Any) -> Weights | None:
    tape = ACTIVE.get()
    if not isinstance(x, Tensor) or x.ndim < 2:
        return None
    if not tape.memory.is_traced(x):
        return Weights(x) if x.dtype in BYTES else None
    found = _behind(x)
    if found is None or found.codes.shape == x.shape:
        return found
    if found.scale.numel() > 1:
        return None
    return Weights(found.codes.reshape(x.shape), found.scale.reshape(()), found.zero.reshape(()))


@constant_rule("_to_copy")
def _cast(x: Tensor, dtype: torch.dtype | None, **_: Any) -> Any:
    return dequantized(Weights(ACTIVE.get().example(x)), dtype) if x.dtype in BYTES else NotImplemented


@constant_rule("clamp")
def _clamp(x: Tensor, low: Any, high: Any) -> Any:
    """Fake quantization leaves its codes in a float tensor."""
    if x.dtype not in _FLOATS or not (isinstance(low, int) and isinstance(high, int)):
        return NotImplemented
    codes = ACTIVE.get().example(x).clamp(low, high)
    is_whole = high - low < 256 and torch.equal(codes, codes.round())
    return dequantized(Weights(codes), x.dtype) if is_whole else NotImplemented


def _operands(a: Any, b: Any) -> tuple[Weights, Tensor] | None:
    """The weights in `a`, and `b` if it leaves their shape as it is."""
    if torch.result_type(a, b) not in _FLOATS or (weights := _weights_of(a)) is None:
        return None
    other = ACTIVE.get().example(b) if isinstance(b, Tensor) else torch.tensor(b, dtype=torch.float32)
    pairs = zip(reversed(other.shape), reversed(a.shape), strict=False)
    fits = other.ndim <= a.ndim and other.numel() < a.numel() and all(n in (1, own) for n, own in pairs)
    return (weights, other.float()) if fits else None


@constant_rule("mul.Tensor mul.Scalar")
def _multiply(a: Any, b: Any) -> Any:
    if (found := _operands(a, b) or _operands(b, a)) is None:
        return NotImplemented
    weights, gain = found
    return dequantized(weights._replace(scale=weights.scale * gain), torch.result_type(a, b))


@constant_rule("add.Tensor add.Scalar")
def _add(a: Any, b: Any, alpha: float) -> Any:
    if (found := _operands(a, b)) is None:
        return NotImplemented
    weights, shift = found
    zero = weights.zero - alpha * shift / weights.scale
    return dequantized(weights._replace(zero=zero), torch.result_type(a, b))


constant_rule("sub.Tensor sub.Scalar")(lambda a, b, alpha: _add(a, b, -alpha))
