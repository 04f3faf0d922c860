"""QuantizeLinear, DequantizeLinear, and the operator form, which is a float op between the two."""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.frontend.onnx.inputs import dtype_name
from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import BYTE_DTYPES, CODE_DTYPES, Quantization, along

_NARROW = {
    "int4": ("int8", -8, 7),
    "uint4": ("uint8", 0, 15),
    "int2": ("int8", -2, 1),
    "uint2": ("uint8", 0, 3),
}
"""The storage dtype and the range of each sub-byte type."""


def _storage(dtype: str) -> tuple[str, int, int]:
    require(dtype in (*_NARROW, *CODE_DTYPES), f"{dtype} codes are not supported; quantize to uint8 or int8")
    return _NARROW.get(dtype) or (dtype, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _channel_axis(data: Value, scale: Value, axis: int) -> int | None:
    shape, scales = type_of(data).shape, type_of(scale).shape
    if np.prod(scales) == 1:
        return None
    is_vector = np.prod(scales) == scales[-1] and -len(shape) <= axis < len(shape)
    require(
        is_vector and scales[-1] == shape[axis], f"scales of shape {scales} do not fit axis {axis} of {shape}"
    )
    return axis % len(shape)


def _are_constant(*values: Value) -> bool:
    return all(isinstance(value, np.ndarray | None) for value in values)


def _quantization(scale: np.ndarray, zero: np.ndarray | None, dtype: str, axis: int | None) -> Quantization:
    storage, low, high = _storage(dtype)
    return Quantization.of(scale, 0 if zero is None else zero.astype("int64"), storage, axis, low, high)


def _as_operands(ctx: NodeContext, data: Value, axis: int | None, *parameters: Value) -> list[relax.Expr]:
    """Parameters that are computed on each call, as float32 that broadcasts along the axis."""
    trailing = () if axis is None else (-1,) + (1,) * (len(type_of(data).shape) - axis - 1)
    given = [np.zeros((), "float32") if parameter is None else parameter for parameter in parameters]
    return [
        ctx.emit(along(parameter.astype("float32").squeeze(), axis, len(type_of(data).shape)))
        if isinstance(parameter, np.ndarray)
        else relax.op.reshape(ctx.emit(relax.op.astype(parameter, "float32")), trailing)
        for parameter in given
    ]


def dequantize(ctx: NodeContext, codes: Value, scale: Value, zero: Value, axis: int = 1) -> Value:
    dtype, channels = type_of(codes).dtype, _channel_axis(codes, scale, axis)
    if dtype in _NARROW:
        codes = codes.astype(_NARROW[dtype][0])
    if not _are_constant(scale, zero):
        require(dtype in BYTE_DTYPES, f"{dtype} codes need a constant scale and zero point")
        return ctx.emit(
            qnn.DynamicDequantize()(ctx.emit(codes), *_as_operands(ctx, codes, channels, scale, zero))
        )
    op = qnn.Dequantize(_quantization(scale, zero, dtype, channels))
    is_bias = dtype == "int32" and isinstance(codes, np.ndarray)
    return op.reference(codes) if is_bias else ctx.emit(op(ctx.emit(codes)))


def quantize(
    ctx: NodeContext, data: Value, scale: Value, zero: Value, dtype: str = "uint8", axis: int = 1
) -> Value:
    data = ctx.emit(data)
    require(
        type_of(data).dtype == "float32", f"it quantizes {type_of(data).dtype}; export the model in float32"
    )
    dtype, channels = dtype if zero is None else type_of(zero).dtype, _channel_axis(data, scale, axis)
    require(dtype != "int32", "int32 codes are supported only as constants")
    if _are_constant(scale, zero):
        return qnn.Quantize(_quantization(scale, zero, dtype, channels))(data)
    # ONNX divides, where the op would multiply by the inverse.
    scale, zero = _as_operands(ctx, data, channels, scale, zero)
    return qnn.DynamicQuantize(*_storage(dtype))(
        relax.op.divide(data, scale), ctx.emit(np.ones((), "float32")), zero
    )


def _require_plain_scales(ctx: NodeContext) -> None:
    size = ctx.attrs.get("block_size", 0)
    require(not size, f"blocked quantization (block_size={size}) is not supported; quantize per channel")
    require(
        ctx.dtype(1) == "float32", f"{ctx.dtype(1)} scales are not supported; export the model in float32"
    )


@converts("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear")
def _quantize_linear(ctx: NodeContext) -> Value:
    _require_plain_scales(ctx)
    stated = ctx.attrs.get("output_dtype")
    dtype = dtype_name(stated) if stated else "uint8"
    return quantize(ctx, ctx[0], ctx[1], ctx[2], dtype, ctx.attrs.get("axis", 1))


@converts("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear")
def _dequantize_linear(ctx: NodeContext) -> Value:
    _require_plain_scales(ctx)
    wanted = dtype_name(ctx.attrs.get("output_dtype") or 1)
    require(wanted == "float32", f"{wanted} results are not supported; export the model in float32")
    return dequantize(ctx, ctx[0], ctx[1], ctx[2], ctx.attrs.get("axis", 1))


def _operand(ctx: NodeContext, first: int, axis: int = 1) -> Value:
    """Dequantize the three inputs (codes, scale, zero point) that start at `first`."""
    return dequantize(ctx, ctx[first], ctx[first + 1], ctx[first + 2], axis)


def _result(ctx: NodeContext, real: Value, scale_at: int, like: int = 0) -> Value:
    return quantize(ctx, real, ctx[scale_at], ctx[scale_at + 1], ctx.dtype(like))


def _bias(ctx: NodeContext, index: int, left_scale_at: int, right_scale_at: int) -> Value:
    """Dequantize an int32 bias, whose scale is the product of the operands' scales."""
    if ctx[index] is None:
        return None
    left, right = (
        ctx.constant(at, "scales").astype("float32").ravel() for at in (left_scale_at, right_scale_at)
    )
    if isinstance(ctx[index], np.ndarray):
        return np.asarray(ctx[index].astype("float32") * (left * right))
    return ctx.emit(relax.op.astype(ctx[index], "float32") * ctx.emit(left * right))


def _channels_first(ctx: NodeContext, op_type: str, data: Value, *others: Value) -> Value:
    """ONNX Runtime's layout optimizer may have moved the channels last."""
    if not ctx.attrs.get("channels_last"):
        return ctx.as_op(op_type, data, *others)
    last = len(type_of(data).shape) - 1
    result = ctx.as_op(op_type, ctx.emit(relax.op.permute_dims(data, [0, last, *range(1, last)])), *others)
    return relax.op.permute_dims(result, [0, *range(2, last + 1), 1])


@converts("QLinearConv", f"{MICROSOFT}.QLinearConv")
def _conv(ctx: NodeContext) -> Value:
    real = _channels_first(ctx, "Conv", _operand(ctx, 0), _operand(ctx, 3, axis=0), _bias(ctx, 8, 1, 4))
    return _result(ctx, real, 6)


@converts("QLinearMatMul")
def _matmul(ctx: NodeContext) -> Value:
    return _result(ctx, relax.op.matmul(_operand(ctx, 0, axis=-2), _operand(ctx, 3, axis=-1)), 6)


@converts(f"{MICROSOFT}.QGemm")
def _gemm(ctx: NodeContext) -> Value:
    weights = _operand(ctx, 3, axis=0 if ctx.attrs.get("transB") else 1)
    ctx.attrs["beta"] = ctx.attrs.get("alpha", 1.0)  # The bias is added to the accumulator, before alpha.
    real = ctx.as_op("Gemm", _operand(ctx, 0), weights, _bias(ctx, 6, 1, 4))
    return real if ctx[7] is None else _result(ctx, real, 7)


def _float_op(ctx: NodeContext) -> str:
    return ctx.op_type.removeprefix(f"{MICROSOFT}.QLinear")


@converts(f"{MICROSOFT}.QLinearAdd", f"{MICROSOFT}.QLinearMul")
def _binary(ctx: NodeContext) -> Value:
    return _result(ctx, ctx.as_op(_float_op(ctx), _operand(ctx, 0), _operand(ctx, 3)), 6)


@converts(
    *(f"{MICROSOFT}.QLinear{op}" for op in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"))
)
def _unary(ctx: NodeContext) -> Value:
    return _result(ctx, _channels_first(ctx, _float_op(ctx), _operand(ctx, 0)), 3)


@converts(f"{MICROSOFT}.QLinearSoftmax")
def _softmax(ctx: NodeContext) -> Value:
    ctx.attrs.setdefault("axis", -1)
    return _result(ctx, ctx.as_op("Softmax", _operand(ctx, 0), opset=ctx.attrs["opset"]), 3)


@converts(f"{MICROSOFT}.QLinearConcat")
def _concat(ctx: NodeContext) -> Value:
    parts = [_operand(ctx, first) for first in range(2, len(ctx.inputs), 3)]
    return _result(ctx, ctx.as_op("Concat", *parts), 0, like=2)


@converts(f"{MICROSOFT}.QLinearWhere")
def _where(ctx: NodeContext) -> Value:
    return _result(ctx, relax.op.where(ctx.tensor(0), _operand(ctx, 1), _operand(ctx, 4)), 7, like=1)


@converts(f"{MICROSOFT}.QEmbedLayerNormalization")
def _embed_layer_norm(ctx: NodeContext) -> Value:
    tables = [
        None if ctx[i] is None else dequantize(ctx, ctx[i], ctx[i + 6], ctx[i + 11]) for i in range(2, 7)
    ]
    inputs = [ctx[0], ctx[1], *tables, ctx[7]]
    return ctx.importer.convert(replace(ctx, op_type=f"{MICROSOFT}.EmbedLayerNormalization", inputs=inputs))
