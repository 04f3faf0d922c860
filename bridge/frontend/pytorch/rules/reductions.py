"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.primitives import aten
from bridge.frontend.pytorch.rules.registry import record, require_fixed, rule


def _axes(x: Tensor, dims: list[int] | int | None) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims or range(x.ndim)) if x.ndim else []


def _reduce(op: Any, x: Tensor, dims: Any, keepdim: bool) -> Tensor:
    if x.dtype == torch.bool:
        return _reduce(op, x.int(), dims, keepdim).bool()
    return record(op, x, _axes(x, dims), keepdim) if x.ndim else x.clone()


def _reduce_logical(op: Any, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    """`any` and `all`. Unlike other reductions, they reduce nothing for `dims=[]`, and keep uint8."""
    truths = x != 0 if dims == [] else _reduce(op, x.bool(), dims, keepdim)
    return truths.byte() if x.dtype == torch.uint8 else truths


def _accumulator(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


@rule("sum sum.dim_IntList")
def _sum(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = _accumulator(x, dtype)
    return _reduce(aten.sum.dim_IntList, x, dims, keepdim).to(x.dtype)


@rule("mean mean.dim")
def _mean(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _reduce(aten.mean.dim, x.to(dtype=dtype), dims, keepdim)


rule("amax max")(lambda x, dims=None, keepdim=False: _reduce(aten.amax.default, x, dims, keepdim))
rule("amin min")(lambda x, dims=None, keepdim=False: _reduce(aten.amin.default, x, dims, keepdim))
rule("any any.dim any.dims")(partial(_reduce_logical, aten.amax.default))
rule("all all.dim all.dims")(partial(_reduce_logical, aten.amin.default))
rule("max.dim")(lambda x, dim, keepdim: (x.amax(dim, keepdim), x.argmax(dim, keepdim)))
rule("min.dim")(lambda x, dim, keepdim: (x.amin(dim, keepdim), x.argmin(dim, keepdim)))


def _register_search(op: Any) -> None:
    @rule(op)
    def search(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        if dim is None or not x.ndim:
            return search(x.flatten(), 0, False).view([1] * x.ndim * keepdim)
        return record(op, x.int() if x.dtype == torch.bool else x, dim % x.ndim, keepdim)


_register_search(aten.argmax.default)
_register_search(aten.argmin.default)


@rule("var_mean.correction")
def _variance_and_mean(
    x: Tensor, dims: Any, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    axes = _axes(x, dims)
    deviation, count = x - x.mean(axes, True), math.prod(x.shape[axis] for axis in axes)
    freedom = torch.sym_max(count - (1 if correction is None else correction), 0)
    return (deviation * deviation).sum(axes, keepdim) / freedom, x.mean(axes, keepdim)


rule("var.correction")(lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0])
rule("std.correction")(lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0].sqrt())


@rule("prod prod.dim_int")
def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = _accumulator(x, dtype)
    return record(aten.prod.dim_int, x.flatten() if dim is None else x, dim or 0, keepdim)


rule("cumsum")(lambda x, dim, dtype: record(aten.cumsum.default, _accumulator(x, dtype), dim % x.ndim))


@rule("topk")
def _top(x: Tensor, count: int, dim: int, largest: bool, _sorted: bool) -> Tensor:
    require_fixed(count)
    return record(aten.topk.default, x, count, dim % x.ndim, largest, True)


rule("sort sort.stable")(lambda x, dim, descending, stable=None: x.topk(x.shape[dim], dim, descending))
