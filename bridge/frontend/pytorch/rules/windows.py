"""Pooling and resizing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from bridge.frontend.pytorch.primitives import aten, overloads
from bridge.frontend.pytorch.rules.indexing import along_each_axis, take
from bridge.frontend.pytorch.rules.registry import open_rule, record, require_fixed, rule, unavailable, varies


def per_axis(values: list[int] | int, rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def _register_pools(rank: int) -> None:
    max_pool, avg_pool, adaptive = (
        getattr(aten, f"{kind}_pool{rank}d").default for kind in ("max", "avg", "adaptive_avg")
    )

    def pool(op: Any, x: Tensor, *options: Any) -> Tensor:
        return record(op, x, *options) if x.ndim == rank + 2 else record(op, x[None], *options)[0]

    def window(op: Any, x: Tensor, kernel: Any, stride: Any, *rest: Any, ceil_mode: bool) -> list[Any]:
        """Drops `ceil_mode` where it has no effect, because more kernels support a pool without it."""
        sizes = [per_axis(option, rank) for option in (kernel, stride or kernel, *rest)]
        if not ceil_mode or varies(tuple(x.shape[-rank:])):
            return [*sizes, ceil_mode]
        image = torch.zeros(1, *x.shape[-rank:])
        fits = all(n + 2 * pad >= k for n, pad, k in zip(image.shape[1:], sizes[2], sizes[0], strict=True))
        return [
            *sizes,
            not fits or op(image, *sizes, True).shape != op(image, *sizes, False).shape,
        ]

    @rule(max_pool)
    @rule(f"quantized_max_pool{rank}d")
    def largest(x: Tensor, *options: Any) -> Tensor:
        return pool(max_pool, x, *window(max_pool, x, *options[:4], ceil_mode=options[4]))

    @rule(f"max_pool{rank}d_with_indices")
    def largest_with_indices(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        values = largest(x, *options)
        return values, unavailable(values.shape, "the indices of a pool are not supported")

    @rule(avg_pool)
    def average(
        x: Tensor,
        kernel: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        counts_padding: bool,
        divisor: int | None = None,
    ) -> Tensor:
        options = [*window(avg_pool, x, kernel, stride, padding, ceil_mode=ceil_mode), counts_padding]
        if divisor is None:
            return pool(avg_pool, x, *options)
        require_fixed(*x.shape[-rank:])
        ones = torch.ones(1, *x.shape[-rank:])
        return pool(avg_pool, x, *options) * (avg_pool(ones, *options, divisor) / avg_pool(ones, *options))

    @rule(adaptive)
    def adaptive_average(x: Tensor, size: list[int]) -> Tensor:
        require_fixed(*per_axis(size, rank))
        return pool(adaptive, x, per_axis(size, rank))

    if rank > 1:
        rule(f"_adaptive_avg_pool{rank}d")(adaptive_average)

    @rule(f"adaptive_max_pool{rank}d")
    def adaptive_largest(x: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
        for axis, count in enumerate(per_axis(size, rank), x.ndim - rank):
            if count == 1:
                x = x.amax(axis, keepdim=True)
                continue
            require_fixed(x.shape[axis], count)
            steps, length = torch.arange(count), x.shape[axis]
            first, last = steps * length // count, ((steps + 1) * length - 1) // count
            taps = first[:, None] + torch.arange(int((last - first).max()) + 1)
            windows = (
                x.unflatten(axis, (count, -1))
                if length % count == 0
                else take(x, axis, taps.minimum(last[:, None]))
            )
            x = windows.amax(axis + 1)
        return x, unavailable(x.shape, "the indices of a pool are not supported")


for _rank in (1, 2, 3):
    _register_pools(_rank)


def _is_plain(x: Tensor, size: list[int], factors: tuple[float | None, ...]) -> bool:
    """Whether the scale factors follow from the sizes, so that the sizes alone determine the sampling."""
    return all(
        not factor or factor * old == new for factor, old, new in zip(factors, x.shape[2:], size, strict=True)
    )


@rule("upsample_nearest2d")
def _nearest(x: Tensor, size: list[int], *factors: float | None) -> Tensor:
    if _is_plain(x, size, factors) and all(
        new % old == 0 for new, old in zip(size, x.shape[2:], strict=True)
    ):
        return record(aten.upsample_nearest2d.vec, x, size, None)
    return along_each_axis(x, lambda positions: aten.upsample_nearest2d(positions, size, *factors))


def _register_interpolation(op: Any, primitive: Any) -> None:
    @rule(op)
    def interpolate(x: Tensor, size: list[int], align_corners: bool, *factors: float | None) -> Any:
        # PyTorch's linear kernel copies an axis that keeps its size, whatever the factor. Its decomposition does not.
        if primitive is aten.upsample_bilinear2d.vec:
            sizes = zip(factors, x.shape[2:], size, strict=True)
            factors = tuple(None if old == new else factor for factor, old, new in sizes)
        if len(size) == 2 and all(n != 1 for n in size) and (align_corners or _is_plain(x, size, factors)):
            return record(primitive, x, size, align_corners, None)
        if len(size) == 1 and not align_corners and _is_plain(x, size, factors):
            return record(primitive, x.unsqueeze(2), [1, *size], False, None).squeeze(2)
        return decomposition_table[op](x, size, align_corners, *factors)


for _op in overloads("upsample_linear1d upsample_bilinear2d upsample_trilinear3d"):
    _register_interpolation(_op, aten.upsample_bilinear2d.vec)
_register_interpolation(aten.upsample_bicubic2d.default, aten.upsample_bicubic2d.vec)


@open_rule("grid_sampler")
def _open_grid_sample(x: Tensor, *options: Any) -> Any:
    """PyTorch would fix the sizes as it checks them."""
    return aten.grid_sampler_2d(x, *options) if x.ndim == 4 else NotImplemented


@rule("grid_sampler_2d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, *options: Any) -> Any:
    is_bicubic = mode == 2
    return (
        decomposition_table[aten.grid_sampler_2d.default](x, grid, mode, *options)
        if is_bicubic
        else NotImplemented
    )


@rule("_pad_circular")
def _pad_circular(x: Tensor, amounts: list[Any]) -> Tensor:
    """PyTorch writes into an empty tensor, which would hide that the result holds only the input's codes."""
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        size = x.shape[-axis]
        torch._check(before <= size and after <= size, lambda: "circular padding may wrap around only once")
        x = x.narrow(-axis, max(-before, 0), size + min(before, 0) + min(after, 0))
        ends = [x.narrow(-axis, x.shape[-axis] - before, before)] if before > 0 else []
        x = torch.cat([*ends, x, *([x.narrow(-axis, 0, after)] if after > 0 else [])], -axis)
    return x


def _register_by_factors(op: Any) -> None:
    """Decompose the op, so that it reaches the rules above. Only they may record it as a primitive."""
    rule(op)(lambda *args: op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args))


_register_by_factors(aten.upsample_nearest2d.vec)
_register_by_factors(aten.upsample_bilinear2d.vec)
_register_by_factors(aten.upsample_bicubic2d.vec)
