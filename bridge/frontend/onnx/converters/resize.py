"""Resize. TVM's converter ignores `axes` and `antialias`, and takes coordinates from the rounded size."""

from collections.abc import Callable

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.indexing import take_at
from bridge.frontend.onnx.converters.registry import converts

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TVM_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def _sizes_and_scales(ctx: NodeContext) -> tuple[np.ndarray, np.ndarray]:
    shape = np.array(ctx.shape(0))
    axes = list(ctx.attrs.get("axes") or range(len(shape)))
    scales_at = 1 if ctx.opset < 11 else 2
    sizes, scales = shape.copy(), np.ones(len(shape), "float32")
    if ctx[scales_at] is not None and ctx.shape(scales_at) != (0,):
        scales[axes] = ctx.constant(scales_at, "scales")
        return np.floor(shape.astype("float32") * scales).astype("int64"), scales
    sizes[axes] = ctx.constant(3, "sizes")
    return sizes, (sizes / shape).astype("float32")


def _source_positions(mode: str, old: int, new: int, scale: np.float32) -> np.ndarray:
    at = np.arange(new, dtype="float32")
    centered = (at + 0.5) / scale - 0.5
    positions = {
        "half_pixel": centered,
        "half_pixel_symmetric": centered + old / 2 * (1 - new / (scale * old)),
        "pytorch_half_pixel": centered * (new > 1),
        "align_corners": at * (old - 1) / max(new - 1, 1),
        "asymmetric": at / scale,
        "tf_half_pixel_for_nn": (at + 0.5) / scale,
    }
    require(mode in positions, f"its coordinate_transformation_mode {mode!r} is not supported")
    return positions[mode]


@converts("Resize")
def _resize(ctx: NodeContext) -> Value:
    shape, method = ctx.shape(0), ctx.attrs.text("mode", "nearest")
    sizes, scales = _sizes_and_scales(ctx)
    is_old = ctx.opset < 11
    coordinates = ctx.attrs.text("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    rounding = ctx.attrs.text("nearest_mode", "round_prefer_floor")
    alpha, exclude = ctx.attrs.get("cubic_coeff_a", -0.75), ctx.attrs.get("exclude_outside", 0)
    rounding = "floor" if is_old else rounding
    require(method == "nearest" or ctx.dtype(0).startswith("float"), "it interpolates integer codes")

    # TVM's nearest pixel differs at ties and near them, unless the image grows by whole factors.
    is_image = len(shape) == 4 and (scales[:2] == 1).all() and min(sizes[2:]) > 1
    is_exact = np.array_equal(scales, (sizes / shape).astype("float32")) and coordinates in _TVM_COORDINATES
    repeats = (sizes % shape == 0).all() and (coordinates, rounding) in (
        ("asymmetric", "floor"),
        ("half_pixel", "round_prefer_floor"),
    )
    if is_image and is_exact and method == "nearest" and repeats:
        options = {"coordinate_transformation_mode": "asymmetric", "rounding_method": "floor"}
        return relax.op.image.resize2d(
            ctx.tensor(0), sizes[2:].tolist(), method="nearest_neighbor", **options
        )
    if is_image and is_exact and method != "nearest":
        options = {
            "coordinate_transformation_mode": coordinates,
            "cubic_alpha": alpha,
            "cubic_exclude": exclude,
        }
        return relax.op.image.resize2d(ctx.tensor(0), sizes[2:].tolist(), method=method, **options)

    require(method != "cubic", "cubic resizing is supported for images whose scales give whole sizes")
    result = ctx.tensor(0)
    for axis in map(int, np.flatnonzero(scales != 1)):
        positions = _source_positions(coordinates, shape[axis], int(sizes[axis]), scales[axis])
        positions = np.clip(positions, 0, shape[axis] - 1)
        if method == "nearest":
            nearest = _ROUNDINGS["ceil" if is_old and scales[axis] < 1 else rounding]
            result = take_at(ctx, result, nearest(positions), axis)
        else:
            low, high = (take_at(ctx, result, rounded(positions), axis) for rounded in (np.floor, np.ceil))
            share = (positions % 1).astype(ctx.dtype(0)).reshape((-1,) + (1,) * (len(shape) - axis - 1))
            result = ctx.emit(low + (high - low) * ctx.emit(share))
    return result
