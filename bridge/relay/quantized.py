"""The `qnn.*` ops other than the products, in the patterns that Relay's own frontends write."""

import numpy as np

from bridge.relay.elementwise import round_to_even
from bridge.relay.products import worst_case
from bridge.relay.program import Expr, call, cast, constant, reshape
from bridge.relay.writing import RelayWriter, writes
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.qnn.accumulation import INT32_MAX
from bridge.relay_ops.quantization import Quantization, along


def _parameters(codes: Quantization) -> tuple[Expr, Expr]:
    return constant(codes.scale, "float32"), constant(codes.zero_point, "int32")


def _axis(codes: Quantization) -> int:
    return -1 if codes.axis is None else codes.axis


def _narrowed(data: Expr, codes: Quantization) -> Expr:
    """A fused ReLU, or a source's narrow range."""
    limits = np.iinfo(codes.dtype)
    is_full = (codes.low, codes.high) == (limits.min, limits.max)
    return data if is_full else call("clip", data, a_min=float(codes.low), a_max=float(codes.high))


def _quantized(data: Expr, codes: Quantization) -> Expr:
    return _narrowed(
        call("qnn.quantize", data, *_parameters(codes), out_dtype=codes.dtype, axis=_axis(codes)), codes
    )


def _dequantized(data: Expr, codes: Quantization) -> Expr:
    return call("qnn.dequantize", data, *_parameters(codes), out_dtype="float32", axis=_axis(codes))


@writes(qnn.Quantize.name)
def _quantize(node: Node, writer: RelayWriter) -> Expr:
    return _quantized(writer[node.inputs[0]], qnn.Quantize.from_call(node.call).output)


@writes(qnn.Dequantize.name)
def _dequantize(node: Node, writer: RelayWriter) -> Expr:
    return _dequantized(writer[node.inputs[0]], qnn.Dequantize.from_call(node.call).input)


@writes(qnn.Requantize.name)
def _requantize(node: Node, writer: RelayWriter) -> Expr:
    """Relay takes positive scales and an int32 bias. Where those would lose a step, the stage is float."""
    stage, accumulator, rank = qnn.Requantize.from_call(node.call), writer[node.inputs[0]], len(node.shape)
    scale, signs = np.abs(stage.input_scale), np.sign(stage.input_scale)
    bias, multiplier = np.rint(stage.bias / scale.astype("float64")), scale / stage.output.scale
    fits = np.abs(bias).max() + worst_case(node.inputs[0]) <= INT32_MAX
    if not fits or not stage.output.per_tensor or not ((multiplier >= 2**-30) & (multiplier <= 1)).all():
        gain, shift = (
            constant(along(array, stage.axis, rank), "float32") for array in (stage.input_scale, stage.bias)
        )
        return _quantized(
            call("add", call("multiply", cast(accumulator, "float32"), gain), shift), stage.output
        )
    if (signs < 0).any():
        accumulator = call("multiply", accumulator, constant(along(signs, stage.axis, rank), "int32"))
    if bias.any():
        vector = constant(np.broadcast_to(bias, node.shape[stage.axis]), "int32")
        accumulator = call("nn.bias_add", accumulator, vector, axis=stage.axis)
    source = constant(scale, "float32"), constant(0, "int32")
    codes = call(
        "qnn.requantize",
        accumulator,
        *source,
        *_parameters(stage.output),
        axis=stage.axis,
        out_dtype=node.dtype,
    )
    return _narrowed(codes, stage.output)


@writes(qnn.Add.name, qnn.Mul.name)
def _binary(node: Node, writer: RelayWriter) -> Expr:
    op, (lhs, rhs) = node.qnn, writer.operands(node)
    assert isinstance(op, qnn.Add | qnn.Mul)
    # Relay's result has its first operand's dtype.
    if op.lhs.dtype == op.rhs.dtype == op.output.dtype and min(op.multipliers()) >= 2**-30:
        stages = (*_parameters(op.lhs), *_parameters(op.rhs), *_parameters(op.output))
        return _narrowed(call(op.name, lhs, rhs, *stages), op.output)
    name = "add" if isinstance(op, qnn.Add) else "multiply"
    return _quantized(call(name, _dequantized(lhs, op.lhs), _dequantized(rhs, op.rhs)), op.output)


@writes(qnn.Lookup.name)
def _lookup(node: Node, writer: RelayWriter) -> Expr:
    codes = writer[node.inputs[0]]
    positions = codes if node.inputs[0].dtype == "uint8" else call("reinterpret", codes, dtype="uint8")
    return call("take", constant(qnn.Lookup.from_call(node.call).table), positions, axis=0, mode="fast")


@writes(qnn.ChooseParams.name)
def _choose_params(node: Node, writer: RelayWriter) -> Expr:
    op, data = qnn.ChooseParams.from_call(node.call), reshape(writer[node.inputs[0]], [-1])
    zero, low, high, floor = (constant(number, "float32") for number in (0, op.low, op.high, op.min_scale))
    least, most = (
        call(f"{end}imum", call(end, data, axis=[0], keepdims=True), zero) for end in ("min", "max")
    )
    scale = call(
        "maximum", call("divide", call("subtract", most, least), constant(op.high - op.low, "float32")), floor
    )
    zero_point = call("minimum", call("subtract", low, round_to_even(call("divide", least, scale))), high)
    return call("concatenate", call("tuple", scale, zero_point), axis=0)


@writes(qnn.DynamicQuantize.name)
def _dynamic_quantize(node: Node, writer: RelayWriter) -> Expr:
    op, (data, scale, zero_point) = qnn.DynamicQuantize.from_call(node.call), writer.operands(node)
    steps = round_to_even(call("multiply", data, call("divide", constant(1, "float32"), scale)))
    return cast(
        call("clip", call("add", steps, zero_point), a_min=float(op.low), a_max=float(op.high)), op.dtype
    )


@writes(qnn.DynamicDequantize.name)
def _dynamic_dequantize(node: Node, writer: RelayWriter) -> Expr:
    codes, scale, zero_point = writer.operands(node)
    return call("multiply", call("subtract", cast(codes, "float32"), zero_point), scale)
