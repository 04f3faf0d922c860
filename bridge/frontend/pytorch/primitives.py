"""The few ops that capture records, and that the importer therefore has to convert."""

from collections.abc import Callable

import torch
import torch.ao.quantization.fx._decomposed  # Defines the quantized_decomposed ops.
from torch import Tensor
from torch._ops import OpOverload

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed


def overloads(names: str, namespace: object = aten) -> tuple[OpOverload, ...]:
    """The ops in a text such as "relu add.Tensor"."""
    parts = (name.partition(".") for name in names.split())
    return tuple(getattr(getattr(namespace, packet), overload or "default") for packet, _, overload in parts)


FLOAT_FUNCTIONS = overloads(
    "acos acosh asin asinh atan atanh cos cosh erf exp log log2 log10 reciprocal rsqrt sigmoid "
    "sin sinh sqrt tan tanh"
)
ROUNDING = overloads("ceil floor round trunc")
ARITHMETIC = overloads(
    "add.Tensor sub.Tensor mul.Tensor maximum minimum bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor"
)
COMPARISONS = overloads("eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor")
DEQUANTIZING = overloads(
    "dequantize_per_tensor dequantize_per_tensor.tensor dequantize_per_channel dequantize_per_token "
    "dequantize_per_channel_group",
    decomposed,
)

PRIMITIVES = frozenset(
    FLOAT_FUNCTIONS
    + ROUNDING
    + ARITHMETIC
    + COMPARISONS
    + DEQUANTIZING
    + overloads(
        "quantize_per_tensor quantize_per_tensor.tensor quantize_per_channel quantize_per_token "
        "choose_qparams.tensor",
        decomposed,
    )
    + overloads("abs neg sign isnan bitwise_not logical_not logical_and logical_or logical_xor where.self")
    + overloads("div.Tensor fmod.Tensor atan2 floor_divide pow.Tensor_Tensor")
    + overloads("relu hardtanh leaky_relu hardsigmoid hardswish silu gelu softmax.int log_softmax.int")
    + overloads("linear matmul _int_mm convolution layer_norm grid_sampler_2d")
    + overloads("upsample_nearest2d.vec upsample_bilinear2d.vec upsample_bicubic2d.vec")
    + overloads(" ".join(f"max_pool{n}d avg_pool{n}d adaptive_avg_pool{n}d" for n in (1, 2, 3)))
    + overloads("mean.dim sum.dim_IntList amax amin argmax argmin prod.dim_int cumsum topk")
    + overloads("reshape permute expand slice.Tensor cat constant_pad_nd index_select index_copy _to_copy")
)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Avoids the two divisions that trap: by zero, which an example may hold, and INT_MIN by -1."""
    return torch.where(b.long() == -1, -a, a // torch.where((b == 0) | (b.long() == -1), 1, b))


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    """PyTorch's kernel is a plain loop on a CPU without VNNI."""
    rows = a.double()
    return torch.cat([rows @ columns.double() for columns in b.split(128, 1)], 1).long().int()


def _dequantize_per_channel(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_: object
) -> Tensor:
    """Faster than PyTorch's kernel, which goes through int64 and takes a third of a network's capture."""
    shape = [-1] + [1] * (codes.ndim - axis - 1)
    steps = codes.double() if codes.itemsize > 2 else codes.float()
    if zeros is not None:
        steps -= zeros.view(shape).to(steps)
    return steps.float().mul_(scales.view(shape).float())


def _dequantize_groups(codes: Tensor, scales: Tensor, zeros: Tensor, *_: object) -> Tensor:
    """Makes one float copy of the weights, where PyTorch's kernel makes three."""
    groups = codes.float().unflatten(1, (scales.shape[1], -1))
    return groups.sub_(zeros.unsqueeze(-1)).mul_(scales.unsqueeze(-1)).flatten(1)


ON_EXAMPLES: dict[OpOverload, Callable[..., Tensor]] = {
    aten._int_mm.default: _integer_product,
    aten.floor_divide.default: _floor_divide,
    decomposed.dequantize_per_channel.default: _dequantize_per_channel,
    decomposed.dequantize_per_channel_group.default: _dequantize_groups,
}
"""Replacements for PyTorch's kernels, used to compute example values during capture."""
