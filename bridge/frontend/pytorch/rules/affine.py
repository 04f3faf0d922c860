"""Quantization with a scale for each block of any shape: torchao's ops, and PyTorch's per-token and per-group ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.ao.quantization.fx import _decomposed

from bridge.frontend.pytorch.primitives import aten, decomposed
from bridge.frontend.pytorch.propagation import RESHAPING
from bridge.frontend.pytorch.rules.registry import extents, record, rule, varies
from bridge.frontend.pytorch.rules.weights import BYTES, Weights, dequantized
from bridge.frontend.pytorch.tape import ACTIVE, unrecorded


class _Blocks(NamedTuple):
    """A view in which each block spans whole axes."""

    shape: list[Any]
    within: list[int]

    @staticmethod
    def of(x: Tensor, block: Sequence[Any]) -> _Blocks:
        blocks = _Blocks([], [])
        for size, length in zip(x.shape, block, strict=True):
            if extents([length]) not in ((1,), extents([size])):
                blocks.shape.append(size // length)
            if extents([length]) != (1,):
                blocks.within.append(len(blocks.shape))
            blocks.shape.append(length if extents([length]) != (1,) else size)
        return blocks

    def parameters(self, scale: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor]:
        shape = [1 if axis in self.within else size for axis, size in enumerate(self.shape)]
        if zero is None or 0 in extents(zero.shape):
            return scale.reshape(shape), torch.tensor(0)
        return scale.reshape(shape), zero.reshape(shape)


def _limits_of(dtype: Any, low: Any = None, high: Any = None) -> tuple[int, int]:
    """Also for the types of fewer than 8 bits, which `torch.iinfo` does not know."""
    ((unsigned, bits),) = re.findall(r"(u?)int(\d+)$", str(dtype).lower())
    least = 0 if unsigned else -(2 ** (int(bits) - 1))
    return int(least if low is None else low), int(least + 2 ** int(bits) - 1 if high is None else high)


@rule("torchao::choose_qparams_affine", on_halves=True)
def _choose(
    x: Tensor,
    mapping: str,
    block: list[Any],
    dtype: torch.dtype,
    low: Any,
    high: Any,
    eps: float | None,
    scale_dtype: torch.dtype | None,
    zero_dtype: torch.dtype | None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    (low, high), blocks = _limits_of(dtype, low, high), _Blocks.of(x, block)
    eps = torch.finfo(x.dtype).smallest_normal if eps is None else eps
    values = x.float().reshape(blocks.shape)
    if mapping == "SYMMETRIC":
        scale = (values.abs().amax(blocks.within, True) / ((high - low) / 2)).clamp(min=eps)
    else:
        least = values.amin(blocks.within, True).clamp(max=0)
        most = values.amax(blocks.within, True).clamp(min=0)
        if mapping == "ASYMMETRIC":
            scale = ((most - least) / (high - low)).clamp(min=eps)
        else:
            scale = torch.where(least / low > most / high, least / low, most / high).clamp(min=eps)
    if mapping == "ASYMMETRIC":
        # The cast to integers shows the rules below that a float zero point is a whole number.
        zero = (low - (least / scale).round()).clamp(low, high).int().to(zero_dtype or torch.int32)
    else:
        zero = torch.full_like(scale, int((high + low + 1) / 2), dtype=zero_dtype or x.dtype)
    if keepdim:
        pairs = zip(x.shape, block, strict=True)
        shape = [1 if extents([size]) == extents([length]) else size // length for size, length in pairs]
    else:
        shape = [size for axis, size in enumerate(scale.shape) if axis not in blocks.within]
    return scale.reshape(shape).to(scale_dtype or x.dtype), zero.reshape(shape)


@rule("torchao::quantize_affine", on_halves=True)
def _quantize_blocks(
    x: Tensor, block: list[Any], scale: Tensor, zero: Tensor | None, dtype: torch.dtype, low: Any, high: Any
) -> Tensor:
    blocks, limits = _Blocks.of(x, block), _limits_of(dtype, low, high)
    dtype = torch.uint8 if dtype.itemsize == 1 and _limits_of(dtype)[0] == 0 else dtype
    values, (scale, zero) = x.float().reshape(blocks.shape), blocks.parameters(scale, zero)
    codes = _convert(decomposed.quantize_per_tensor, values, scale, zero, *limits, dtype)
    if codes is None:
        codes = ((values * (1.0 / scale.float())).round() + zero).clamp(*limits).to(dtype)
    return codes.reshape(x.shape)


@rule("torchao::dequantize_affine", on_constants=True, on_halves=True)
def _dequantize_blocks(
    codes: Tensor,
    block: list[Any],
    scale: Tensor,
    zero: Tensor | None,
    _dtype: torch.dtype,
    _low: Any,
    _high: Any,
    output_dtype: Any,
) -> Tensor:
    dtype = output_dtype if isinstance(output_dtype, torch.dtype) else torch.float32  # A default is a number.
    blocks = _Blocks.of(codes, block)
    if not varies(codes, scale, zero):
        is_by_row = blocks == (list(codes.shape), [codes.ndim - 1])
        if (
            codes.ndim > 2 and is_by_row
        ):  # Otherwise the rows of a matrix would be taken for one row's groups.
            blocks = _Blocks([*codes.shape[:-1], 1, codes.shape[-1]], [codes.ndim])
        parts = (codes.reshape(blocks.shape), *blocks.parameters(scale, zero))
        weights = Weights(*map(ACTIVE.get().example, parts))
        real = NotImplemented if codes.is_floating_point() else dequantized(weights, dtype, codes.shape)
        return weights.as_floats(dtype, codes.shape) if real is NotImplemented else real
    real = _dequantize(codes.reshape(blocks.shape), *blocks.parameters(scale, zero))
    return real.reshape(codes.shape).to(dtype)


def _dequantize(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    real = None
    if codes.dtype in BYTES and varies(codes):
        real = _convert(
            decomposed.dequantize_per_tensor, codes, scale, zero, *_limits_of(codes.dtype), codes.dtype
        )
    return (codes.float() - zero.float()) * scale.float() if real is None else real


def _convert(per_tensor: Any, x: Tensor, scale: Tensor, zero: Tensor, *limits: Any) -> Tensor | None:
    """Quantize or dequantize by the primitive that fits these parameters, if one does."""
    one_scale, one_zero = _uniform(scale), _uniform(zero)
    if limits[2] not in BYTES or not x.ndim or not _is_whole(zero, limits[2]):
        return None
    if one_scale is not None and one_zero is not None:
        return per_tensor(x, one_scale, int(one_zero), *limits)
    zero = zero.float() if one_zero is None else torch.tensor(one_zero, dtype=torch.float32)
    if set(extents((*scale.shape, *zero.shape))) <= {1}:
        return record(per_tensor.tensor, x, scale.float().reshape(1), zero.reshape(1), *limits)
    if extents(scale.shape) != extents(shape := (*x.shape[:-1], 1)):
        return None
    if per_tensor is decomposed.dequantize_per_tensor:
        return record(decomposed.dequantize_per_token.default, x, scale.float(), zero, *limits, torch.float32)
    if one_zero is not None:  # PyTorch's kernel wants a zero point for each token. The importer undoes this.
        zero = _expanded(zero, shape)
    return record(decomposed.quantize_per_token.default, x, scale.float(), zero, *limits)


@unrecorded
def _expanded(number: Tensor, shape: Sequence[Any]) -> Tensor:
    tape = ACTIVE.get()
    return tape.handle(tape.emit(aten.expand.default, tape.value(number), list(shape)))


@unrecorded
def _source(x: Tensor) -> Any:
    """The node that the elements come from, or the constant."""
    tape = ACTIVE.get()
    if not varies(x):
        return tape.example(x)
    node = tape.value(x).node
    while node.target in RESHAPING:
        node = node.args[0]
    return tape.constants[node.target] if node.op == "get_attr" else node


@unrecorded
def _uniform(x: Tensor) -> float | None:
    """The number that it holds everywhere and on every call, if there is one."""
    source = _source(x)
    if not isinstance(source, Tensor) or not source.numel() or source.min() != source.max():
        return None
    return float(source.min())


@unrecorded
def _is_whole(zero: Tensor, dtype: torch.dtype) -> bool:
    """Whether a zero point can be taken for a code."""
    source = _source(zero)
    if isinstance(source, Tensor):
        return torch.equal(source.double(), source.double().round().clamp(*_limits_of(dtype)))
    while source.target is aten._to_copy.default and source.meta["val"].is_floating_point():
        source = source.args[0]
    return not source.meta["val"].is_floating_point()


@rule("quantize_per_token", decomposed)
def _quantize_tokens(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    codes = _convert(decomposed.quantize_per_tensor, x, scale, zero, low, high, dtype)
    return (x * (1.0 / scale) + zero).round().clamp(low, high).to(dtype) if codes is None else codes


@rule("dequantize_per_token", decomposed, on_constants=True, on_halves=True)
def _dequantize_tokens(codes: Tensor, scale: Tensor, zero: Tensor, *options: Any) -> Tensor:
    return _dequantize(codes, scale, zero).to(options[-1])


@rule("dequantize_per_channel_group", decomposed, on_constants=True, on_halves=True)
def _dequantize_groups(
    codes: Tensor, scale: Tensor, zero: Tensor | None, low: int, high: int, dtype: Any, size: int, output: Any
) -> Tensor:
    return _dequantize_blocks(codes, [1, min(size, codes.shape[-1])], scale, zero, dtype, low, high, output)


rule("choose_qparams_per_token", decomposed, on_halves=True)(_decomposed.choose_qparams_per_token)
rule("choose_qparams_per_token_asymmetric _choose_qparams_per_token_asymmetric_impl", decomposed)(
    _decomposed._choose_qparams_per_token_asymmetric_impl
)
