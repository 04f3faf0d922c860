"""Dense, convolution and matmul, in integers and in float."""

import math
from typing import Any

import numpy as np

from bridge.passes.sink_dequantize import only_selects
from bridge.relay.program import Expr, call, cast, constant, reshape, take, transpose
from bridge.relay.writing import NoRelayFormError, RelayWriter, writes
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.qnn.accumulation import INT32_MAX, heaviest_filter
from bridge.relay_ops.quantization import along, reach
from bridge.relay_ops.window import Window, window_of


def worst_case(product: Node) -> int:
    """A bound on the magnitude of a node's int32 accumulators."""
    op = product.qnn
    if isinstance(op, qnn.BatchMatmul):
        lhs, rhs = product.inputs
        return lhs.shape[-1] * reach(lhs.dtype, op.lhs_zero_point) * reach(rhs.dtype, op.rhs_zero_point)
    if isinstance(op, qnn.Dense | qnn.Conv) and product.inputs[1].is_constant:
        data, weight = product.inputs
        return heaviest_filter(op.centered_weights(weight.data)) * reach(data.dtype, op.input_zero_point)
    return INT32_MAX


def _scale_of(codes: Node) -> np.ndarray:
    """The scale that these codes were made with, or 1 if nothing states one."""
    while codes.op == "clip" or only_selects(codes):
        codes = codes.inputs[0]
    stated = isinstance(codes.qnn, qnn.Quantize | qnn.Requantize | qnn.Add | qnn.Mul) and codes.qnn.output
    return stated.scale if stated and stated.per_tensor else np.ones((), "float32")


def _scales(product: Node, writer: RelayWriter, channel_axis: int | None) -> tuple[Expr, Expr]:
    """Relay's products carry both operands' scales. TVM ignores them, but an accelerator's compiler may not.

    Ours leave them to the epilogue, so split that stage's scale into the input's and the rest.
    """
    stage, axis = np.ones((), "float32"), None
    for user in writer.users[product]:
        if isinstance(user.qnn, qnn.Requantize):
            stage, axis = np.abs(user.qnn.input_scale), user.qnn.axis
        elif isinstance(user.qnn, qnn.Dequantize):
            stage, axis = user.qnn.input.scale, user.qnn.input.axis
    first = _scale_of(product.inputs[0])
    return constant(first), constant((stage if axis == channel_axis else stage.max()) / first, "float32")


def _signed(weight: Node, zero_point: np.ndarray, writer: RelayWriter) -> tuple[Expr, np.ndarray]:
    """Constant weights as int8, with the zero points that go with them."""
    if weight.is_constant and weight.dtype == "uint8":
        return constant((weight.data ^ 128).view("int8")), zero_point - 128
    return writer[weight], zero_point


def _per_output(zero_point: np.ndarray) -> Expr:
    is_uniform = (zero_point == zero_point.flat[0]).all()
    return constant(zero_point.flat[0] if is_uniform else zero_point.ravel(), "int32")


@writes(qnn.Dense.name)
def _dense(node: Node, writer: RelayWriter) -> Expr:
    op, data = qnn.Dense.from_call(node.call), writer[node.inputs[0]]
    weight, zeros = _signed(node.inputs[1], op.kernel_zero_point, writer)
    input_zero, scales = constant(op.input_zero_point, "int32"), _scales(node, writer, 1)

    def product(rows: Expr, zero_point: np.ndarray, units: int, *scales: Expr) -> Expr:
        return call(
            "qnn.dense",
            data,
            rows,
            input_zero,
            _per_output(zero_point),
            *scales,
            units=units,
            out_dtype="int32",
        )

    if zeros.shape[-1:] in ((), (1,)) or (zeros == zeros.flat[0]).all():
        return product(weight, zeros, node.shape[1], *scales)
    # Relay has no zero point for each input channel, so their term is a product of its own.
    none, dtype = np.zeros(()), "int8" if node.inputs[1].is_constant else node.inputs[1].dtype
    term = product(constant(zeros, dtype), none, 1, scales[0], constant(1, "float32"))
    return call("subtract", product(weight, none, node.shape[1], *scales), term)


