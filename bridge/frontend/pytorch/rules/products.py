"""Matrix products, attention and convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.primitives import DEQUANTIZING, aten, decomposed
from bridge.frontend.pytorch.refusals import DeclinedError
from bridge.frontend.pytorch.rules.quantization import to_float, with_scale
from bridge.frontend.pytorch.rules.registry import record, rule, varies
from bridge.frontend.pytorch.rules.weights import filters_as_rows
from bridge.frontend.pytorch.rules.windows import per_axis
from bridge.frontend.pytorch.tape import ACTIVE


@rule("matmul mm bmm mv dot", on_quantized=True)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if not (to_float(a).dtype == to_float(b).dtype == torch.float32):
        raise DeclinedError(f"a product of {a.dtype} and {b.dtype} is not supported; use float32")
    if (a.is_quantized and varies(b)) or (b.is_quantized and varies(a)):
        a, b = with_scale(a), with_scale(b)
    left, right = to_float(a), to_float(b)
    product = record(
        aten.matmul.default, left[None] if a.ndim == 1 else left, right[:, None] if b.ndim == 1 else right
    )
    product = product.squeeze(-2) if a.ndim == 1 else product
    return product.squeeze(-1) if b.ndim == 1 else product


@rule("addmm baddbmm addmv", on_quantized=True)
def _add_product(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    product = _matmul(a, b) if alpha == 1 else _matmul(a, b) * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


@rule("einsum", on_quantized=True)
def _einsum(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented  # PyTorch's permutes and bmm then get the quantized operands as they are.


def _input_for(x: Tensor, weight: Tensor) -> Tensor:
    """If the weights are quantized, quantize an input that is an elementwise function of 8-bit codes."""
    source = ACTIVE.get().value(weight).node.target
    # Weights in groups may be all that the user quantized, and then the input must stay float.
    wants_codes = source in DEQUANTIZING and source is not decomposed.dequantize_per_channel_group.default
    return with_scale(x, or_dynamic=False) if wants_codes else x


@rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 1:
        return x @ weight if bias is None else x @ weight + bias
    if x.ndim == 1:
        return _linear(x[None], weight, bias)[0]
    return record(aten.linear.default, _input_for(x, weight), weight, bias)


@rule("convolution _convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    *window, transposed, extra, groups = options[:6]
    stride, padding, dilation, extra = (per_axis(option, x.ndim - 2) for option in (*window, extra))
    if groups == 1 and not transposed and (rows := filters_as_rows(weight)) is not None:
        # No convolution kernel reads weights in blocks, and the dense one does.
        patches = _patches(x, weight.shape[2:], stride, padding, dilation)
        return record(aten.linear.default, patches, rows, bias).movedim(-1, 1).contiguous()
    x = _input_for(x, weight)
    return record(
        aten.convolution.default, x, weight, bias, stride, padding, dilation, transposed, extra, groups
    )


def _patches(
    x: Tensor, kernel: Sequence[int], stride: list[int], padding: list[int], dilation: list[int]
) -> Tensor:
    """Each window's elements as a last axis, by tap and then by channel."""
    if any(padding):
        x = aten.constant_pad_nd(x, [amount for amount in reversed(padding) for _ in range(2)])
    x = x.movedim(1, -1)
    for axis, (taps, step, gap) in reversed(list(enumerate(zip(kernel, stride, dilation, strict=True), 1))):
        starts = x.shape[axis] - gap * (taps - 1)
        x = torch.cat([aten.slice(x, axis, gap * n, gap * n + starts, step) for n in range(taps)], -1)
    return x


@rule("scaled_dot_product_attention", on_quantized=True)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        raise DeclinedError("draws random numbers; pass dropout_p=0 outside training")
    if enable_gqa:
        key, value = (_repeat_heads(tensor, query.shape[-3]) for tensor in (key, value))
    scores = (query @ key.transpose(-2, -1)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is None:
        return scores.softmax(-1) @ value
    bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else to_float(mask)
    # A fully masked query gives zeros. Patching the mask and the result keeps the softmax a standard one.
    attends = (bias != -math.inf).any(-1, keepdim=True)
    if is_causal or (not varies(attends) and attends.all()):
        return (scores + bias).softmax(-1) @ value
    return torch.where(attends, (scores + torch.where(attends, bias, 0.0)).softmax(-1) @ value, 0.0)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    *batch, groups, length, width = x.shape
    return (
        x.unsqueeze(-3)
        .expand(*batch, groups, heads // groups, length, width)
        .reshape(*batch, heads, length, width)
    )


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool, attn_mask: Any, scale: Any
) -> tuple[Tensor, None]:
    return _attention(query, key, value, attn_mask, dropout, is_causal, scale, True), None
