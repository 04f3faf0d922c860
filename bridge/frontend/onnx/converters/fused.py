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


def _attend_to_self(ctx: NodeContext, projected: relax.Expr, mask_at: int) -> Value:
    """`projected` holds the queries, keys and values, concatenated on its last axis."""
    width = type_of(projected).shape[2] // 3
    require(set(ctx.attrs.get("qkv_hidden_sizes", [width])) == {width}, "its three widths must be equal")
    parts = [ctx.emit(op.strided_slice(projected, [2], [i * width], [(i + 1) * width])) for i in range(3)]
    return _attend(ctx, parts, mask_at)


def _attend(ctx: NodeContext, parts: list[relax.Expr], mask_at: int, bias: relax.Expr | None = None) -> Value:
    """`parts` are the queries, keys and values, each as (batch, tokens, heads * width)."""
    (batch, rows, width), (_, tokens, out_width) = (type_of(parts[at]).shape for at in (0, 2))
    heads = ctx.attrs["num_heads"]
    queries, keys, values = (
        op.reshape(part, (*type_of(part).shape[:2], heads, type_of(part).shape[2] // heads)) for part in parts
    )
    scores = op.matmul(op.permute_dims(queries, [0, 2, 1, 3]), op.permute_dims(keys, [0, 2, 3, 1]))
    scores = scores * ctx.emit(np.array(ctx.attrs.get("scale") or (width // heads) ** -0.5, "float32"))
    scores = scores if bias is None else scores + bias
    penalty = np.array(ctx.attrs.get("mask_filter_value", -10000.0), "float32")
    if ctx[mask_at] is not None:
        masked = _masked_tokens(ctx, mask_at, batch, rows, tokens)
        scores = scores + op.astype(masked, "float32") * ctx.emit(penalty)
    if ctx.attrs.get("unidirectional"):
        require(rows == tokens, "it is causal, so it needs as many keys as queries")
        is_later = op.less(op.reshape(counting(tokens, "int32"), (tokens, 1)), counting(tokens, "int32"))
        scores = scores + op.where(
            is_later, *map(ctx.emit, (np.array(np.finfo("float32").min), np.zeros((), "float32")))
        )
    mixed = op.matmul(op.nn.softmax(scores, -1), op.permute_dims(values, [0, 2, 1, 3]))
    return op.reshape(op.permute_dims(mixed, [0, 2, 1, 3]), (batch, rows, out_width))


def _masked_tokens(ctx: NodeContext, index: int, batch: Extent, rows: Extent, tokens: Extent) -> relax.Expr:
    mask, shape = ctx.tensor(index), ctx.shape(index)
    if shape == (batch,):  # It holds each sequence's length.
        return op.greater_equal(counting(tokens, "int32"), op.reshape(mask, (batch, 1, 1, 1)))
    require(shape in ((batch, tokens), (batch, rows, tokens)), f"a mask of shape {shape} is not supported")
    return op.less_equal(
        op.reshape(mask, (batch, 1, math.prod(shape[1:-1]), tokens)), ctx.scalar(0, like=index)
    )


@converts(f"{MICROSOFT}.Attention")
def _attention(ctx: NodeContext) -> Value:
    require(
        all(operand is None for operand in ctx.inputs[4:]), "past state and attention bias are not supported"
    )
    projected = op.matmul(ctx.tensor(0), ctx.tensor(1))
    return _attend_to_self(ctx, ctx.emit(projected if ctx[2] is None else projected + ctx.tensor(2)), 3)


@converts(f"{MICROSOFT}.QAttention")
def _quantized_attention(ctx: NodeContext) -> Value:
    require(ctx[8] is None, "past state is not supported")
    accumulator = matmul_accumulator(ctx, ctx[0], ctx[1], ctx[6], ctx[7])
    return _attend_to_self(ctx, dequantize_accumulator(ctx, accumulator, ctx[3], ctx[4], ctx[2]), 5)


@converts(f"{MICROSOFT}.MultiHeadAttention")
def _multi_head_attention(ctx: NodeContext) -> Value:
    require(
        all(operand is None for operand in ctx.inputs[6:]) and not any(ctx.outputs[1:]),
        "past state is not supported",
    )
    require(
        all(ctx[at] is not None and len(ctx.shape(at)) == 3 for at in range(3)),
        "its operands must not be packed",
    )
    parts, start = [ctx.tensor(at) for at in range(3)], 0
    for at in range(3) if ctx[3] is not None else ():
        end = start + ctx.shape(at)[2]
        parts[at], start = ctx.emit(parts[at] + op.strided_slice(ctx.tensor(3), [0], [start], [end])), end
    return _attend(ctx, parts, 4, None if ctx[5] is None else ctx.tensor(5))
