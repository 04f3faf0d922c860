"""The fused ops that ONNX Runtime's transformer optimizer writes before a model is quantized."""

import math

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters.integer import dequantize_accumulator, matmul_accumulator
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.relay_ops.ir.views import counting, filled
from bridge.relay_ops.sizes import Extent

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


@converts(f"{MICROSOFT}.SkipLayerNormalization")
def _skip_layer_norm(ctx: NodeContext) -> Value:
    require(not any(ctx.outputs[1:3]), "its mean and deviation outputs are not supported")
    data = ctx.tensor(0) if ctx[4] is None else ctx.tensor(0) + ctx.tensor(4)
    total = ctx.emit(data + ctx.tensor(1))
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


def _attend(ctx: NodeContext, projected: relax.Expr, mask_at: int) -> Value:
    """Self-attention. `projected` holds the queries, keys and values, concatenated on its last axis."""
    batch, tokens, width = type_of(projected).shape
    heads, width = ctx.attrs["num_heads"], width // 3
    require(set(ctx.attrs.get("qkv_hidden_sizes", [width])) == {width}, "its three widths must be equal")
    split = (batch, tokens, heads, width // heads)
    queries, keys, values = (
        op.reshape(op.strided_slice(projected, [2], [i * width], [(i + 1) * width]), split) for i in range(3)
    )
    scores = op.matmul(op.permute_dims(queries, [0, 2, 1, 3]), op.permute_dims(keys, [0, 2, 3, 1]))
    scores = scores * ctx.emit(np.array(ctx.attrs.get("scale") or (width // heads) ** -0.5, "float32"))
    penalty = np.array(ctx.attrs.get("mask_filter_value", -10000.0), "float32")
    if ctx[mask_at] is not None:
        masked = _masked_tokens(ctx, mask_at, batch, tokens)
        scores = scores + op.astype(masked, "float32") * ctx.emit(penalty)
    if ctx.attrs.get("unidirectional"):
        is_later = op.less(op.reshape(counting(tokens, "int32"), (tokens, 1)), counting(tokens, "int32"))
        scores = scores + op.where(
            is_later, *map(ctx.emit, (np.array(np.finfo("float32").min), np.zeros((), "float32")))
        )
    mixed = op.matmul(op.nn.softmax(scores, -1), op.permute_dims(values, [0, 2, 1, 3]))
    return op.reshape(op.permute_dims(mixed, [0, 2, 1, 3]), (batch, tokens, width))


def _masked_tokens(ctx: NodeContext, index: int, batch: Extent, tokens: Extent) -> relax.Expr:
    mask, shape = ctx.tensor(index), ctx.shape(index)
    if shape == (batch,):  # It holds each sequence's length.
        return op.greater_equal(counting(tokens, "int32"), op.reshape(mask, (batch, 1, 1, 1)))
    require(shape in ((batch, tokens), (batch, tokens, tokens)), f"a mask of shape {shape} is not supported")
    return op.less_equal(
        op.reshape(mask, (batch, 1, math.prod(shape[1:-1]), tokens)), ctx.scalar(0, like=index)
    )


@converts(f"{MICROSOFT}.Attention")
def _attention(ctx: NodeContext) -> Value:
    require(
        all(operand is None for operand in ctx.inputs[4:]), "past state and attention bias are not supported"
    )
    projected = op.matmul(ctx.tensor(0), ctx.tensor(1))
    return _attend(ctx, ctx.emit(projected if ctx[2] is None else projected + ctx.tensor(2)), 3)


@converts(f"{MICROSOFT}.QAttention")
def _quantized_attention(ctx: NodeContext) -> Value:
    require(ctx[8] is None, "past state is not supported")
    accumulator = matmul_accumulator(ctx, ctx[0], ctx[1], ctx[6], ctx[7])
    return _attend(ctx, dequantize_accumulator(ctx, accumulator, ctx[3], ctx[4], ctx[2]), 5)
