"""Float ops whose converter in TVM is wrong for some operands, or hides the op from our passes."""

import math
from functools import reduce

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.frontend.onnx.inputs import dtype_name
from bridge.relay_ops.dtypes import DTYPES, HALF_DTYPES
from bridge.relay_ops.ir.views import filled
from bridge.relay_ops.sizes import is_open

op = relax.op


@converts("Identity")
def _identity(ctx: NodeContext) -> Value:
    return ctx[0]


@converts("Dropout")
def _dropout(ctx: NodeContext) -> Value:
    require(
        ctx[2] is None or not ctx.constant(2, "training_mode"),
        "it is in training mode; export for inference",
    )
    return [ctx[0], filled(ctx.shape(0), np.True_)]


@converts("Cast", "CastLike")
def _cast(ctx: NodeContext) -> Value:
    dtype = dtype_name(ctx.attrs["to"]) if ctx[1] is None else ctx.dtype(1)
    require(dtype in DTYPES, f"{dtype} tensors are not supported")
    if isinstance(ctx[0], np.ndarray):
        return ctx[0].astype(dtype)
    if dtype in HALF_DTYPES and "float" not in ctx.dtype(0):
        return op.astype(op.astype(ctx.tensor(0), "float32"), dtype)  # Those two casts have kernels.
    return ctx[0] if dtype == ctx.dtype(0) else op.astype(ctx.tensor(0), dtype)


@converts("Clip")
def _clip(ctx: NodeContext) -> Value:
    result = ctx.tensor(0)
    for index, name, bounded in ((1, "min", op.maximum), (2, "max", op.minimum)):
        bound = ctx.attrs.get(name, ctx.known(index))
        if bound is not None:
            result = bounded(result, ctx.scalar(np.asarray(bound).item()))
        elif ctx[index] is not None:
            result = bounded(result, ctx[index])
    return result


@converts("Sum", "Mean", "Max", "Min")
def _variadic(ctx: NodeContext) -> Value:
    combine = {"Max": op.maximum, "Min": op.minimum}.get(ctx.op_type, op.add)
    result = reduce(lambda a, b: ctx.emit(combine(a, b)), map(ctx.emit, ctx.inputs))
    return op.divide(result, ctx.scalar(len(ctx.inputs))) if ctx.op_type == "Mean" else result


@converts("Pow")
def _pow(ctx: NodeContext) -> Value:
    require(ctx.dtype(0).startswith("float"), "powers of integers are not supported")
    return op.power(ctx.tensor(0), ctx.emit(ctx.as_op("CastLike", ctx[1], ctx[0])))


@converts("Gemm")
def _gemm(ctx: NodeContext) -> Value:
    """TVM multiplies the first operand by alpha, which hides its dequantize from the passes."""
    left, right = (
        op.permute_dims(ctx.tensor(index), [1, 0]) if ctx.attrs.get(flag) else ctx.tensor(index)
        for index, flag in enumerate(("transA", "transB"))
    )
    alpha, beta = ctx.attrs.get("alpha", 1.0), ctx.attrs.get("beta", 1.0)
    result = op.matmul(left, right) if alpha == 1 else op.matmul(left, right) * ctx.scalar(alpha)
    if ctx[2] is None or beta == 0:
        return result
    return result + (ctx.tensor(2) if beta == 1 else ctx.tensor(2) * ctx.scalar(beta))


@converts("Softmax")
def _softmax(ctx: NodeContext) -> Value:
    """Before opset 13 it spans all axes from `axis` on. For the last axis, this avoids TVM's reshapes."""
    is_last = ctx.attrs.get("axis", 1 if ctx.opset < 13 else -1) in (-1, len(ctx.shape(0)) - 1)
    return op.nn.softmax(ctx.tensor(0), -1) if is_last else ctx.by_tvm()


