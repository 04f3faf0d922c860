"""Views of tensors with open axes, or by open sizes, and writes through them."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.open_tensors import OpenTensor, twin_of
from bridge.frontend.pytorch.primitives import aten
from bridge.frontend.pytorch.rules.open_numbers import counting
from bridge.frontend.pytorch.rules.registry import extents, open_rule, record, symbols
from bridge.frontend.pytorch.tape import ACTIVE, unrecorded
from bridge.relay_ops import conditions, sizes
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ranges import Range
from bridge.relay_ops.sizes import Extent


@unrecorded
def _view(x: Tensor, *step: Any) -> Tensor:
    """`step` is a primitive and its other arguments, or nothing for an alias."""
    tape, twin = ACTIVE.get(), twin_of(x)
    base = tape.value(x)
    value = tape.emit(step[0], base, *step[1:]) if step else base
    seen = step[0](twin, *tape.at_example(step[1:])) if step else twin
    if seen.untyped_storage()._cdata != twin.untyped_storage()._cdata:
        return tape.handle(value, x.is_quantized, dtype=x.dtype)
    shape = list(map(symbols().symbolic, value.extents))
    view = OpenTensor.of(value, shape, seen, x.is_quantized, value.dtype if x.is_quantized else x.dtype)
    view.base, view.step, view.read_from = x, step, base.number
    return view


open_rule("alias detach lift_fresh")(_view)


@open_rule("clone lift_fresh_copy")
@unrecorded
def _clone(x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    layout = aten.empty_like(twin_of(x), memory_format=memory_format)
    return ACTIVE.get().handle(ACTIVE.get().value(x), x.is_quantized, layout.stride())


@open_rule("view reshape _unsafe_view _reshape_alias")
def _reshape(x: Tensor, shape: Any, *_: Any) -> Tensor:
    old, new = extents(x.shape), list(extents(shape))
    if -1 in new:
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    return _view(x) if tuple(new) == old else _view(x, aten.reshape.default, new)


@open_rule("expand")
def _expand(x: Tensor, shape: Any, implicit: bool) -> Tensor:
    old = (1,) * (len(shape) - x.ndim) + extents(x.shape)
    new = [own if wanted == -1 else wanted for own, wanted in zip(old, extents(shape), strict=True)]
    return _reshape(x, new) if tuple(new) == old else _view(x, aten.expand.default, new)


@open_rule("permute")
def _permute(x: Tensor, axes: list[int]) -> Tensor:
    order = [axis % x.ndim for axis in axes]
    return _view(x) if order == sorted(order) else _view(x, aten.permute.default, order)


@open_rule("unsqueeze")
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    shape, dim = extents(x.shape), dim % (x.ndim + 1)
    return _reshape(x, (*shape[:dim], 1, *shape[dim:]))


@open_rule("unflatten.int")
def _unflatten(x: Tensor, dim: int, parts: Any) -> Tensor:
    shape, dim, new = extents(x.shape), dim % x.ndim, list(extents(parts))
    if -1 in new:
        new[new.index(-1)] = shape[dim] // -math.prod(new)
    symbols().require(conditions.equal(math.prod(new), shape[dim]))
    return _reshape(x, (*shape[:dim], *new, *shape[dim + 1 :]))


@open_rule("squeeze squeeze.dim squeeze.dims")
def _squeeze(x: Tensor, dims: Any = None) -> Tensor:
    """An open axis stays, so it must not be 1."""
    shape = extents(x.shape)
    axes = {
        dim % max(x.ndim, 1)
        for dim in (range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims)
    }
    for extent in (extent for axis, extent in enumerate(shape) if axis in axes and sizes.is_open(extent)):
        symbols().require(conditions.unequal(extent, 1))
    return _reshape(x, [extent for axis, extent in enumerate(shape) if extent != 1 or axis not in axes])


def _take(x: Tensor, dim: int, kept: Range) -> Tensor:
    if kept == Range(0, extents(x.shape)[dim]):
        return _view(x)
    return _view(x, aten.slice.Tensor, dim % x.ndim, kept.start, kept.stop, kept.step)


def _range(x: Tensor, dim: int, *bounds: Any) -> Range:
    return Range.sliced(extents(x.shape)[dim], *extents(bounds)).settled(symbols().require)


open_rule("slice.Tensor")(lambda x, dim, *bounds: _take(x, dim, _range(x, dim, *bounds)))


@open_rule("narrow")
def _narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    size, (first, count) = extents(x.shape)[dim], extents((start, length))
    first = first + size if symbols().example(first) < 0 else first
    for condition in (conditions.at_least(first, 0), conditions.at_least(size, first + count)):
        symbols().require(condition)
    return _take(x, dim, Range(first, count))


open_rule("select.int")(lambda x, dim, index: _squeeze(_narrow(x, dim, index, 1), dim))


def _pieces(x: Tensor, dim: int, lengths: list[Extent]) -> list[Tensor]:
    symbols().require(conditions.equal(sum(lengths), extents(x.shape)[dim]))
    starts = itertools.accumulate(lengths, initial=0)
    return [_take(x, dim, Range(start, length)) for start, length in zip(starts, lengths, strict=False)]


open_rule("split_with_sizes unsafe_split_with_sizes")(
    lambda x, lengths, dim: _pieces(x, dim, list(extents(lengths)))
)


@open_rule("split.Tensor unsafe_split.Tensor")
def _split(x: Tensor, length: Any, dim: int) -> list[Tensor]:
    """The number of pieces stays that of the example."""
    size, (each,) = extents(x.shape)[dim], extents([length])
    whole = max(-(-symbols().example(size) // symbols().example(each)) - 1, 0)
    for condition in (
        conditions.at_least(size, whole * each + bool(whole)),
        conditions.at_least((whole + 1) * each, size),
    ):
        symbols().require(condition)
    return _pieces(x, dim, [*[each] * whole, size - whole * each])


@open_rule("chunk")
def _chunk(x: Tensor, count: int, dim: int) -> list[Tensor]:
    return _split(x, -(-extents(x.shape)[dim] // count), dim)


@open_rule("slice_scatter")
def _slice_scatter(x: Tensor, source: Tensor, dim: int, *bounds: Any) -> Tensor:
    return _scattered(x, source, dim % x.ndim, _range(x, dim, *bounds))


@open_rule("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    return into_base(x.clone().select(dim, index), source)[1]


def _scattered(x: Tensor, source: Tensor, dim: int, kept: Range) -> Tensor:
    size, source = extents(x.shape)[dim], source.to(x.dtype)
    if kept.step == 1:
        before, after = Range(0, kept.start), Range(kept.stop, size - kept.stop)
        return torch.cat(
            [
                *(_take(x, dim, before),) * bool(before.length),
                source,
                *(_take(x, dim, after),) * bool(after.length),
            ],
            dim,
        )
    at, end = counting(size, -kept.start), symbols().symbolic(kept.length)
    is_written = (at >= 0) & (at % kept.step == 0) & (at < end * kept.step)
    picks = torch.where(is_written, at // kept.step + symbols().symbolic(size), counting(size))
    return torch.cat([x, source], dim).index_select(dim, picks)


def into_base(target: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    """For a write to a view: the tensor behind it, and all that this then holds."""
    while True:
        if extents(result.shape) != (shape := extents(target.shape)):
            result = record(aten.expand.default, result, list(map(symbols().symbolic, shape)))
        if not isinstance(target, OpenTensor) or target.base is None:
            return target, result
        base, (op, *options) = target.base, target.step or (None,)
        if op is aten.reshape.default:
            result = result.reshape(base.shape)
        elif op is aten.permute.default:
            result = result.permute(sorted(range(base.ndim), key=options[0].__getitem__))
        elif op is aten.slice.Tensor:
            dim, start, _, step = options
            result = _scattered(base, result, dim, Range(start, shape[dim], step))
        elif op is not None:
            raise UnsupportedModelError("it writes to an expanded tensor; clone it first")
        target = base
