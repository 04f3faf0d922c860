"""Float ops whose converter in TVM is wrong for some operands, or hides the op from our passes."""

import math
from functools import reduce

import numpy as np
from tvm import relax

from bridge.frontend.onnx.inputs import dtype_name
from bridge.frontend.onnx.site import MICROSOFT, Site, Value, converts, require
from bridge.relay_ops.dtypes import DTYPES
from bridge.relay_ops.errors import UnsupportedModelError

op = relax.op


@converts("Shape")
def _shape(site: Site) -> Value:
    return np.array(site.shape(0)[site.attrs.get("start", 0) : site.attrs.get("end")], "int64")


@converts("Size")
def _size(site: Site) -> Value:
    return np.array(math.prod(site.shape(0)), "int64")


@converts("Identity")
def _identity(site: Site) -> Value:
    return site[0]


@converts("Dropout")
def _dropout(site: Site) -> Value:
    require(
        site[2] is None or not site.constant(2, "training_mode"),
        "it is in training mode; export for inference",
    )
    return [site[0], np.ones(site.shape(0), "bool")]


@converts("Cast", "CastLike")
def _cast(site: Site) -> Value:
    dtype = dtype_name(site.attrs["to"]) if site[1] is None else site.dtype(1)
    require(dtype in DTYPES, f"{dtype} tensors are not supported")
    if isinstance(site[0], np.ndarray):
        return site[0].astype(dtype)
    return site[0] if dtype == site.dtype(0) else op.astype(site[0], dtype)


@converts("Clip")
def _clip(site: Site) -> Value:
    result = site.tensor(0)
    for index, name, bounded in ((1, "min", op.maximum), (2, "max", op.minimum)):
        bound = site.attrs.get(name, site.known(index))
        if bound is not None:
            result = bounded(result, site.scalar(np.asarray(bound).item()))
        elif site[index] is not None:
            result = bounded(result, site[index])
    return result


@converts("Sum", "Mean", "Max", "Min")
def _variadic(site: Site) -> Value:
    combine = {"Max": op.maximum, "Min": op.minimum}.get(site.op_type, op.add)
    result = reduce(lambda a, b: site.emit(combine(a, b)), map(site.emit, site.inputs))
    return op.divide(result, site.scalar(len(site.inputs))) if site.op_type == "Mean" else result


@converts("Pow")
def _pow(site: Site) -> Value:
    require(site.dtype(0).startswith("float"), "powers of integers are not supported")
    return op.power(site.tensor(0), site.emit(site.as_op("CastLike", site[1], site[0])))


@converts("Gemm")
def _gemm(site: Site) -> Value:
    """TVM scales the first operand by alpha, which parts it from its codes."""
    left, right = (
        op.permute_dims(site.tensor(index), [1, 0]) if site.attrs.get(flag) else site.tensor(index)
        for index, flag in enumerate(("transA", "transB"))
    )
    alpha, beta = site.attrs.get("alpha", 1.0), site.attrs.get("beta", 1.0)
    result = op.matmul(left, right) if alpha == 1 else op.matmul(left, right) * site.scalar(alpha)
    if site[2] is None or beta == 0:
        return result
    return result + (site.tensor(2) if beta == 1 else site.tensor(2) * site.scalar(beta))


@converts("Softmax")
def _softmax(site: Site) -> Value:
    """Before opset 13 it spans all the axes from `axis` on. Over the last alone it needs no reshapes."""
    is_last = site.attrs.get("axis", 1 if site.opset < 13 else -1) in (-1, len(site.shape(0)) - 1)
    return op.nn.softmax(site.tensor(0), -1) if is_last else site.by_tvm()


