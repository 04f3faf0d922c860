"""Integer products with an int32 accumulator as their result, and dynamic quantization.

A zero point that is only known at run time is factored out: (a - z) . b = a . b - z * sum(b).
"""

import math

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.frontend.onnx.converters.windows import window_of
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.views import filled
from bridge.relay_ops.quantization import BYTE_DTYPES, along
from bridge.relay_ops.sizes import is_open

op = relax.op


def _dynamic_quantize(ctx: NodeContext, data: Value) -> list[Value]:
    """uint8 codes, their scale and their zero point."""
    if not math.prod(shape := type_of(data).shape):
        return [np.empty(shape, "uint8"), np.ones((), "float32"), np.zeros((), "uint8")]
    choose = qnn.ChooseParams(0, 255)
    scale, zero = map(ctx.emit, qnn.scale_and_zero_point(ctx.emit(choose(ctx.emit(data)))))
    one, least = (ctx.emit(np.array(number, "float32")) for number in (1, choose.min_scale))
    # ONNX gives a tensor of zeros the scale 1, and divides where we would multiply by the reciprocal.
    scale = ctx.emit(op.where(op.less_equal(scale, least), one, scale))
    codes = qnn.DynamicQuantize("uint8", 0, 255)(op.divide(ctx.emit(data), scale), one, zero)
    return [ctx.emit(result) for result in (codes, scale, op.astype(zero, "uint8"))]


@converts("DynamicQuantizeLinear")
def _dynamic_quantize_linear(ctx: NodeContext) -> Value:
    return _dynamic_quantize(ctx, ctx[0])


def _split_zero_point(
    ctx: NodeContext, zero: Value, vector_shape: tuple[int, ...]
) -> tuple[int, relax.Expr | None]:
    """(zero point, None) if it is one constant. Otherwise (0, an int32 tensor), to correct the result with."""
    if zero is None:
        return 0, None
    if isinstance(zero, np.ndarray) and (zero == zero.flat[0]).all():
        return int(zero.flat[0]), None
    tensor, shape = ctx.emit(op.astype(ctx.emit(zero), "int32")), type_of(zero).shape
    return 0, ctx.emit(op.reshape(tensor, vector_shape) if len(shape) == 1 else tensor)


def _centered_sum(ctx: NodeContext, codes: Value, zero: Value, axis: int) -> relax.Expr:
    if isinstance(codes, np.ndarray) and isinstance(zero, np.ndarray):
        return ctx.emit((codes.astype("int32") - zero).sum(axis, "int32", keepdims=True))
    return op.sum(op.astype(ctx.emit(codes), "int32") - ctx.emit(zero), axis, keepdims=True)


def matmul_accumulator(
    ctx: NodeContext, lhs: Value, rhs: Value, lhs_zero: Value, rhs_zero: Value
) -> relax.Expr:
    left, right = type_of(lhs), type_of(rhs)
    require(left.dtype in BYTE_DTYPES and right.dtype in BYTE_DTYPES, "its operands must be 8-bit codes")
    if 0 in (*left.shape, *right.shape):
        return ctx.emit(np.asarray(np.zeros(left.shape, "int32") @ np.zeros(right.shape, "int32")))
    if len(left.shape) == 1:
        row = ctx.emit(op.expand_dims(ctx.emit(lhs), 0))
        axis = -1 if len(right.shape) == 1 else -2
        return ctx.emit(op.squeeze(matmul_accumulator(ctx, row, rhs, lhs_zero, rhs_zero), axis))
    if len(right.shape) == 1:
        column = rhs[:, None] if isinstance(rhs, np.ndarray) else ctx.emit(op.expand_dims(rhs, 1))
        return ctx.emit(op.squeeze(matmul_accumulator(ctx, lhs, column, lhs_zero, rhs_zero), -1))

    left_fixed, left_runtime = _split_zero_point(ctx, lhs_zero, (-1, 1))
    right_fixed, right_runtime = _split_zero_point(ctx, rhs_zero, (1, -1))
    right_zero = np.array(right_fixed, "int32") if right_runtime is None else right_runtime
    if isinstance(rhs, np.ndarray) and rhs.ndim == 2:
        if right_runtime is not None and isinstance(rhs_zero, np.ndarray):
            right_zero, right_runtime = rhs_zero.astype("int32").reshape(1, -1), None
        kernel_zero = right_zero.T if right_runtime is None else np.zeros((), "int32")
        rows = op.reshape(ctx.emit(lhs), (math.prod(left.shape[:-1]), left.shape[-1]))
        accumulator = qnn.Dense(left_fixed, kernel_zero)(rows, ctx.emit(rhs.T))
        accumulator = op.reshape(accumulator, (*left.shape[:-1], right.shape[-1]))
    else:
        accumulator = qnn.BatchMatmul(left_fixed, right_fixed)(ctx.emit(lhs), ctx.emit(rhs))
    accumulator = ctx.emit(accumulator)
    if right_runtime is not None:
        accumulator = ctx.emit(
            accumulator - right_runtime * _centered_sum(ctx, lhs, np.array(left_fixed, "int32"), -1)
        )
    if left_runtime is not None:
        accumulator = ctx.emit(accumulator - left_runtime * _centered_sum(ctx, rhs, right_zero, -2))
    return accumulator


