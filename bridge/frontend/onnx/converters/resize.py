"""Resize. TVM's converter ignores `axes` and `antialias`, and takes coordinates from the rounded size."""

from collections.abc import Callable

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.registry import converts
from bridge.relay_ops.conditions import at_least
from bridge.relay_ops.ir.views import counting, scalar_of
from bridge.relay_ops.sizes import Extent, divides, is_open

op = relax.op
_ROUNDINGS: dict[str, Callable[[relax.Expr], relax.Expr]] = {
    "round_prefer_floor": lambda x: op.ceil(x - relax.const(0.5)),
    "round_prefer_ceil": lambda x: op.floor(x + relax.const(0.5)),
    "floor": op.floor,
    "ceil": op.ceil,
}
_MOST_DENOMINATOR = 1024
"""An open size times a scale with a larger one could be rounded."""
_TVM_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def _sizes_and_scales(ctx: NodeContext) -> tuple[list[Extent], list[np.float32 | None]]:
    """A scale is None where it is the ratio of two open sizes."""
    shape = ctx.shape(0)
    axes = list(ctx.attrs.get("axes") or range(len(shape)))
    scales_at = 1 if ctx.opset < 11 else 2
    sizes, scales = list(shape), list[np.float32 | None]([np.float32(1)] * len(shape))
    if ctx[scales_at] is not None and ctx.shape(scales_at) != (0,):
        for axis, scale in zip(axes, ctx.constant(scales_at, "scales"), strict=True):
            sizes[axis], scales[axis] = _scaled(shape[axis], scale), scale
        return sizes, scales
    for axis, new in zip(axes, ctx.extents(3), strict=True):
        old = shape[axis]
        ratio = new / old if not is_open(new, old) else new // old if divides(old, new) else None
        sizes[axis], scales[axis] = new, None if ratio is None or is_open(ratio) else np.float32(ratio)
    return sizes, scales


def _scaled(size: Extent, scale: np.float32) -> Extent:
    if not is_open(size):
        return int(np.floor(np.float32(size) * scale))
    times, over = float(scale).as_integer_ratio()
    return size * times // over if over <= _MOST_DENOMINATOR else size.refuse()


def _is_ratio(scale: np.float32 | None, sizes: tuple[Extent, Extent]) -> bool:
    old, new = sizes
    if scale is None or not is_open(old, new):
        return scale is None or bool(scale == np.float32(new / old))
    times, over = float(scale).as_integer_ratio()
    return bool(old * times == new * over)


def _source_positions(
    ctx: NodeContext, mode: str, old: Extent, new: Extent, scale: np.float32 | None
) -> relax.Expr:
    """In float32, step by step as ONNX Runtime finds them. With fixed sizes they fold to a constant."""
    at, first, last = (
        ctx.emit(each) for each in (counting(new, "float32"), *(scalar_of(n, "float32") for n in (old, new)))
    )
    zero, half, one, two = (ctx.emit(np.array(number, "float32")) for number in (0, 0.5, 1, 2))
    by = ctx.emit(last / first if scale is None else np.array(scale))
    centered = (at + half) / by - half
    positions = {
        "half_pixel": centered,
        "half_pixel_symmetric": centered + first / two * (one - last / (by * first)),
        "pytorch_half_pixel": op.where(op.greater(last, one), centered, zero),
        "align_corners": at * (first - one) / op.maximum(last - one, one),
        "asymmetric": at / by,
        "tf_half_pixel_for_nn": (at + half) / by,
    }
    require(mode in positions, f"its coordinate_transformation_mode {mode!r} is not supported")
    return ctx.emit(op.minimum(op.maximum(positions[mode], zero), first - one))


@converts("Resize")
def _resize(ctx: NodeContext) -> Value:
    shape, method = ctx.shape(0), ctx.attrs.text("mode", "nearest")
    is_old = ctx.opset < 11
    coordinates = ctx.attrs.text("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    rounding = ctx.attrs.text("nearest_mode", "round_prefer_floor")
    alpha, exclude = ctx.attrs.get("cubic_coeff_a", -0.75), ctx.attrs.get("exclude_outside", 0)
    rounding = "floor" if is_old else rounding
    require(method == "nearest" or ctx.dtype(0).startswith("float"), "it interpolates integer codes")
    sizes, scales = _sizes_and_scales(ctx)
    changed = [axis for axis, scale in enumerate(scales) if scale != 1]

    # TVM's nearest pixel differs at ties and near them, unless the image grows by whole factors.
    is_image = len(shape) == 4 and not {0, 1} & {*changed, *sizes[2:]}
    pairs = list(zip(shape, sizes, strict=True))
    is_exact = all(map(_is_ratio, scales, pairs)) and coordinates in _TVM_COORDINATES
    repeats = all(divides(old, new) and not is_open(new // old) for old, new in pairs) and (
        coordinates,
        rounding,
    ) in (
        ("asymmetric", "floor"),
        ("half_pixel", "round_prefer_floor"),
    )
    if is_image and is_exact and method == "nearest" and repeats:
        options = {"coordinate_transformation_mode": "asymmetric", "rounding_method": "floor"}
        return op.image.resize2d(ctx.tensor(0), sizes[2:], method="nearest_neighbor", **options)
    if is_image and is_exact and method != "nearest":
        if coordinates in ("align_corners", "pytorch_half_pixel"):  # TVM's loops are wrong for one pixel.
            for extent in sizes[2:]:
                ctx.importer.require(at_least(extent, 2))
        options = {
            "coordinate_transformation_mode": coordinates,
            "cubic_alpha": alpha,
            "cubic_exclude": exclude,
        }
        return op.image.resize2d(ctx.tensor(0), sizes[2:], method=method, **options)

    require(method != "cubic", "cubic resizing is supported for images whose scales give whole sizes")
    result = ctx.tensor(0)
    for axis in changed:
        positions = _source_positions(ctx, coordinates, shape[axis], sizes[axis], scales[axis])

        def taken(rounded: relax.Expr, data: relax.Expr = result, axis: int = axis) -> relax.Expr:
            return ctx.emit(op.take(data, op.astype(rounded, "int64"), axis, mode="clip"))

        if method == "nearest":
            shrinks = is_old and (scales[axis] or 1) < 1
            result = taken(_ROUNDINGS["ceil" if shrinks else rounding](positions))
        else:
            low, high = taken(op.floor(positions)), taken(op.ceil(positions))
            share = op.astype(positions - op.floor(positions), ctx.dtype(0))
            result = ctx.emit(
                low + (high - low) * op.reshape(share, (sizes[axis], *[1] * (len(shape) - axis - 1)))
            )
    return result