@converts("Div", "Mod")
def _divide(site: Site) -> Value:
    a, b, is_float = site.tensor(0), site.tensor(1), "float" in site.dtype(0)
    require(
        is_float or site.known(1) is None or site.constant(1, "divisor").all(),
        "it divides an integer by zero",
    )
    if site.op_type == "Div":
        return op.divide(a, b)
    if site.attrs.get("fmod"):
        return op.mod(a, b)
    if not is_float:
        return op.floor_mod(a, b)
    rest, zero = site.emit(op.mod(a, b)), site.scalar(0)
    is_opposed = op.logical_and(
        op.not_equal(rest, zero), op.logical_xor(op.less(rest, zero), op.less(b, zero))
    )
    return op.where(is_opposed, rest + b, rest)


@converts("Sign")
def _sign(site: Site) -> Value:
    data = site.tensor(0)
    return op.where(op.isnan(data), data, op.sign(data)) if "float" in site.dtype(0) else op.sign(data)


@converts("ThresholdedRelu")
def _thresholded_relu(site: Site) -> Value:
    data = site.tensor(0)
    return op.where(op.greater(data, site.scalar(site.attrs.get("alpha", 1.0))), data, site.scalar(0))


@converts("LRN")
def _local_response_norm(site: Site) -> Value:
    data, shape, size = site.tensor(0), site.shape(0), site.attrs["size"]
    squares = op.reshape(data * data, (shape[0], 1, shape[1], math.prod(shape[2:])))
    means = op.nn.avg_pool2d(
        squares, (size, 1), padding=((size - 1) // 2, 0, size // 2, 0), count_include_pad=True
    )
    alpha, beta, bias = (
        site.scalar(site.attrs.get(*each)) for each in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1))
    )
    return data / op.power(site.emit(op.reshape(means, shape)) * alpha + bias, beta)


@converts("Concat")
def _concat(site: Site) -> Value:
    return site.by_tvm(*(each for index, each in enumerate(site.inputs) if math.prod(site.shape(index))))


@converts("ConstantOfShape", "Range")
def _shaped_by_values(site: Site) -> Value:
    """With constant inputs these are computed before they come here."""
    raise UnsupportedModelError("its shape depends on an input's values")


@converts("Reshape", "Expand", "Split", "Squeeze", "Unsqueeze")
def _shaped_by_constants(site: Site) -> Value:
    options = [None if site[i] is None else site.constant(i, "shape") for i in range(1, len(site.inputs))]
    return site.by_tvm(site[0], *options)


@converts("LpNormalization")
def _lp_normalization(site: Site) -> Value:
    data, is_l1 = site.tensor(0), site.attrs.get("p", 2) == 1
    total = op.sum(op.abs(data) if is_l1 else data * data, site.attrs.get("axis", -1), keepdims=True)
    return data / op.maximum(
        total if is_l1 else op.sqrt(total), site.scalar(float(np.finfo(site.dtype(0)).tiny))
    )


@converts("BatchNormalization")
def _batch_norm(site: Site) -> Value:
    require(not site.attrs.get("training_mode"), "it is in training mode; export for inference")
    return site.by_tvm()[0]


@converts("LayerNormalization")
def _layer_norm(site: Site) -> Value:
    """TVM takes the normalized axes from the rank of the gain, which may be smaller."""
    shape = site.shape(0)
    first = site.attrs.get("axis", -1) % len(shape)

    def spread(index: int) -> relax.Expr:
        values = np.zeros((), site.dtype(0)) if site[index] is None else site.known(index)
        if values is None:
            return op.broadcast_to(site[index], shape[first:])
        return site.emit(np.broadcast_to(values, (1,) * first + shape[first:]).reshape(shape[first:]))

    axes = list(range(first, len(shape)))
    return op.nn.layer_norm(site.tensor(0), spread(1), spread(2), axes, site.attrs.get("epsilon", 1e-5))


@converts("Einsum")
def _einsum(site: Site) -> Value:
    return op.einsum(
        [site.emit(each) for each in site.inputs], site.attrs.text("equation", "").replace(" ", "")
    )


@converts(f"{MICROSOFT}.Gelu")
def _gelu(site: Site) -> Value:
    return op.nn.gelu(site.tensor(0))