@converts("MatMulInteger")
def _matmul_integer(ctx: NodeContext) -> Value:
    return matmul_accumulator(ctx, ctx[0], ctx[1], ctx[2], ctx[3])


def dequantize_accumulator(
    ctx: NodeContext, accumulator: relax.Expr, left_scale: Value, right_scale: Value, bias: Value
) -> relax.Expr:
    real = op.multiply(
        op.astype(accumulator, "float32"), op.multiply(ctx.emit(left_scale), ctx.emit(right_scale))
    )
    return ctx.emit(real if bias is None else real + ctx.emit(bias))


@converts(f"{MICROSOFT}.MatMulIntegerToFloat")
def _matmul_integer_to_float(ctx: NodeContext) -> Value:
    require(math.prod(ctx.shape(2)) == 1, "its first operand must have one scale")
    accumulator = matmul_accumulator(ctx, ctx[0], ctx[1], ctx[4], ctx[5])
    return dequantize_accumulator(ctx, accumulator, ctx[2], ctx[3], ctx[6])


def dynamic_matmul(
    ctx: NodeContext, data: Value, weights: Value, scale: Value, zero: Value, bias: Value
) -> relax.Expr:
    codes, data_scale, data_zero = _dynamic_quantize(ctx, data)
    accumulator = matmul_accumulator(ctx, codes, weights, data_zero, zero)
    return dequantize_accumulator(ctx, accumulator, data_scale, scale, bias)


@converts(f"{MICROSOFT}.DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(ctx: NodeContext) -> Value:
    return dynamic_matmul(ctx, ctx[0], ctx[1], ctx[2], ctx[3], ctx[4])


@converts("ConvInteger")
def _conv_integer(ctx: NodeContext) -> Value:
    data, weight, rank = ctx.tensor(0), ctx.tensor(1), len(ctx.shape(0))
    require(rank in (3, 4, 5), "it must slide over 1 to 3 axes")
    window = window_of(ctx, ctx.shape(1)[2:])
    strides, padding, dilation = window.strides, window.padding, window.dilation
    if rank == 3:
        data = ctx.emit(op.expand_dims(data, 2))
        weight = ctx.emit(ctx[1][:, :, None] if isinstance(ctx[1], np.ndarray) else op.expand_dims(weight, 2))
        strides, padding, dilation = (1, *strides), (0, padding[0], 0, padding[1]), (1, *dilation)
    kind, groups = qnn.Conv3d if rank == 5 else qnn.Conv2d, ctx.attrs.get("group", 1)
    kernel_zero = np.zeros((), "int32") if ctx[3] is None else ctx.constant(3, "weight zero point")
    fixed, runtime = _split_zero_point(ctx, ctx[2], ())
    conv = kind(fixed, kernel_zero.astype("int32").squeeze(), strides, padding, dilation, groups)
    accumulator = ctx.emit(conv(data, weight))
    if runtime is not None:
        accumulator = ctx.emit(accumulator - runtime * _unpadded_weight_sums(ctx, conv, data, weight))
    return op.squeeze(accumulator, 2) if rank == 3 else accumulator


def _unpadded_weight_sums(
    ctx: NodeContext, conv: qnn.Conv, data: relax.Expr, weight: relax.Expr
) -> relax.Expr:
    """For each output, the sum of the weights whose taps fall inside the image, not in its padding."""
    (_, *image), one = type_of(data).shape, np.ones((), type_of(data).dtype)
    if not isinstance(ctx[1], np.ndarray) or (any(conv.padding) and is_open(*image)):
        return conv(filled((1, *image), one), weight)
    filters = ctx[1].reshape(type_of(weight).shape)
    if any(conv.padding):
        return ctx.emit(conv.reference(np.full((1, *image), one), filters))
    sums = conv.centered_weights(filters).reshape(len(filters), -1).sum(1, "int32")
    return ctx.emit(along(sums, 1, 1 + len(image)))
