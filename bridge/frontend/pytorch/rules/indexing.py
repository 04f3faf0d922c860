"""Indexing of every kind, as index_select, whose compiled form refuses an index that is out of range."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.primitives import aten, overloads
from bridge.frontend.pytorch.refusals import DeclinedError
from bridge.frontend.pytorch.rules.registry import record, require_fixed, rule, varies
from bridge.relay_ops.errors import UnsupportedModelError


@rule("index_select")
def take(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """Gather along `dim`, which the axes of `indices` replace in the result."""
    dim %= x.ndim
    taken = record(aten.index_select.default, x, dim, indices.reshape(-1))
    return taken.view(*x.shape[:dim], *(indices.shape or [1]), *x.shape[dim + 1 :])


rule("embedding")(lambda weight, indices, *_: take(weight, 0, indices).view(*indices.shape, weight.shape[-1]))


def _positions(like: Tensor, start: int = 0) -> Tensor:
    require_fixed(*like.shape)
    return torch.arange(start, start + like.numel()).view(like.shape)


def _flat_index(indices: list[Tensor], sizes: list[int]) -> Tensor:
    """One index into several axes. It is out of range wherever any of its parts is."""
    if len(indices) == 1:
        return indices[0]
    flat = indices[0].long()
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + index
    for index, size in zip(indices, sizes, strict=True):
        flat = torch.where((index >= 0) & (index < size), flat, math.prod(sizes))
    return flat


@rule("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, given: list[Tensor | None]) -> Tensor:
    indices: list[Tensor | None] = []
    for index in given:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if is_mask and varies(index):
            raise DeclinedError("its shape depends on an input's value; use torch.where")
        for size, wanted in zip(
            x.shape[len(indices) :], index.shape if index is not None and is_mask else (), strict=False
        ):
            torch._check(size == wanted)
        indices += index.nonzero().unbind(1) if index is not None and is_mask else [index]
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, sizes = list(used), [x.shape[axis] for axis in used]
    flat = _flat_index(
        [torch.where(index < 0, index + x.shape[axis], index) for axis, index in used.items()], sizes
    )
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0  # NumPy's rule for where the result goes.
    x = x.movedim(axes, list(range(first, first + len(axes)))).flatten(first, first + len(axes) - 1)
    return take(x, first, flat).view((*x.shape[:first], *flat.shape, *x.shape[first + 1 :]))


@rule("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    indices = list(torch.meshgrid(*(torch.arange(size) for size in index.shape), indexing="ij"))
    indices[dim] = index
    return take(x.flatten(), 0, _flat_index(indices, list(x.shape)))


rule("take")(lambda x, index: x.flatten()[index])


@rule("one_hot")
def _one_hot(x: Tensor, classes: int) -> Tensor:
    if classes < 0:
        raise UnsupportedModelError("its shape depends on an input's value; give num_classes")
    return (take(torch.arange(classes), 0, x).view(*x.shape, 1) == torch.arange(classes)).long()


def along_each_axis(x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """Rewrite a separable selection as one gather per axis. Running it on positions gives the indices."""
    require_fixed(*x.shape)
    moved = move(torch.arange(x.numel(), dtype=torch.float64).view(x.shape)).long()
    for axis, size in enumerate(x.shape):
        line = moved[(0,) * axis + (slice(None),) + (0,) * (x.ndim - axis - 1)]
        picked = line // math.prod(x.shape[axis + 1 :]) % size
        if not torch.equal(picked, torch.arange(size)):
            x = take(x, axis, picked)
    return x.clone()


def _register_separable(op: Any) -> None:
    rule(op)(lambda x, *options: along_each_axis(x, lambda positions: op(positions, *options)))


for _op in overloads(
    "flip upsample_nearest1d upsample_nearest3d "
    + " ".join(f"reflection_pad{n}d replication_pad{n}d _upsample_nearest_exact{n}d" for n in (1, 2, 3))
):
    _register_separable(_op)


def _merge(x: Tensor, source: Tensor, place: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply an op that overwrites fixed elements of one tensor with those of another."""
    both = torch.cat([x.flatten(), source.to(x.dtype).flatten()])
    return take(both, 0, place(_positions(x), _positions(source, x.numel()))).view(x.shape)


def _register_scatter(name: str, view: Any) -> None:
    @rule(f"{name}_scatter")
    def scatter(x: Tensor, source: Tensor, *options: Any) -> Tensor:
        require_fixed(*x.shape)
        result = x.clone()
        view(result, *options).copy_(source)
        return result


_register_scatter("slice", aten.slice.Tensor)
_register_scatter("select", aten.select.int)
_register_scatter("diagonal", aten.diagonal.default)


@rule("index_copy")
def _put(x: Tensor, dim: int, positions: Tensor, slices: Tensor) -> Tensor:
    if not x.ndim or not positions.ndim:
        raise DeclinedError("it takes a tensor and positions of one axis or more; reshape them")
    return record(aten.index_copy.default, x, dim % x.ndim, positions.long(), slices.to(x.dtype))


@rule("index_put _unsafe_index_put")
def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    if not varies(indices) and not accumulate:
        return _merge(x, values, lambda a, b: aten.index_put(a, indices, b))
    *skipped, mask = indices
    is_one_axis = mask is not None and all(index is None for index in skipped)
    if mask is not None and is_one_axis and mask.dtype in (torch.int32, torch.int64) and not accumulate:
        axis, positions = len(skipped), torch.where(mask < 0, mask + x.shape[len(skipped)], mask).flatten()
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        slices = values.expand(*before, *mask.shape, *after).reshape(*before, positions.shape[0], *after)
        return _put(x, axis, positions, slices)
    if mask is None or not is_one_axis or mask.dtype != torch.bool or values.numel() != 1:
        raise DeclinedError(
            "only fixed indices, indices along one axis, or a mask and one value, can be assigned to; use torch.where"
        )
    mask, value = mask.view(*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)), values.reshape(())
    return torch.where(mask, x + value if accumulate else value, x)


@rule("scatter.src scatter.value")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    if not isinstance(source, Tensor):
        source = torch.full(index.shape, source, dtype=x.dtype)
    if varies(index):
        raise DeclinedError("only fixed indices can be assigned to; use torch.where or one_hot")
    return _merge(x, source, lambda a, b: a.scatter(dim, index, b))


@rule("roll")
def _roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if not dims:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


rule("tril")(lambda x, k: torch.where(torch.ones(x.shape[-2:], dtype=torch.bool).tril(k), x, x.new_zeros(())))
rule("triu")(lambda x, k: torch.where(torch.ones(x.shape[-2:], dtype=torch.bool).triu(k), x, x.new_zeros(())))
