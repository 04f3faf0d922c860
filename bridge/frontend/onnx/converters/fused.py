"""The fused ops that ONNX Runtime's transformer optimizer writes before a model is quantized."""

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.relay_ops.ir.views import counting, filled

op = relax.op


@converts(f"{MICROSOFT}.QuickGelu")
def _quick_gelu(ctx: NodeContext) -> Value:
    return ctx.tensor(0) * op.sigmoid(ctx.tensor(0) * ctx.scalar(ctx.attrs.get("alpha", 1.702)))


@converts(f"{MICROSOFT}.FusedMatMul")
def _fused_matmul(ctx: NodeContext) -> Value:
    def operand(index: int, flag: str) -> relax.Expr:
        rank = len(ctx.shape(index))
        flipped = ctx.attrs.get(flag) and rank > 1
        return (
            op.permute_dims(ctx.tensor(index), [*range(rank - 2), -1, -2]) if flipped else ctx.tensor(index)
        )

    return op.matmul(operand(0, "transA"), operand(1, "transB")) * ctx.scalar(ctx.attrs.get("alpha", 1.0))


def _normalized(ctx: NodeContext, data: relax.Expr, gamma: Value, beta: Value) -> Value:
    ctx.attrs.setdefault("epsilon", 1e-12)
    return ctx.as_op("LayerNormalization", data, gamma, beta)


def rms_normalized(ctx: NodeContext, data: relax.Expr, gamma: Value, epsilon: float, axis: int = -1) -> Value:
    rank = len(type_of(data).shape)
    squares = op.mean(data * data, list(range(axis % rank, rank)), keepdims=True)
    return ctx.emit(data * op.rsqrt(squares + ctx.scalar(epsilon)) * ctx.emit(gamma))


@converts("SimplifiedLayerNormalization")
def _simplified_layer_norm(ctx: NodeContext) -> Value:
    return rms_normalized(
        ctx, ctx.tensor(0), ctx[1], ctx.attrs.get("epsilon", 1e-5), ctx.attrs.get("axis", -1)
    )


@converts(f"{MICROSOFT}.SkipLayerNormalization", f"{MICROSOFT}.SkipSimplifiedLayerNormalization")
def _skip_layer_norm(ctx: NodeContext) -> Value:
    require(not any(ctx.outputs[1:3]), "its mean and deviation outputs are not supported")
    is_simplified = "Simplified" in ctx.op_type
    bias = ctx[3 if is_simplified else 4]
    total = ctx.emit((ctx.tensor(0) if bias is None else ctx.tensor(0) + ctx.emit(bias)) + ctx.tensor(1))
    if is_simplified:
        return [rms_normalized(ctx, total, ctx[2], ctx.attrs.get("epsilon", 1e-12)), None, None, total]
    return [_normalized(ctx, total, ctx[2], ctx[3]), None, None, total]


@converts(f"{MICROSOFT}.EmbedLayerNormalization")
def _embed_layer_norm(ctx: NodeContext) -> Value:
    batch, tokens = ctx.shape(0)
    positions = ctx.emit(counting(tokens, "int64")) if ctx[8] is None else ctx[8]
    total = ctx.as_op("Gather", ctx[2], ctx[0]) + ctx.as_op("Gather", ctx[3], positions)
    total = ctx.emit(total if ctx[1] is None else total + ctx.as_op("Gather", ctx[4], ctx[1]))
    ctx.attrs.get("mask_index_type")  # Mark it as read: it does not affect the outputs.
    lengths = filled((batch,), np.int32(0)) if ctx[7] is None else op.sum(ctx.tensor(7), 1)
    return [_normalized(ctx, total, ctx[5], ctx[6]), lengths, total]
