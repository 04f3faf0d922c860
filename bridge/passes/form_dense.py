"""Matrix products with quantized weights become qnn.dense."""

import functools
import itertools

import numpy as np
from tvm import relax

from bridge.passes.operands import (
    Rows,
    activations,
    dequantize_accumulators,
    dynamic_rows,
    matrix_weights,
    uncenter,
)
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.views import slice_axis
from bridge.relay_ops.qnn.accumulation import INT32_MAX, heaviest_filter
from bridge.relay_ops.quantization import Quantization, reach

_WIDE = 2**15 - 1


def form_dense(node: Node, builder: Builder) -> relax.Expr | None:
    """qnn.dense takes matrices, so the input is reshaped before it and the result after it."""
    weight = matrix_weights(node, builder)
    if weight is None or weight.parameters.block_size:
        return None
    codes, parameters = weight.codes, weight.parameters.permuted((1, 0))
    data = node.inputs[0]
    as_rows = (data.size // data.shape[-1], data.shape[-1])
    by_input = parameters.axis == 0
    zero_point = parameters.zero_point.reshape((1, -1) if by_input else (-1, 1))
    layer = _Layer(builder, codes, parameters.zero_point if parameters.per_tensor else zero_point)

    if (static := activations(data)) and not by_input:
        rows = relax.op.reshape(static.codes.expr, as_rows)
        result = layer.apply(rows, static.parameters, parameters.scale)
    elif (chosen := dynamic_rows(data)) and not (by_input or chosen.block_size) and layer.is_exact(255):
        result = layer.apply_dynamic(chosen, parameters.scale)
    else:
        result = _apply_wide(layer, data, as_rows, parameters)
    return relax.op.reshape(result, node.shape)


class _Layer:
    def __init__(self, builder: Builder, codes: Node, zero_point: np.ndarray) -> None:
        self.builder, self.codes, self.zero_point = builder, codes, zero_point
        self.centered = qnn.Dense(0, zero_point).centered_weights(codes.data)

    def is_exact(self, input_reach: int, part: slice = slice(None)) -> bool:
        return heaviest_filter(self.centered[:, part]) * input_reach <= INT32_MAX

    def apply(self, rows: relax.Expr, given: Quantization, weight_scale: np.ndarray) -> relax.Expr:
        """The float result. A sum that could overflow int32 is made in parts."""
        k, input_reach = self.codes.shape[1], reach(given.dtype, given.zero_point)
        for count in itertools.count(1):
            parts = [slice(k * i // count, k * (i + 1) // count) for i in range(count)]
            if all(self.is_exact(input_reach, part) for part in parts):
                break
        data, results = self.builder.emit(rows), []
        for part in parts:
            zero_point = self.zero_point[:, part] if self.zero_point.shape == (1, k) else self.zero_point
            dense = qnn.Dense(int(given.zero_point), zero_point)
            accumulator = dense(
                slice_axis(data, 1, part.start, part.stop), slice_axis(self.codes, 1, part.start, part.stop)
            )
            results.append(dequantize_accumulators(accumulator, given.scale * weight_scale, 1))
        return functools.reduce(relax.op.add, results)

    def apply_dynamic(self, given: Rows, weight_scale: np.ndarray) -> relax.Expr:
        accumulator = qnn.Dense(0, self.zero_point)(given.codes, self.codes.expr)
        if given.zero_point is not None:
            sums = qnn.constant(self.centered.sum(1, dtype="int32"))
            accumulator = uncenter(accumulator, given.zero_point, sums)
        return relax.op.multiply(dequantize_accumulators(accumulator, weight_scale, 1), given.scale)


def _apply_wide(layer: _Layer, data: Node, as_rows: tuple[int, int], parameters: Quantization) -> relax.Expr:
    """Activations become 16-bit, which has room for scales on the summed axis."""
    builder, static = layer.builder, activations(data)
    if static:
        rows = builder.emit(data.on(relax.op.reshape(static.codes.expr, as_rows)))
    else:
        rows = builder.emit(relax.op.reshape(data.expr, as_rows))
    weight_scale = parameters.scale
    if parameters.axis == 0:
        weight_scale = np.asarray(parameters.scale.max())
        rows = builder.emit(relax.op.multiply(rows.expr, qnn.constant(parameters.scale / weight_scale)))

    peak = float(static.parameters.scale) * static.parameters.reach if static else 1.0
    wide = Quantization.of(peak / _WIDE, 0, "int16", low=-_WIDE, high=_WIDE)
    if static:
        return layer.apply(qnn.Quantize(wide)(rows.expr), wide, weight_scale)
    peaks = relax.op.max(relax.op.abs(rows.expr), axis=[1], keepdims=True)
    peaks = builder.emit(relax.op.maximum(peaks, qnn.constant(np.finfo("float32").tiny))).expr
    codes = qnn.Quantize(wide)(relax.op.divide(rows.expr, peaks))
    return relax.op.multiply(layer.apply(codes, wide, weight_scale), peaks)
