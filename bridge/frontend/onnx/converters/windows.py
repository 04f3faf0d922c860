"""Convolutions and pools. TVM's converters misread `auto_pad`, `output_shape` and `ceil_mode`."""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.registry import converts
from bridge.relay_ops.conditions import equal
from bridge.relay_ops.sizes import Extent, is_open, positive
from bridge.relay_ops.window import Window, transposed_convolution


def _stated_window(ctx: NodeContext, kernel: tuple[int, ...]) -> Window:
    ones = (1,) * len(kernel)
    strides, dilation = ctx.attrs.get("strides") or ones, ctx.attrs.get("dilations") or ones
    return Window(kernel, strides, ctx.attrs.get("pads") or (0, 0) * len(kernel), dilation)


def _split_padding(window: Window, totals: list[int], more_after: bool) -> Window:
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return replace(window, padding=(*small, *large) if more_after else (*large, *small))


def window_of(ctx: NodeContext, kernel: tuple[int, ...]) -> Window:
    """The node's window over its first input, with `auto_pad` turned into amounts."""
    window, mode = _stated_window(ctx, kernel), ctx.attrs.text("auto_pad", "NOTSET")
    require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad {mode!r} is not known")
    if mode == "NOTSET":
        return window
    axes = zip(ctx.shape(0)[2:], window.strides, window.spans, strict=True)
    totals = [_same_padding(ctx, *axis) if mode != "VALID" else 0 for axis in axes]
    return _split_padding(window, totals, mode == "SAME_UPPER")


def _same_padding(ctx: NodeContext, size: Extent, stride: int, span: int) -> int:
    """The kernels need fixed amounts, so an open size must be a multiple of the stride if they would vary."""
    total = positive((size - 1) // stride * stride + span - size)
    if is_open(total):
        ctx.importer.require(equal(size % stride, 0))
    return max(span - stride, 0) if is_open(total) else total


def _with_bias(ctx: NodeContext, result: relax.Expr) -> Value:
    if ctx[2] is None:
        return result
    shape, bias = (-1,) + (1,) * (len(ctx.shape(0)) - 2), ctx.known(2)
    return result + (relax.op.reshape(ctx[2], shape) if bias is None else ctx.emit(bias.reshape(shape)))


@converts("Conv")
def _conv(ctx: NodeContext) -> Value:
    window = window_of(ctx, ctx.shape(1)[2:])
    return _with_bias(ctx, ctx.by_tvm(ctx[0], ctx[1], auto_pad=b"NOTSET", pads=window.padding))


@converts("ConvTranspose")
def _conv_transpose(ctx: NodeContext) -> Value:
    window, mode = _stated_window(ctx, ctx.shape(1)[2:]), ctx.attrs.text("auto_pad", "NOTSET")
    image, strides = np.array(ctx.shape(0)[2:], object), np.array(window.strides)
    extra = np.array(ctx.attrs.get("output_padding") or [0] * len(image))
    wanted = ctx.attrs.get("output_shape")
    if wanted or mode.startswith("SAME"):
        full = strides * (image - 1) + extra + window.spans
        totals = full - (np.array(wanted[-len(image) :]) if wanted else np.minimum(image * strides, full))
        totals = totals.astype("int64")
        extra = extra - np.minimum(totals, 0)
        window = _split_padding(window, np.maximum(totals, 0).tolist(), mode == "SAME_UPPER")
    limits = np.maximum(strides, window.dilation)
    require((extra < limits).all(), "its output_padding must be less than its strides or its dilations")
    groups = ctx.attrs.get("group", 1)
    return _with_bias(
        ctx, transposed_convolution(ctx.tensor(0), ctx.tensor(1), window, extra.tolist(), groups)
    )


@converts("MaxPool", "AveragePool")
def _pool(ctx: NodeContext) -> Value:
    """`ceil_mode` is rewritten as extra padding at the end, which an average leaves out of its divisor."""
    stated, image = window_of(ctx, ctx.attrs["kernel_shape"]), ctx.shape(0)[2:]
    overhang, is_same = [0] * len(image), ctx.attrs.text("auto_pad", "NOTSET").startswith("SAME")
    ambiguous = is_same and stated.spans != stated.kernel
    require(
        not ambiguous, "ONNX and ONNX Runtime pad a dilated pool differently for auto_pad; state its pads"
    )
    if ctx.attrs.get("ceil_mode") and not is_same and is_open(*image):
        overhang = np.subtract(stated.rounding_up().after, stated.after).tolist()
    elif ctx.attrs.get("ceil_mode") and not is_same:
        for axis, (count, stride) in enumerate(zip(stated.output(image), stated.strides, strict=True)):
            end, start = stated.before[axis] + image[axis], count * stride
            missing = start + stated.spans[axis] - end - stated.after[axis]
            overhang[axis] = missing if missing < stride and start < end else 0
    window = replace(stated, padding=(*stated.before, *np.add(stated.after, overhang).tolist()))
    kind = "max" if ctx.op_type == "MaxPool" else "avg"
    pool = getattr(relax.op.nn, f"{kind}_pool{len(image)}d")
    geometry = (window.kernel, window.strides, window.padding, window.dilation)
    counts_padding = kind == "avg" and bool(ctx.attrs.get("count_include_pad"))
    if kind == "max" or not (any(overhang) or max(window.dilation) > 1):
        return pool(ctx.tensor(0), *geometry, count_include_pad=counts_padding)
    if is_open(*image) and max(window.dilation) == 1 and not (counts_padding and any(stated.padding)):
        return pool(ctx.tensor(0), *geometry, count_include_pad=False)
    # TVM's divisor is wrong for these windows, so take the mean of all taps and correct it.
    factor = np.ones((), "float64")
    for axis, count in enumerate(window.output(image)):
        taps = np.arange(window.kernel[axis]) * window.dilation[axis] - window.before[axis]
        places = np.arange(count)[:, None] * window.strides[axis] + taps
        first, last = (-stated.before[axis], stated.after[axis]) if counts_padding else (0, 0)
        counted = ((places >= first) & (places < image[axis] + last)).sum(1)
        factor = np.multiply.outer(factor, len(taps) / np.maximum(counted, 1))
    return pool(ctx.tensor(0), *geometry, count_include_pad=True) * ctx.emit(factor.astype(ctx.dtype(0)))
