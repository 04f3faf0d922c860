"""QuantizeLinear, DequantizeLinear, and the operator form, which is a float op between the two."""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.frontend.onnx.inputs import dtype_name
from bridge.frontend.onnx.site import MICROSOFT, Site, Value, converts, require, type_of
from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import BYTE_DTYPES, CODE_DTYPES, Quantization, along

_NARROW = {
    "int4": ("int8", -8, 7),
    "uint4": ("uint8", 0, 15),
    "int2": ("int8", -2, 1),
    "uint2": ("uint8", 0, 3),
}
"""Narrow codes are held in bytes, with their own range."""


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
    return all(isinstance(each, np.ndarray | None) for each in values)


def _quantization(scale: np.ndarray, zero: np.ndarray | None, dtype: str, axis: int | None) -> Quantization:
    storage, low, high = _storage(dtype)
    return Quantization.of(scale, 0 if zero is None else zero.astype("int64"), storage, axis, low, high)


def _as_operands(site: Site, data: Value, axis: int | None, *parameters: Value) -> list[relax.Expr]:
    """Parameters that are computed on each call, as float32 that broadcasts along the axis."""
    trailing = () if axis is None else (-1,) + (1,) * (len(type_of(data).shape) - axis - 1)
    given = [np.zeros((), "float32") if each is None else each for each in parameters]
    return [
        site.emit(along(each.astype("float32").squeeze(), axis, len(type_of(data).shape)))
        if isinstance(each, np.ndarray)
        else relax.op.reshape(site.emit(relax.op.astype(each, "float32")), trailing)
        for each in given
    ]


def dequantize(site: Site, codes: Value, scale: Value, zero: Value, axis: int = 1) -> Value:
    dtype, channels = type_of(codes).dtype, _channel_axis(codes, scale, axis)
    if dtype in _NARROW:
        codes = codes.astype(_NARROW[dtype][0])
    if not _are_constant(scale, zero):
        require(dtype in BYTE_DTYPES, f"{dtype} codes need a constant scale and zero point")
        return site.emit(
            qnn.DynamicDequantize()(site.emit(codes), *_as_operands(site, codes, channels, scale, zero))
        )
    op = qnn.Dequantize(_quantization(scale, zero, dtype, channels))
    is_bias = dtype == "int32" and isinstance(codes, np.ndarray)
    return op.reference(codes) if is_bias else site.emit(op(site.emit(codes)))


def quantize(
    site: Site, data: Value, scale: Value, zero: Value, dtype: str = "uint8", axis: int = 1
) -> Value:
    data = site.emit(data)
    require(
        type_of(data).dtype == "float32", f"it quantizes {type_of(data).dtype}; export the model in float32"
    )
    dtype, channels = dtype if zero is None else type_of(zero).dtype, _channel_axis(data, scale, axis)
    require(dtype != "int32", "int32 codes are supported only as constants")
    if _are_constant(scale, zero):
        return qnn.Quantize(_quantization(scale, zero, dtype, channels))(data)
    # ONNX divides, where the op would multiply by the inverse.
    scale, zero = _as_operands(site, data, channels, scale, zero)
    return qnn.DynamicQuantize(*_storage(dtype))(
        relax.op.divide(data, scale), site.emit(np.ones((), "float32")), zero
    )


def _require_plain_scales(site: Site) -> None:
    size = site.attrs.get("block_size", 0)
    require(not size, f"blocked quantization (block_size={size}) is not supported; quantize per channel")
    require(
        site.dtype(1) == "float32", f"{site.dtype(1)} scales are not supported; export the model in float32"
    )


@converts("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear")
def _quantize_linear(site: Site) -> Value:
    _require_plain_scales(site)
    stated = site.attrs.get("output_dtype")
    dtype = dtype_name(stated) if stated else "uint8"
    return quantize(site, site[0], site[1], site[2], dtype, site.attrs.get("axis", 1))


@converts("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear")
def _dequantize_linear(site: Site) -> Value:
    _require_plain_scales(site)
    wanted = dtype_name(site.attrs.get("output_dtype") or 1)
    require(wanted == "float32", f"{wanted} results are not supported; export the model in float32")
    return dequantize(site, site[0], site[1], site[2], site.attrs.get("axis", 1))


