"""Batch, layer, group and instance normalization, and softmax."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.primitives import aten
from bridge.frontend.pytorch.refusals import DeclinedError
from bridge.frontend.pytorch.rules.registry import record, rule, unavailable


def _with_statistics(result: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `native_` forms also return what the backward pass needs."""
    statistics = unavailable([1], "the statistics of a normalization are not supported", torch.float32)
    return result, statistics, statistics


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = [-1] + [1] * (x.ndim - 2)
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


@rule("batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _momentum: float,
    eps: float,
    *_: Any,
) -> Tensor:
    if training and mean is not None:
        raise DeclinedError("was traced or exported in training mode; do that in eval mode")
    if training:
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    gain = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return _affine(x, gain, (0 if bias is None else bias) - mean * gain)


rule("native_batch_norm _native_batch_norm_legit")(lambda *args: _with_statistics(_batch_norm(*args)))
rule("_native_batch_norm_legit_no_training")(
    lambda *args: _with_statistics(_batch_norm(*args[:5], False, *args[5:]))
)
rule("_native_batch_norm_legit.no_stats")(
    lambda *args: _with_statistics(_batch_norm(*args[:3], None, None, *args[3:]))
)


@rule("layer_norm")
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float, *_: Any) -> Tensor:
    for size, wanted in zip(x.shape[x.ndim - len(shape) :], shape, strict=True):
        torch._check(size == wanted)
    rows = x.flatten(x.ndim - len(shape))
    weight = rows.new_ones(rows.shape[-1]) if weight is None else weight.flatten()
    bias = rows.new_zeros(rows.shape[-1]) if bias is None else bias.flatten()
    return record(aten.layer_norm.default, rows, [rows.shape[-1]], weight, bias, eps).view(x.shape)


@rule("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Tensor:
    rows = x.reshape(x.shape[0], groups, -1)
    return _affine(_layer_norm(rows, [rows.shape[-1]], None, None, eps).view(x.shape), weight, bias)


rule("native_layer_norm")(lambda *args: _with_statistics(_layer_norm(*args)))
rule("native_group_norm")(
    lambda x, weight, bias, *rest: _with_statistics(_group_norm(x, rest[-2], weight, bias, rest[-1]))
)


@rule("instance_norm")
def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    own_statistics: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Tensor:
    if own_statistics:
        return _group_norm(x, x.shape[1], weight, bias, eps)
    return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@rule("rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    power = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    x = x * (power + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x if weight is None else x * weight


rule("softmax.int")(lambda x, dim, dtype: record(aten.softmax.int, x.to(dtype=dtype), dim))
rule("log_softmax.int")(lambda x, dim, dtype: record(aten.log_softmax.int, x.to(dtype=dtype), dim))
rule("_softmax")(lambda x, dim, _: x.softmax(dim))
rule("_log_softmax")(lambda x, dim, _: x.log_softmax(dim))
