"""Ops that pick elements by position along open axes. The positions are computed on each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.primitives import aten
from bridge.frontend.pytorch.rules.open_numbers import as_tensor
from bridge.frontend.pytorch.rules.quantization import quantize_as
from bridge.frontend.pytorch.rules.registry import extents, open_rule, record, symbols
from bridge.frontend.pytorch.tape import ACTIVE
from bridge.relay_ops import sizes
from bridge.relay_ops.conditions import at_least


def _on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a rule that only selects elements, so that a quantized tensor stays so."""

    def apply(x: Tensor, *args: Any) -> Any:
        result = function(x.dequantize() if x.is_quantized else x, *args)
        codes = ACTIVE.get().value(x).quantization
        return quantize_as(result, codes) if x.is_quantized and codes else result

    return apply


@open_rule("flip")
@_on_values
def _flip(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x


def _register_padding(kind: str, sources: Callable[[Tensor, Tensor], Tensor]) -> None:
    @open_rule(" ".join(f"{kind}_pad{rank}d" for rank in (1, 2, 3)))
    @_on_values
    def pad(x: Tensor, amounts: list[Any]) -> Tensor:
        for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
            size, *widths = extents((x.shape[-axis], before, after))
            for width in widths:
                symbols().require(at_least(size, width + 1 if kind == "reflection" else 1))
            at = torch.arange(-before, x.shape[-axis] + after)
            x = x.index_select(-axis, sources(at, as_tensor(x.shape[-axis] - 1)))
        return x


_register_padding("reflection", lambda at, last: last - (last - at.abs()).abs())
_register_padding("replication", lambda at, last: at.clamp(min=0).minimum(last))


@open_rule("constant_pad_nd")
def _pad(x: Tensor, amounts: list[Any], value: Any) -> Any:
    if not sizes.is_open(*extents(amounts)) or isinstance(value, Tensor):
        return NotImplemented
    codes = ACTIVE.get().value(x).quantization
    pad = record(aten.constant_pad_nd.default, x.dequantize() if x.is_quantized else x, amounts, value)
    return quantize_as(pad, codes) if x.is_quantized and codes else pad


def _register_nearest(name: str, offset: float) -> None:
    @open_rule(" ".join(f"{name}{rank}d" for rank in (1, 2, 3)))
    @_on_values
    def nearest(x: Tensor, size: list[Any], *factors: float | None) -> Tensor:
        pairs = list(zip(extents(x.shape[2:]), extents(size), strict=True))
        ratios = [new // old if sizes.divides(old, new) else None for old, new in pairs]
        is_whole = all(
            isinstance(ratio, int) and factor in (None, ratio)
            for ratio, factor in zip(ratios, factors, strict=True)
        )
        if is_whole and len(size) == 2:
            return record(aten.upsample_nearest2d.vec, x, size, None)
        for axis, (new, factor) in enumerate(zip(size, factors, strict=True), 2):
            # PyTorch's kernel works in float32.
            old = as_tensor(x.shape[axis])
            step = torch.tensor(1 / factor) if factor else old.float() / as_tensor(new).float()
            x = x.index_select(axis, ((torch.arange(new).float() + offset) * step).long().minimum(old - 1))
        return x


_register_nearest("upsample_nearest", 0.0)
_register_nearest("_upsample_nearest_exact", 0.5)


def _register_by_factors(name: str) -> None:
    """PyTorch would fix the sizes as it multiplies them."""

    @open_rule(f"{name}.vec")
    def resize(x: Tensor, size: list[Any] | None, *options: Any) -> Tensor:
        *corners, factors = options
        if size is None:
            size = [torch.sym_int(old * factor) for old, factor in zip(x.shape[2:], factors, strict=True)]
        return getattr(aten, name).default(x, size, *corners, *(factors or [None] * len(size)))


for _kind in ("upsample_nearest", "_upsample_nearest_exact"):
    for _rank in (1, 2, 3):
        _register_by_factors(f"{_kind}{_rank}d")
for _name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"):
    _register_by_factors(_name)


@open_rule("unfold")
@_on_values
def _unfold(x: Tensor, dim: int, length: int, step: int) -> Tensor:
    dim %= x.ndim
    symbols().require(at_least(extents(x.shape)[dim], length))
    starts = torch.arange((x.shape[dim] - length) // step + 1) * step
    windows = x.index_select(dim, (starts.unsqueeze(1) + torch.arange(length)).flatten())
    return windows.unflatten(dim, (starts.shape[0], length)).movedim(dim + 1, -1)


@open_rule("roll")
@_on_values
def _roll(x: Tensor, shifts: list[Any], dims: list[int]) -> Tensor:
    if not dims:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % as_tensor(x.shape[dim]).clamp(min=1))
    return x