@converts("Div", "Mod")
def _divide(ctx: NodeContext) -> Value:
    a, b, is_float = ctx.tensor(0), ctx.tensor(1), "float" in ctx.dtype(0)
    require(
        is_float or ctx.known(1) is None or ctx.constant(1, "divisor").all(),
        "it divides an integer by zero",
    )
    if ctx.op_type == "Div":
        return op.divide(a, b)
    if ctx.attrs.get("fmod"):
        return op.mod(a, b)
    if not is_float:
        return op.floor_mod(a, b)
    rest, zero = ctx.emit(op.mod(a, b)), ctx.scalar(0)
    signs_differ = op.logical_and(
        op.not_equal(rest, zero), op.logical_xor(op.less(rest, zero), op.less(b, zero))
    )
    return op.where(signs_differ, rest + b, rest)


@converts("Sign")
def _sign(ctx: NodeContext) -> Value:
    data = ctx.tensor(0)
    return op.where(op.isnan(data), data, op.sign(data)) if "float" in ctx.dtype(0) else op.sign(data)


@converts("ThresholdedRelu")
def _thresholded_relu(ctx: NodeContext) -> Value:
    data = ctx.tensor(0)
    return op.where(op.greater(data, ctx.scalar(ctx.attrs.get("alpha", 1.0))), data, ctx.scalar(0))


@converts("LRN")
def _local_response_norm(ctx: NodeContext) -> Value:
    data, shape, size = ctx.tensor(0), ctx.shape(0), ctx.attrs["size"]
    squares = op.reshape(data * data, (shape[0], 1, shape[1], math.prod(shape[2:])))
    means = op.nn.avg_pool2d(
        squares, (size, 1), padding=((size - 1) // 2, 0, size // 2, 0), count_include_pad=True
    )
    alpha, beta, bias = (
        ctx.scalar(ctx.attrs.get(name, default))
        for name, default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1))
    )
    return data / op.power(ctx.emit(op.reshape(means, shape)) * alpha + bias, beta)


@converts("Concat")
def _concat(ctx: NodeContext) -> Value:
    parts = [ctx.tensor(index) for index in range(len(ctx.inputs)) if math.prod(ctx.shape(index))]
    return op.concat(parts, ctx.attrs["axis"])


@converts("LpNormalization")
def _lp_normalization(ctx: NodeContext) -> Value:
    data, is_l1 = ctx.tensor(0), ctx.attrs.get("p", 2) == 1
    total = op.sum(op.abs(data) if is_l1 else data * data, ctx.attrs.get("axis", -1), keepdims=True)
    return data / op.maximum(
        total if is_l1 else op.sqrt(total), ctx.scalar(float(np.finfo(ctx.dtype(0)).tiny))
    )


@converts("BatchNormalization")
def _batch_norm(ctx: NodeContext) -> Value:
    require(not ctx.attrs.get("training_mode"), "it is in training mode; export for inference")
    return ctx.by_tvm()[0]


@converts("LayerNormalization")
def _layer_norm(ctx: NodeContext) -> Value:
    """TVM takes the normalized axes from the rank of the gain, which may be smaller."""
    shape = ctx.shape(0)
    first = ctx.attrs.get("axis", -1) % len(shape)

    def spread(index: int) -> relax.Expr:
        values = np.zeros((), ctx.dtype(0)) if ctx[index] is None else ctx.known(index)
        if values is None or is_open(*shape[first:]):
            return op.broadcast_to(ctx.emit(ctx[index] if values is None else values), shape[first:])
        return ctx.emit(np.broadcast_to(values, (1,) * first + shape[first:]).reshape(shape[first:]))

    axes = list(range(first, len(shape)))
    return op.nn.layer_norm(ctx.tensor(0), spread(1), spread(2), axes, ctx.attrs.get("epsilon", 1e-5))


@converts("Einsum")
def _einsum(ctx: NodeContext) -> Value:
    return op.einsum(
        [ctx.emit(operand) for operand in ctx.inputs], ctx.attrs.text("equation", "").replace(" ", "")
    )


@converts(f"{MICROSOFT}.Gelu")
def _gelu(ctx: NodeContext) -> Value:
    return op.nn.gelu(ctx.tensor(0))