@writes(qnn.BlockDense.name)
def _block_dense(node: Node, writer: RelayWriter) -> Expr:
    """Relay has no scales for blocks, so the product is in float. The text still holds the weights as codes."""
    op, (data, weight, *scales) = qnn.BlockDense.from_call(node.call), writer.operands(node)
    blocks = np.arange(node.inputs[1].shape[1]) // op.block_size

    def by_element(values: np.ndarray) -> Expr:
        stored = constant(values, "float32")
        return take(stored, blocks, 1) if values.ndim else stored

    centered = call("subtract", cast(weight, "float32"), by_element(op.kernel.zero_point))
    rows = data if node.inputs[0].dtype == "float32" else cast(data, "float32")
    if scales:
        rows = call("multiply", rows, take(scales[0], blocks, 1))
    return call(
        "nn.dense", rows, call("multiply", centered, by_element(op.kernel.scale)), units=node.shape[1]
    )


def _geometry(window: Window, channels: int, groups: int) -> dict[str, Any]:
    return {
        "strides": window.strides,
        "padding": window.padding,
        "dilation": window.dilation,
        "groups": groups,
        "channels": channels,
        "kernel_size": window.kernel,
    }


@writes(qnn.Conv2d.name, qnn.Conv3d.name)
def _conv(node: Node, writer: RelayWriter) -> Expr:
    op, data = node.qnn, writer[node.inputs[0]]
    assert isinstance(op, qnn.Conv)
    if op.channels_last:
        raise NoRelayFormError("its channels are last; export the module as it was imported")
    weight, zeros = _signed(node.inputs[1], op.kernel_zero_point, writer)
    attrs = _geometry(op.window(node.inputs[1].shape), node.shape[1], op.groups) | {"out_dtype": "int32"}
    if op.spatial_axes == 2 and not np.ndim(op.input_zero_point):
        zero_points = constant(op.input_zero_point, "int32"), _per_output(zeros)
        return call("qnn.conv2d", data, weight, *zero_points, *_scales(node, writer, 1), **attrs)
    # Relay has no qnn.conv3d, and pads with one zero point. This is how it lowers qnn.conv2d on a CPU.
    rank = len(node.shape)
    data = call(
        "subtract", cast(data, "int16"), constant(along(np.asarray(op.input_zero_point), 1, rank), "int16")
    )
    weight = call("subtract", cast(weight, "int16"), constant(along(zeros, 0, rank), "int16"))
    return call(f"nn.conv{op.spatial_axes}d", data, weight, **attrs)


@writes("nn.conv2d", "nn.conv3d")
def _float_conv(node: Node, writer: RelayWriter) -> Expr:
    window = window_of(node.attrs, node.inputs[1].shape[2:])
    return call(node.op, *writer.operands(node), **_geometry(window, node.shape[1], int(node.attrs.groups)))


def _stacks(node: Node, writer: RelayWriter) -> list[Expr]:
    """Relay multiplies (batch, rows, depth) by (batch, columns, depth)."""
    (lhs, rhs), batch = node.inputs, node.shape[:-2]
    rank = len(rhs.shape)
    flipped = transpose(writer[rhs], [*range(rank - 2), rank - 1, rank - 2])
    stacks = []
    for value, shape in ((writer[lhs], lhs.shape), (flipped, (*rhs.shape[:-2], *rhs.shape[:-3:-1]))):
        if math.prod(shape[:-2]) != math.prod(batch):
            value, shape = call("broadcast_to", value, shape=(*batch, *shape[-2:])), (*batch, *shape[-2:])
        stacks.append(value if len(shape) == 3 else reshape(value, (math.prod(batch), *shape[-2:])))
    return stacks


def _unstacked(node: Node, result: Expr) -> Expr:
    return result if len(node.shape) == 3 else reshape(result, node.shape)


@writes(qnn.BatchMatmul.name)
def _batch_matmul(node: Node, writer: RelayWriter) -> Expr:
    op = qnn.BatchMatmul.from_call(node.call)
    zeros = (constant(zero, "int32") for zero in (op.lhs_zero_point, op.rhs_zero_point))
    operands = (*_stacks(node, writer), *zeros, *_scales(node, writer, None))
    return _unstacked(node, call("qnn.batch_matmul", *operands, out_dtype="int32", transpose_b=True))


@writes("matmul")
def _float_matmul(node: Node, writer: RelayWriter) -> Expr:
    lhs, rhs = node.inputs
    if len(rhs.shape) > 2:
        return _unstacked(node, call("nn.batch_matmul", *_stacks(node, writer), transpose_b=True))
    rows = reshape(writer[lhs], (lhs.size // lhs.shape[-1], lhs.shape[-1]))
    return reshape(call("nn.dense", rows, transpose(writer[rhs], [1, 0]), units=rhs.shape[1]), node.shape)
