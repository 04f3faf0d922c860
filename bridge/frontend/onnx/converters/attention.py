"""ONNX Runtime's attention ops with as many heads of keys as of queries."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters.integer import dequantize_accumulator, matmul_accumulator
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.relay_ops.ir.views import counting
from bridge.relay_ops.ranges import Range, take_ranges, whole
from bridge.relay_ops.sizes import Extent

op = relax.op
_HEADS_FIRST = (0, 2, 1, 3)
_LOWEST = np.array(np.finfo("float32").min)


def by_head(ctx: NodeContext, data: relax.Expr, heads: int) -> relax.Expr:
    """From (batch, tokens, heads * width) to (batch, heads, tokens, width)."""
    batch, tokens, width = type_of(data).shape
    require(heads > 0 and width % heads == 0, f"a width of {width} does not split into {heads} heads")
    return ctx.emit(op.permute_dims(op.reshape(data, (batch, tokens, heads, width // heads)), _HEADS_FIRST))


def by_token(ctx: NodeContext, data: relax.Expr) -> relax.Expr:
    batch, heads, tokens, width = type_of(data).shape
    return ctx.emit(op.reshape(op.permute_dims(data, _HEADS_FIRST), (batch, tokens, heads * width)))


def parts_of(ctx: NodeContext, data: relax.Expr, axis: int, lengths: Sequence[Extent]) -> list[relax.Expr]:
    ranges, parts = whole(type_of(data).shape), []
    for number, length in enumerate(lengths):
        ranges[axis] = Range(sum(lengths[:number]), length)
        parts.append(ctx.emit(take_ranges(data, ranges)))
    return parts


def after(ctx: NodeContext, past: Value, new: relax.Expr, axis: int = -2) -> relax.Expr:
    """The earlier calls' tokens, if there are any, and then this call's."""
    is_first = past is None or type_of(past).shape[axis] == 0
    return new if is_first else ctx.emit(op.concat([ctx.emit(past), new], axis))


def scores_of(ctx: NodeContext, queries: relax.Expr, keys: relax.Expr) -> relax.Expr:
    scale = np.array(ctx.attrs.get("scale") or type_of(queries).shape[-1] ** -0.5, "float32")
    return ctx.emit(op.matmul(queries, op.permute_dims(keys, [0, 1, 3, 2])) * ctx.emit(scale))


def closed_where(ctx: NodeContext, is_closed: relax.Expr) -> relax.Expr:
    """What is added to the scores."""
    return ctx.emit(op.where(is_closed, ctx.emit(_LOWEST), ctx.emit(np.zeros((), "float32"))))


def _attend(ctx: NodeContext, parts: Sequence[relax.Expr], mask_at: int, bias: Value = None) -> Value:
    """`parts` are the queries, keys and values, by head."""
    queries, keys, values = parts
    (batch, _, rows, _), tokens = type_of(queries).shape, type_of(keys).shape[2]
    scores = scores_of(ctx, queries, keys)
    scores = scores if bias is None else scores + ctx.emit(bias)
    penalty = np.array(ctx.attrs.get("mask_filter_value", -10000.0), "float32")
    if ctx[mask_at] is not None:
        masked = _masked_tokens(ctx, mask_at, batch, rows, tokens)
        scores = scores + op.astype(masked, "float32") * ctx.emit(penalty)
    if ctx.attrs.get("unidirectional"):
        own = op.reshape(counting(rows, "int32", tokens - rows), (rows, 1))
        scores = scores + closed_where(ctx, op.less(own, counting(tokens, "int32")))
    return by_token(ctx, ctx.emit(op.matmul(op.nn.softmax(scores, -1), values)))


def _masked_tokens(ctx: NodeContext, index: int, batch: Extent, rows: Extent, tokens: Extent) -> relax.Expr:
    mask, shape = ctx.tensor(index), ctx.shape(index)
    if shape == (batch,):  # It holds each sequence's length.
        return op.greater_equal(counting(tokens, "int32"), op.reshape(mask, (batch, 1, 1, 1)))
    require(shape[:-1] in ((batch,), (batch, rows)), f"a mask of shape {shape} is not supported")
    return op.less_equal(
        op.reshape(mask, (batch, 1, math.prod(shape[1:-1]), tokens)), ctx.scalar(0, like=index)
    )


def _attend_to_self(
    ctx: NodeContext, projected: relax.Expr, mask_at: int, past: Value, bias: Value = None
) -> Value:
    """`projected` holds the queries, keys and values, concatenated on its last axis. `past` stacks the last two."""
    width, heads = type_of(projected).shape[2] // 3, ctx.attrs["num_heads"]
    require(set(ctx.attrs.get("qkv_hidden_sizes", [width])) == {width}, "its three widths must be equal")
    queries, *others = (by_head(ctx, part, heads) for part in parts_of(ctx, projected, 2, [width] * 3))
    present = after(ctx, past, ctx.emit(op.concat([op.expand_dims(each, 0) for each in others], 0)))
    if past is not None:
        others = [ctx.emit(op.squeeze(part, [0])) for part in parts_of(ctx, present, 0, [1, 1])]
    return [_attend(ctx, [queries, *others], mask_at, bias), present]


@converts(f"{MICROSOFT}.Attention")
def _attention(ctx: NodeContext) -> Value:
    projected = op.matmul(ctx.tensor(0), ctx.tensor(1))
    projected = ctx.emit(projected if ctx[2] is None else projected + ctx.tensor(2))
    return _attend_to_self(ctx, projected, 3, ctx[4], ctx[5])


@converts(f"{MICROSOFT}.QAttention")
def _quantized_attention(ctx: NodeContext) -> Value:
    accumulator = matmul_accumulator(ctx, ctx[0], ctx[1], ctx[6], ctx[7])
    return _attend_to_self(ctx, dequantize_accumulator(ctx, accumulator, ctx[3], ctx[4], ctx[2]), 5, ctx[8])


@converts(f"{MICROSOFT}.MultiHeadAttention")
def _multi_head_attention(ctx: NodeContext) -> Value:
    require(
        all(operand is None for operand in ctx.inputs[8:]),
        "a cache of fixed length is not supported; export it with a past that grows",
    )
    ranks = [0 if ctx[at] is None else len(ctx.shape(at)) for at in range(3)]
    require(ranks in ([3, 3, 3], [3, 4, 4]), "its operands must not be packed")
    # Keys and values that come by head are a cache, and have their bias.
    parts, flat = [ctx.tensor(at) for at in range(3)], range(ranks.count(3))
    if ctx[3] is not None:
        for at, bias in enumerate(parts_of(ctx, ctx.tensor(3), 0, [ctx.shape(at)[2] for at in flat])):
            parts[at] = ctx.emit(parts[at] + bias)
    for at in flat:
        parts[at] = by_head(ctx, parts[at], ctx.attrs["num_heads"])
    if ctx.attrs.get("unidirectional"):
        require(
            ctx.shape(0)[1] == type_of(parts[1]).shape[2], "it is causal, so it needs as many keys as queries"
        )
    keys, values = after(ctx, ctx[6], parts[1]), after(ctx, ctx[7], parts[2])
    return [_attend(ctx, [parts[0], keys, values], 4, ctx[5]), keys, values]
