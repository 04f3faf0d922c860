"""The `quantized::` ops, in float. The recorder dequantizes their operands and quantizes their results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.frontend.pytorch.primitives import aten, decomposed
from bridge.frontend.pytorch.rules.quantization import fake_quantize_dynamically, to_float, with_scale
from bridge.frontend.pytorch.rules.registry import rule
from bridge.frontend.pytorch.unpacking import quantized, unpack


def _also_with_relu(names: str, function: Callable[..., Tensor]) -> None:
    """Register each op, and its fused variant with the suffix "_relu"."""
    rule(names, quantized)(function)
    twins = ("{}_relu{}{}".format(*name.partition(".")) for name in names.split())
    rule(" ".join(twins), quantized)(lambda *args: function(*args).relu())


def _linear(x: Tensor, packed: Any, *_: Any) -> Tensor:
    layer = unpack(packed)
    return F.linear(with_scale(x) if layer.weight.is_quantized else x, to_float(layer.weight), layer.bias)


def _dynamically(x: Tensor, packed: Any, reduce_range: bool) -> Tensor:
    return fake_quantize_dynamically(
        x, torch.uint8, 0, 127 if reduce_range and unpack(packed).reduces_range else 255
    )


@rule("linear_dynamic", quantized, on_quantized=True)
def _dynamic_linear(x: Tensor, packed: Any, reduce_range: bool) -> Tensor:
    layer = unpack(packed)
    return F.linear(_dynamically(x, packed, reduce_range), layer.weight.dequantize(), layer.bias)


_also_with_relu("linear", _linear)
rule("linear_relu_dynamic", quantized, on_quantized=True)(lambda *args: _dynamic_linear(*args).relu())
rule("linear_dynamic_fp16", quantized)(_linear)
rule("linear_relu_dynamic_fp16", quantized)(lambda *args: _linear(*args).relu())
rule("linear_leaky_relu", quantized)(lambda *args: F.leaky_relu(_linear(*args), args[-1]))
rule("linear_tanh", quantized)(lambda *args: _linear(*args).tanh())
rule("matmul", quantized)(lambda a, b, *_: with_scale(a) @ with_scale(b))


def _convolve(x: Tensor, packed: Any) -> Tensor:
    layer = unpack(packed)
    weight, bias, rank = layer.weight.dequantize(), layer.bias, x.ndim - 2
    if rank == 1:  # Packed as an image of one row.
        weight = weight.squeeze(2)
    window = [getter()[-rank:] for getter in (packed.stride, packed.padding, packed.dilation)]
    extra = packed.output_padding()[-rank:]
    return aten.convolution(x, weight, bias, *window, bool(packed.transpose()), extra, packed.groups())


def _convolution(x: Tensor, packed: Any, *_: Any) -> Tensor:
    return _convolve(with_scale(x), packed)


_also_with_relu("conv1d conv2d conv2d.new conv3d conv3d.new", _convolution)
_also_with_relu("conv2d_add", lambda x, other, packed, *_: _convolution(x, packed) + other)
rule("conv_transpose1d conv_transpose2d conv_transpose3d", quantized)(_convolution)


@rule(
    " ".join(f"conv{kind}{n}d_dynamic" for kind in ("", "_transpose") for n in (1, 2, 3)),
    quantized,
    on_quantized=True,
)
def _dynamic_convolution(x: Tensor, packed: Any, reduce_range: bool) -> Tensor:
    return _convolve(_dynamically(x, packed, reduce_range), packed)


def _rows(packed: Any, indices: Tensor) -> Tensor:
    """Rows of an embedding table. Its zero points are not whole numbers, so they apply after the look-up."""
    table = unpack(packed).weight
    codes = decomposed.dequantize_per_tensor(
        F.embedding(indices, table.int_repr()), 1.0, 0, 0, 255, torch.uint8
    )
    scales, zeros = (
        F.embedding(indices, parameter[:, None])
        for parameter in (table.q_per_channel_scales(), table.q_per_channel_zero_points())
    )
    return (codes - zeros) * scales


rule("embedding_byte", quantized, on_quantized=True)(lambda packed, indices, _pruned: _rows(packed, indices))


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float, *_: Any
) -> Tensor:
    return aten.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, False)


_also_with_relu("add add.Scalar add.Scalar2 add_scalar add_scalar.Tensor", lambda a, b, *_: a + b)
_also_with_relu("mul mul.Scalar mul.Scalar2 mul_scalar mul_scalar.Tensor", lambda a, b, *_: a * b)
_also_with_relu("cat", lambda tensors, dim, *_: torch.cat(tensors, dim))
_also_with_relu("batch_norm batch_norm1d batch_norm2d batch_norm3d", _batch_norm)
rule("layer_norm", quantized)(lambda *args: F.layer_norm(*args[:5]))
rule("group_norm", quantized)(lambda *args: F.group_norm(*args[:5]))
rule("instance_norm", quantized)(
    lambda x, weight, bias, eps, *_: F.group_norm(x, x.shape[1], weight, bias, eps)
)
rule("softmax", quantized)(lambda x, dim, *_: x.softmax(dim))
rule("max_pool1d", quantized)(aten.max_pool1d)
rule("max_pool2d", quantized)(aten.max_pool2d)
rule("clamp", quantized)(aten.clamp)
rule("threshold", quantized)(aten.threshold)
rule("sigmoid", quantized)(lambda x, *_: x.sigmoid())
rule("hardswish", quantized)(lambda x, *_: F.hardswish(x))
rule("leaky_relu", quantized)(lambda x, slope, *_: F.leaky_relu(x, slope))
rule("prelu", quantized)(lambda x, weight, *_: F.prelu(x, weight))
rule("elu", quantized)(lambda x, _scale, _zero_point, *options: aten.elu(x, *options))
rule("celu", quantized)(lambda x, _scale, _zero_point, alpha: F.celu(x, alpha))
rule("relu6", quantized, on_quantized=True)(lambda x, inplace: F.hardtanh(x, 0.0, 6.0, inplace))


@rule("dropout", quantized, on_quantized=True)
def _dropout(x: Tensor, _scale: float, _zero_point: int, p: float, training: bool) -> Tensor:
    """PyTorch's kernel ignores the scale and the zero point."""
    return F.dropout(to_float(x), p) if training and p else x.clone()
