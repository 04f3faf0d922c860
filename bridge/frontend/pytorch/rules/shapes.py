"""Views, copies and joins, as view, permute, expand, slice and cat."""

from __future__ import annotations

from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.primitives import aten, overloads
from bridge.frontend.pytorch.refusals import DeclinedError
from bridge.frontend.pytorch.rules.quantization import to_float
from bridge.frontend.pytorch.rules.registry import record, rule
from bridge.frontend.pytorch.tape import ACTIVE, unrecorded


def _register_reshaping(op: Any) -> None:
    rule(op, on_quantized=True)(lambda x, *options: x.view(unrecorded(op)(x, *options).shape))


for _op in overloads("squeeze squeeze.dim squeeze.dims unsqueeze"):
    _register_reshaping(_op)

rule("_unsafe_view _reshape_alias", on_quantized=True)(lambda x, shape, *_: x.view(shape))
rule("t", on_quantized=True)(lambda x: x.transpose(0, -1))


def _record_view(op: Any, x: Tensor, view: Tensor, *options: Any, is_identity: bool) -> Tensor:
    tape = ACTIVE.get()
    if view.numel() and not tape.memory.is_scattered(x):
        tape.memory.bind(view, tape.value(x) if is_identity else tape.emit(op, tape.value(x), *options))
    return view


@rule("view reshape", on_quantized=True)
@unrecorded
def _reshape(x: Tensor, shape: list[int]) -> Tensor:
    """Even `view` copies if it must, because our strides may differ from those that PyTorch's kernels give."""
    try:
        view = x.view(shape)
    except RuntimeError:
        x = _clone(x, torch.contiguous_format)
        view = x.view(shape)
    return _record_view(aten.reshape.default, x, view, list(view.shape), is_identity=view.shape == x.shape)


@rule("expand", on_quantized=True)
@unrecorded
def _expand(x: Tensor, shape: list[int], implicit: bool) -> Tensor:
    view = x.expand(shape)
    op = aten.reshape.default if view.numel() == x.numel() else aten.expand.default
    return _record_view(op, x, view, list(view.shape), is_identity=view.shape == x.shape)


@rule("permute", on_quantized=True)
@unrecorded
def _permute(x: Tensor, axes: list[int]) -> Tensor:
    order = [axis % x.ndim for axis in axes]
    return _record_view(aten.permute.default, x, x.permute(axes), order, is_identity=order == sorted(order))


@rule("slice.Tensor", on_quantized=True)
@unrecorded
def _slice(x: Tensor, dim: int, *bounds: int | None) -> Tensor:
    view, within = aten.slice(x, dim, *bounds), slice(*bounds).indices(x.shape[dim])
    return _record_view(aten.slice.Tensor, x, view, dim % x.ndim, *within, is_identity=view.shape == x.shape)


@rule("view.dtype", on_quantized=True)
def _reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != x.dtype:
        raise DeclinedError(f"reads the bits of {x.dtype} as {dtype}; convert with .to()")
    return x.view(x.shape)


@rule("transpose.int", on_quantized=True)
def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@rule("select.int", on_quantized=True)
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    return x.narrow(dim, index, 1).squeeze(dim)


@rule("unbind.int", on_quantized=True)
def _unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@rule("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", on_quantized=True)
def _split(x: Tensor, sizes: int | list[int], dim: int) -> list[Tensor]:
    lengths = [part.shape[dim] for part in unrecorded(torch.split)(x, sizes, dim)]
    return [
        x.narrow(dim, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True)
    ]


@rule("tensor_split.tensor_indices_or_sections", on_quantized=True)
def _split_at(x: Tensor, places: Tensor, dim: int) -> tuple[Tensor, ...]:
    """PyTorch's decomposition reads the split points from memory, which bypasses the recorder."""
    return x.tensor_split([place.item() for place in places] if places.ndim else places.item(), dim)


@rule("clone lift_fresh_copy", on_quantized=True)
def _clone(x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    layout = unrecorded(aten.empty_like)(x, memory_format=memory_format)
    return ACTIVE.get().handle(ACTIVE.get().value(x), x.is_quantized, layout.stride(), x.dtype)


@rule("_to_copy", on_quantized=True)
def _convert(x: Tensor, dtype: torch.dtype | None, memory_format: Any, **_: Any) -> Tensor:
    if dtype in (None, x.dtype):
        return x.clone(memory_format=memory_format)
    x = to_float(x)
    if dtype == torch.bool:
        return x != 0
    return x if x.dtype == dtype else record(aten._to_copy.default, x, dtype=dtype)


@rule("copy", on_quantized=True)
def _copy(target: Tensor, source: Tensor, _non_blocking: bool) -> Tensor:
    return source.expand(target.shape).clone()


rule("fill.Tensor", on_quantized=True)(lambda x, value: value.to(to_float(x).dtype).expand(x.shape).clone())


def _register_creation(op: Any) -> None:
    """The op takes only a shape and a dtype from its first argument."""

    @rule(op, on_quantized=True)
    def create(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        value = ACTIVE.get().value(x)
        return op(torch.empty_strided(value.shape, value.strides, dtype=value.dtype), *args, **kwargs)


for _op in overloads(
    "empty_like zeros_like ones_like full_like new_empty new_empty_strided "
    "new_zeros new_ones new_full fill.Scalar zero"
):
    _register_creation(_op)

rule("_assert_tensor_metadata _assert_async _assert_async.msg", on_quantized=True)(lambda *_, **__: None)
rule("is_same_size", on_quantized=True)(lambda a, b: a.shape == b.shape)


@rule("cat")
def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    parts = [tensor.to(dtype) for tensor in tensors if tensor.numel()]
    return parts[0].clone() if len(parts) == 1 else record(aten.cat.default, parts, dim % parts[0].ndim)


rule("stack", on_quantized=True)(
    lambda tensors, dim: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
)


@rule("repeat", on_quantized=True)
def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    axes = list(zip(repeats, [1] * (len(repeats) - x.ndim) + list(x.shape), strict=True))
    spread = x.view([n for _, size in axes for n in (1, size)]).expand([n for axis in axes for n in axis])
    return spread.reshape([count * size for count, size in axes]).clone()


@rule("constant_pad_nd")
def _pad(x: Tensor, amounts: list[int], value: float) -> Tensor:
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        start = max(-before, 0)
        x = x.narrow(-axis, start, x.shape[-axis] - start - max(-after, 0))
    if max(amounts, default=0) <= 0:
        return x.clone()
    return record(aten.constant_pad_nd.default, x, [max(amount, 0) for amount in amounts], value)


@rule("channel_shuffle", on_quantized=True)
def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()


@rule("pixel_shuffle", on_quantized=True)
def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, _, height, width = x.shape
    blocks = x.reshape(-1, factor, factor, height, width).permute(0, 3, 1, 4, 2)
    return blocks.reshape(*batch, -1, height * factor, width * factor).clone()


@rule("pixel_unshuffle", on_quantized=True)
def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, _, height, width = x.shape
    blocks = x.reshape(-1, height // factor, factor, width // factor, factor).permute(0, 2, 4, 1, 3)
    return blocks.reshape(*batch, -1, height // factor, width // factor).clone()
