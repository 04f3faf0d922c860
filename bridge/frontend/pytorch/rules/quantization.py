"""Every way of quantizing and dequantizing, as the `quantized_decomposed` primitives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.primitives import aten, decomposed
from bridge.frontend.pytorch.refusals import DeclinedError
from bridge.frontend.pytorch.rules.registry import record, rule, varies
from bridge.frontend.pytorch.schemas import find_each
from bridge.frontend.pytorch.tape import ACTIVE, MissingScale, unrecorded
from bridge.frontend.pytorch.values import CODE_DTYPES, dtype_name, quantization_of, widened
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.quantization import Quantization

_SMALLEST_SCALE = float(torch.finfo(torch.float32).tiny)
_OUTPUT_PARAMETERS = (
    ("output_scale", "output_zero_point"),
    ("Y_scale_i", "Y_zero_point_i"),
    ("scale", "zero_point"),
)


@rule("dequantize.self", on_quantized=True, on_constants=True, on_halves=True)
def _dequantize(x: Tensor) -> Tensor:
    return ACTIVE.get().handle(ACTIVE.get().value(x)) if x.is_quantized else x.float()


rule("dequantize.tensors", on_quantized=True, on_constants=True)(
    lambda tensors: [x.dequantize() for x in tensors]
)


def to_float(x: Tensor) -> Tensor:
    return x.dequantize() if x.is_quantized else x


def round_trip(x: Tensor, codes: Quantization) -> Tensor:
    limits = (codes.low, codes.high, getattr(torch, codes.dtype))
    if codes.axis is None:
        parameters: tuple[Any, ...] = (float(codes.scale), int(codes.zero_point), *limits)
        return decomposed.dequantize_per_tensor(
            decomposed.quantize_per_tensor(to_float(x), *parameters), *parameters
        )
    parameters = (torch.from_numpy(codes.scale), torch.from_numpy(codes.zero_point), codes.axis, *limits)
    return decomposed.dequantize_per_channel(
        decomposed.quantize_per_channel(to_float(x), *parameters), *parameters
    )


def quantize_as(x: Tensor, codes: Quantization) -> Tensor:
    """Quantize `x`. The handle has a quantized dtype, unless the codes are per channel: then it is float."""
    tape = ACTIVE.get()
    return tape.handle(tape.value(round_trip(x, codes)), quantized=codes.per_tensor)


def requested(arguments: dict[str, Any]) -> Quantization | None:
    """The quantization that the arguments of a `quantized::` op ask for its result."""
    tensors = [tensor for tensor in find_each(Tensor, arguments) if tensor.is_quantized]
    dtype = dtype_name(CODE_DTYPES[tensors[0].dtype]) if tensors else "uint8"
    for scale, zero_point in _OUTPUT_PARAMETERS:
        if arguments.get(scale) is not None and arguments.get(zero_point) is not None:
            return Quantization.of(arguments[scale], arguments[zero_point], dtype)
    return None


def found_on(result: Any) -> Quantization | None:
    is_quantized = isinstance(result, Tensor) and result.is_quantized
    return quantization_of(result) if is_quantized and result.qscheme() == torch.per_tensor_affine else None


def quantize_results(result: Any, wanted: Any) -> Any:
    if isinstance(wanted, tuple | list):
        return type(result)([quantize_results(*pair) for pair in zip(result, wanted, strict=True)])
    return result if wanted is None else quantize_as(result, wanted)


def with_scale(x: Tensor, *, or_dynamic: bool = True) -> Tensor:
    """Quantize a float operand of an integer product: by its table if it has one, or else dynamically."""
    tape = ACTIVE.get()
    value = tape.value(x)
    if value.quantization is not None or not value.varies or x.dtype != torch.float32:
        return x
    if value.table is not None:
        return round_trip(x, value.table.fitting_quantization())
    if not or_dynamic:
        return x
    result = fake_quantize_dynamically(x, torch.uint8, 0, 255)
    if not tape.is_repeating:
        dequantize = tape.value(result).node
        tape.missing_scales.append(MissingScale(dequantize.args[0], dequantize))
    return result


def fake_quantize_dynamically(x: Tensor, dtype: torch.dtype, low: int, high: int) -> Tensor:
    """The range of `x` maps to `low`..`high`."""
    scale, zero_point = decomposed.choose_qparams.tensor(to_float(x), low, high, _SMALLEST_SCALE, dtype)
    parameters = (scale, zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)
    codes = decomposed.quantize_per_tensor.tensor(to_float(x), *parameters)
    return decomposed.dequantize_per_tensor.tensor(codes, *parameters).to(to_float(x).dtype)


@unrecorded
def _static(scale: Any, zero_point: Any, dtype: str, axis: int | None = None, *limits: int) -> Quantization:
    if varies(scale, zero_point):
        raise DeclinedError(
            "its scale depends on an input; use quantize_dynamic or PT2E's dynamic quantization"
        )
    scale, zero_point = (
        widened(value).numpy(force=True) if isinstance(value, Tensor) else value
        for value in _examples(scale, zero_point)
    )
    return Quantization.of(scale, zero_point, dtype, axis, *limits)


def _examples(*values: Any) -> list[Any]:
    return [ACTIVE.get().example(value) if isinstance(value, Tensor) else value for value in values]


def _code_name(dtype: torch.dtype) -> str:
    return dtype_name(CODE_DTYPES.get(dtype, dtype))


@rule("quantize_per_tensor quantize_per_tensor.tensor_qparams", on_quantized=True)
def _quantize(x: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
    return quantize_as(x, _static(scale, zero_point, _code_name(dtype)))


@rule("quantize_per_tensor.tensors", on_quantized=True)
def _quantize_each(
    tensors: list[Tensor], scales: Tensor, zero_points: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    return [_quantize(*operands, dtype) for operands in zip(tensors, scales, zero_points, strict=True)]


@rule("quantize_per_channel", on_quantized=True)
def _quantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype
) -> Tensor:
    return quantize_as(x, _static(scales, zero_points, _code_name(dtype), axis % x.ndim))


@rule("quantize_per_tensor_dynamic", on_quantized=True)
def _quantize_dynamically(x: Tensor, dtype: torch.dtype, reduce_range: bool) -> Tensor:
    if dtype not in CODE_DTYPES:
        raise DeclinedError(f"{dtype} is not supported; quantize to 8 bits")
    is_reduced = reduce_range and torch.backends.quantized.engine != "qnnpack"  # That engine ignores it.
    limits, shrink = torch.iinfo(CODE_DTYPES[dtype]), 2 if is_reduced else 1
    return fake_quantize_dynamically(x, CODE_DTYPES[dtype], limits.min // shrink, limits.max // shrink)


@rule("fake_quantize_per_channel_affine", on_quantized=True, on_constants=True)
def fake_quantize(x: Tensor, scale: Any, zero_point: Any, axis: int | None, low: int, high: int) -> Tensor:
    dtypes = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32)
    dtype = next(
        candidate
        for candidate in dtypes
        if torch.iinfo(candidate).min <= low and high <= torch.iinfo(candidate).max
    )
    if axis is not None and scale.numel() not in (1, x.shape[axis]):
        raise UnsupportedModelError(f"it has {scale.numel()} scales for {x.shape[axis]} channels")
    axis = None if axis is None else axis % x.ndim
    return round_trip(x, _static(scale, zero_point, dtype_name(dtype), axis, low, high)).to(to_float(x).dtype)


@rule(
    "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams",
    on_quantized=True,
    on_constants=True,
)
def _fake_quantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    return fake_quantize(x, scale, zero_point, None, low, high)


@rule("fused_moving_avg_obs_fake_quant", on_constants=True)
def _fused_fake_quantize(x: Tensor, _observing: Tensor, _enabled: Tensor, *arguments: Any) -> Tensor:
    """The op that a fused fake-quantizer becomes in TorchScript."""
    *state, averaging, low, high, axis, per_channel, symmetric = arguments
    least, most, scale, zero_point = (tensor.clone() for tensor in state)
    if not least.numel() or (least > most).any():
        raise UnsupportedModelError("this observer has seen no data; run the model on real inputs first")
    flags, options = (
        (torch.tensor([0]), torch.tensor([1])),
        (averaging, low, high, axis, per_channel, symmetric),
    )
    unrecorded(aten.fused_moving_avg_obs_fake_quant)(
        *_examples(x), *flags, least, most, scale, zero_point, *options
    )
    return fake_quantize(x, scale, zero_point, axis if per_channel else None, low, high)


@rule("int_repr", on_quantized=True)
def _codes(x: Tensor) -> Tensor:
    codes = _quantization(x)
    limits = (codes.low, codes.high, getattr(torch, codes.dtype))
    return decomposed.quantize_per_tensor(x.dequantize(), float(codes.scale), int(codes.zero_point), *limits)


@rule("_make_per_tensor_quantized_tensor")
def _from_codes(codes: Tensor, scale: float, zero_point: int) -> Tensor:
    limits = torch.iinfo(codes.dtype)
    real = decomposed.dequantize_per_tensor(codes, scale, zero_point, limits.min, limits.max, codes.dtype)
    return ACTIVE.get().handle(ACTIVE.get().value(real), quantized=True)


def _quantization(x: Tensor) -> Quantization:
    codes = ACTIVE.get().value(x).quantization
    if codes is None:
        raise UnsupportedModelError(
            "the tensor is float here, and has no scale; put a QuantStub before this op"
        )
    return codes


rule("q_scale", on_quantized=True)(lambda x: float(_quantization(x).scale))
rule("q_zero_point", on_quantized=True)(lambda x: int(_quantization(x).zero_point))
rule("qscheme", on_quantized=True)(lambda _: torch.per_tensor_affine)


def _register_decomposed(packet: Any) -> None:
    @rule(packet.default, on_constants=True)
    def with_numbers(x: Tensor, scale: float, zero_point: int, *limits: Any, out_dtype: Any = None) -> Tensor:
        _static(scale, zero_point, dtype_name(limits[2]), None, *limits[:2])
        return record(packet.default, x, scale, zero_point, *limits).to(dtype=out_dtype)

    @rule(packet.tensor, on_constants=True)
    @rule(packet.tensor2, on_constants=True)
    def with_tensors(
        x: Tensor, scale: Tensor, zero: Tensor, low: Any, high: Any, dtype: Any, out_dtype: Any = None
    ) -> Tensor:
        if varies(scale, zero):
            return record(packet.tensor, x, scale, zero, int(low), int(high), dtype).to(dtype=out_dtype)
        return with_numbers(x, float(scale), int(zero), int(low), int(high), dtype, out_dtype=out_dtype)


_register_decomposed(decomposed.quantize_per_tensor)
_register_decomposed(decomposed.dequantize_per_tensor)


def _register_per_channel(op: Any) -> None:
    @rule(op, on_constants=True)
    def per_channel(
        x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *limits: Any, out_dtype: Any = None
    ) -> Tensor:
        _static(scales, 0 if zeros is None else zeros, dtype_name(limits[2]), axis % x.ndim, *limits[:2])
        return record(op, x, scales, zeros, axis % x.ndim, *limits).to(dtype=out_dtype)


_register_per_channel(decomposed.quantize_per_channel.default)
_register_per_channel(decomposed.dequantize_per_channel.default)


@rule("choose_qparams_symmetric.tensor", decomposed)
def _choose_symmetric(
    x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax() / ((high - low) / 2)).clamp(min=eps).reshape(1)
    return scale.double(), torch.tensor([128 if dtype == torch.uint8 else 0])
