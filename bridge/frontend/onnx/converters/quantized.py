"""QuantizeLinear, DequantizeLinear, and the operator form, which is a float op between the two."""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters.indexing import take_at
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.frontend.onnx.inputs import dtype_name
from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import HALF_DTYPES
from bridge.relay_ops.quantization import BYTE_DTYPES, CODE_DTYPES, Quantization, along
from bridge.relay_ops.sizes import Shape

_NARROW = {
    "int4": ("int8", -8, 7),
    "uint4": ("uint8", 0, 15),
    "int2": ("int8", -2, 1),
    "uint2": ("uint8", 0, 3),
}
"""The storage dtype and the range of each sub-byte type."""


def storage_of(dtype: str) -> tuple[str, int, int]:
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
    storage, low, high = storage_of(dtype)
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
    return _quantize_on_call(ctx, data, dtype, *_as_operands(ctx, data, channels, scale, zero))


def _quantize_on_call(
    ctx: NodeContext, data: relax.Expr, dtype: str, scale: relax.Expr, zero: relax.Expr
) -> relax.Expr:
    """ONNX divides, where the op would multiply by the inverse."""
    return qnn.DynamicQuantize(*storage_of(dtype))(
        relax.op.divide(data, scale), ctx.emit(np.ones((), "float32")), zero
    )


def _require_blocks(shape: Shape, axis: int, size: int, scale: Value, zero: Value) -> None:
    require(size > 0 and -len(shape) <= axis < len(shape), f"{shape} has no blocks of {size} on axis {axis}")
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // size)
    for given in (scale, zero) if zero is not None and type_of(zero).shape else (scale,):
        found = type_of(given).shape
        require(
            found == tuple(blocks),
            f"scales or zero points of shape {found} do not fit blocks of {size} on axis {axis} of {shape}",
        )


def in_blocks(
    shape: Shape,
    scale: np.ndarray,
    zero: np.ndarray | None,
    storage: tuple[str, int, int],
    axis: int,
    size: int,
) -> Quantization:
    _require_blocks(shape, axis, size, scale, zero)
    dtype, low, high = storage
    zero_point = 0 if zero is None else zero.astype(dtype)
    return Quantization.of(scale, zero_point, dtype, axis % len(shape), low, high, size)


def _spread_blocks(ctx: NodeContext, axis: int, size: int) -> list[relax.Expr]:
    """The node's scale and zero point for each element, in float32."""
    _require_blocks(ctx.shape(0), axis, size, ctx[1], ctx[2])
    blocks = np.arange(ctx.shape(0)[axis]) // size

    def spread(value: Value) -> relax.Expr:
        if value is None:
            return ctx.scalar(0, like=1)
        real = value.astype("float32")
        return take_at(ctx, ctx.emit(real), blocks, axis) if type_of(value).shape else ctx.emit(real)

    return [spread(ctx[1]), spread(ctx[2])]


def _layout(ctx: NodeContext) -> tuple[int, int]:
    """The axis, and the block size or 0."""
    require(
        ctx.dtype(1) == "float32", f"{ctx.dtype(1)} scales are not supported; export the model in float32"
    )
    return ctx.attrs.get("axis", 1), ctx.attrs.get("block_size", 0)


@converts("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear")
def _quantize_linear(ctx: NodeContext) -> Value:
    (axis, size), stated = _layout(ctx), ctx.attrs.get("output_dtype")
    dtype = dtype_name(stated) if stated else "uint8"
    if not size:
        return quantize(ctx, ctx[0], ctx[1], ctx[2], dtype, axis)
    dtype = dtype if ctx[2] is None else ctx.dtype(2)
    return _quantize_on_call(ctx, ctx.tensor(0), dtype, *_spread_blocks(ctx, axis, size))


@converts("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear")
def _dequantize_linear(ctx: NodeContext) -> Value:
    (axis, size), wanted = _layout(ctx), dtype_name(ctx.attrs.get("output_dtype") or 1)
    require(
        wanted in ("float32", *HALF_DTYPES),
        f"{wanted} results are not supported; export the model in float32",
    )
    if not size:
        return dequantize(ctx, ctx[0], ctx[1], ctx[2], axis)
    storage = storage_of(ctx.dtype(0))
    codes = ctx.emit(ctx[0].astype(storage[0]) if ctx.dtype(0) in _NARROW else ctx[0])
    if _are_constant(*ctx.inputs):
        return qnn.dequantize_op(in_blocks(ctx.shape(0), ctx[1], ctx[2], storage, axis, size))(codes)
    scale, zero = _spread_blocks(ctx, axis, size)
    return (relax.op.astype(codes, "float32") - zero) * scale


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