def _operand(site: Site, first: int, axis: int = 1) -> Value:
    """The real values of the (codes, scale, zero point) that begin at this input."""
    return dequantize(site, site[first], site[first + 1], site[first + 2], axis)


def _result(site: Site, real: Value, scale_at: int, like: int = 0) -> Value:
    return quantize(site, real, site[scale_at], site[scale_at + 1], site.dtype(like))


def _bias(site: Site, index: int, left_scale_at: int, right_scale_at: int) -> Value:
    """An int32 bias, which counts in the product of the operands' scales."""
    if site[index] is None:
        return None
    left, right = (
        site.constant(at, "scales").astype("float32").ravel() for at in (left_scale_at, right_scale_at)
    )
    if isinstance(site[index], np.ndarray):
        return np.asarray(site[index].astype("float32") * (left * right))
    return site.emit(relax.op.astype(site[index], "float32") * site.emit(left * right))


def _channels_first(site: Site, op_type: str, data: Value, *others: Value) -> Value:
    """ONNX Runtime's layout optimizer may have moved the channels last."""
    if not site.attrs.get("channels_last"):
        return site.as_op(op_type, data, *others)
    last = len(type_of(data).shape) - 1
    result = site.as_op(op_type, site.emit(relax.op.permute_dims(data, [0, last, *range(1, last)])), *others)
    return relax.op.permute_dims(result, [0, *range(2, last + 1), 1])


@converts("QLinearConv", f"{MICROSOFT}.QLinearConv")
def _conv(site: Site) -> Value:
    real = _channels_first(site, "Conv", _operand(site, 0), _operand(site, 3, axis=0), _bias(site, 8, 1, 4))
    return _result(site, real, 6)


@converts("QLinearMatMul")
def _matmul(site: Site) -> Value:
    return _result(site, relax.op.matmul(_operand(site, 0, axis=-2), _operand(site, 3, axis=-1)), 6)


@converts(f"{MICROSOFT}.QGemm")
def _gemm(site: Site) -> Value:
    weights = _operand(site, 3, axis=0 if site.attrs.get("transB") else 1)
    site.attrs["beta"] = site.attrs.get("alpha", 1.0)  # The bias is added to the totals, before alpha.
    real = site.as_op("Gemm", _operand(site, 0), weights, _bias(site, 6, 1, 4))
    return real if site[7] is None else _result(site, real, 7)


def _float_op(site: Site) -> str:
    return site.op_type.removeprefix(f"{MICROSOFT}.QLinear")


@converts(f"{MICROSOFT}.QLinearAdd", f"{MICROSOFT}.QLinearMul")
def _binary(site: Site) -> Value:
    return _result(site, site.as_op(_float_op(site), _operand(site, 0), _operand(site, 3)), 6)


@converts(
    *(f"{MICROSOFT}.QLinear{op}" for op in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"))
)
def _unary(site: Site) -> Value:
    return _result(site, _channels_first(site, _float_op(site), _operand(site, 0)), 3)


@converts(f"{MICROSOFT}.QLinearSoftmax")
def _softmax(site: Site) -> Value:
    site.attrs.setdefault("axis", -1)
    return _result(site, site.as_op("Softmax", _operand(site, 0), opset=site.attrs["opset"]), 3)


@converts(f"{MICROSOFT}.QLinearConcat")
def _concat(site: Site) -> Value:
    parts = [_operand(site, first) for first in range(2, len(site.inputs), 3)]
    return _result(site, site.as_op("Concat", *parts), 0, like=2)


@converts(f"{MICROSOFT}.QLinearWhere")
def _where(site: Site) -> Value:
    return _result(site, relax.op.where(site.tensor(0), _operand(site, 1), _operand(site, 4)), 7, like=1)


@converts(f"{MICROSOFT}.QEmbedLayerNormalization")
def _embed_layer_norm(site: Site) -> Value:
    tables = [
        None if site[i] is None else dequantize(site, site[i], site[i + 6], site[i + 11]) for i in range(2, 7)
    ]
    inputs = [site[0], site[1], *tables, site[7]]
    return site.importer.convert(replace(site, op_type=f"{MICROSOFT}.EmbedLayerNormalization", inputs=inputs))
