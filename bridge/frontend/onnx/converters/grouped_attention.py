"""ONNX Runtime's `GroupQueryAttention`.

It writes each sequence's new keys right after that sequence's own length, over any padding. Here they go after all the
old ones, so that a cache only grows, and each place in the cache says which position its key has.
"""

from dataclasses import replace

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters.attention import (
    after,
    by_head,
    by_token,
    closed_where,
    parts_of,
    scores_of,
)
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.frontend.onnx.converters.rotary import counted_from, rotated
from bridge.relay_ops import conditions, sizes
from bridge.relay_ops.ir.views import counting, filled, scalar_of
from bridge.relay_ops.sizes import Extent

op = relax.op
GROUP_QUERY_ATTENTION = f"{MICROSOFT}.GroupQueryAttention"
ON_STATE = "GroupQueryAttentionOnState"
"""The same op on a cache that nothing else sees. Its first input and its first output are the cache's positions."""
_NOWHERE = np.array(2**31 - 1, "int64")
"""The position of a key that was written over."""


@converts(GROUP_QUERY_ATTENTION)
def _on_tensors(ctx: NodeContext) -> Value:
    batch, tokens, _ = ctx.shape(0)
    old = 0 if ctx[3] is None else ctx.shape(3)[2]
    held = None if old == 0 else op.broadcast_to(counting(old, "int64"), (batch, old))
    result, *caches, _, first = _attend(ctx, held)
    total = _total(ctx)
    if total is None:  # The caches' shape takes this to be 0, and each call checks that it is.
        first = first + _check_range(ctx, op.astype(ctx.tensor(6), "int64") - _number(ctx, old + tokens), 1)
    length = old + tokens if total is None else sizes.maximum(old, total)
    # Back to its own order, in which zeros follow each sequence's end.
    places, first = ctx.emit(op.reshape(counting(length, "int64"), (1, 1, length, 1))), _column(ctx, first, 4)
    sources = op.where(op.less(places, first), places, places - first + _number(ctx, old))
    sources = ctx.emit(op.minimum(sources, _number(ctx, old + tokens - 1)))
    is_used = ctx.emit(op.less(places, first + _number(ctx, tokens)))

    def in_order(cache: relax.Expr) -> relax.Expr:
        _, heads, _, width = type_of(cache).shape
        moved = op.gather_elements(cache, op.broadcast_to(sources, (batch, heads, length, width)), 2)
        return op.where(is_used, moved, ctx.scalar(0))

    return [result, *map(in_order, caches)]


@converts(f"{MICROSOFT}.{ON_STATE}")
def _on_state(ctx: NodeContext) -> Value:
    own = replace(ctx, inputs=ctx.inputs[1:], outputs=ctx.outputs[1:])
    if (total := _total(own)) is not None:
        ctx.importer.require(conditions.equal(total, own.shape(3)[2] + own.shape(0)[1]))
    result, keys, values, positions, _ = _attend(own, ctx.tensor(0))
    return [positions, result, keys, values]


def _total(ctx: NodeContext) -> Extent | None:
    """The longest sequence's length, unless an input's value gives it."""
    return None if isinstance(ctx[6], relax.Var) else ctx.extents(6)[0]


def _check_range(ctx: NodeContext, numbers: relax.Expr, end: Extent) -> relax.Expr:
    return ctx.emit(op.take(counting(end, "int64"), numbers, 0))


def _number(ctx: NodeContext, extent: Extent) -> relax.Expr:
    return ctx.emit(scalar_of(extent, "int64"))


def _column(ctx: NodeContext, numbers: relax.Expr, rank: int = 2) -> relax.Expr:
    return ctx.emit(op.reshape(ctx.emit(numbers), (ctx.shape(0)[0], *[1] * (rank - 1))))


def _attend(ctx: NodeContext, held: relax.Expr | None) -> list[relax.Expr]:
    """`held` are the old keys' positions.

    Gives the result, all the keys, all the values, all their positions, and each sequence's first new position.
    """
    require(all(operand is None for operand in ctx.inputs[12:]), "only its first 12 inputs are supported")
    require(ctx.attrs.get("causal", 1), "it must be causal")
    require(ctx[3] is None or ctx.dtype(3) == ctx.dtype(0), "a quantized cache is not supported")
    (batch, tokens, _), old = ctx.shape(0), 0 if ctx[3] is None else ctx.shape(3)[2]
    last = _check_range(ctx, _column(ctx, op.astype(ctx.tensor(5), "int64")), old + tokens)
    first = ctx.emit(op.maximum(last + _number(ctx, 1 - tokens), _number(ctx, 0)))
    own = positions = counted_from(ctx, first, tokens)
    if held is not None:
        held = ctx.emit(held)
        positions = after(ctx, ctx.emit(op.where(op.less(held, first), held, ctx.emit(_NOWHERE))), own, 1)
    queries, keys, values = _projections(ctx, own)
    keys, values = after(ctx, ctx[3], keys), after(ctx, ctx[4], values)
    heads, places = type_of(queries).shape[1], type_of(keys).shape[2]

    def for_each_head(cache: relax.Expr) -> relax.Expr:
        _, groups, _, width = type_of(cache).shape
        shared = op.broadcast_to(op.expand_dims(cache, 2), (batch, groups, heads // groups, places, width))
        return ctx.emit(op.reshape(shared, (batch, heads, places, width)))

    scores = scores_of(ctx, queries, for_each_head(keys))
    if cap := ctx.attrs.get("softcap"):
        scores = op.tanh(scores / ctx.scalar(cap)) * ctx.scalar(cap)
    where = ctx.emit(op.reshape(positions, (batch, 1, 1, places)))
    if ctx[10] is not None:
        scores = scores + _by_place(ctx, ctx.tensor(10), where)
    newest = ctx.emit(op.reshape(op.minimum(own, last), (batch, 1, tokens, 1)))
    is_closed = op.greater(where, newest)
    if (window := ctx.attrs.get("local_window_size", -1)) >= 0:
        is_closed = op.logical_or(is_closed, op.less_equal(where, newest - _number(ctx, window)))
    weights = _softmax(ctx, ctx.emit(scores + closed_where(ctx, is_closed)))
    return [
        by_token(ctx, ctx.emit(op.matmul(weights, for_each_head(values)))),
        keys,
        values,
        positions,
        first,
    ]


def _projections(ctx: NodeContext, positions: relax.Expr) -> list[relax.Expr]:
    """The queries, the keys and the values, by head."""
    heads = [ctx.attrs["num_heads"], *[ctx.attrs["kv_num_heads"]] * 2]
    require(min(heads) > 0 and heads[0] % heads[1] == 0, "its num_heads must be a multiple of kv_num_heads")
    if ctx[1] is None:
        parts = parts_of(ctx, by_head(ctx, ctx.tensor(0), sum(heads)), 1, heads)
    else:
        parts = [by_head(ctx, ctx.tensor(at), count) for at, count in enumerate(heads)]
    is_interleaved, tokens = bool(ctx.attrs.get("rotary_interleaved")), ctx.shape(0)[1]
    if not ctx.attrs.get("do_rotary"):
        return parts
    if ctx[9] is not None:  # For a first prompt, only the first of these counts.
        start = op.strided_slice(ctx.tensor(9), [0, 1], [0, 0], [1, 1], assume_inbound=True)
        is_prompt = op.equal(op.astype(ctx.tensor(6), "int64"), _number(ctx, tokens))
        positions = ctx.emit(op.where(is_prompt, counted_from(ctx, start, tokens), ctx.tensor(9)))
    return [
        *(rotated(ctx, part, positions, (ctx[7], ctx[8]), is_interleaved) for part in parts[:2]),
        parts[2],
    ]


def _by_place(ctx: NodeContext, bias: relax.Expr, positions: relax.Expr) -> relax.Expr:
    """From a bias by position."""
    (_, heads, rows, count), (batch, *_, places) = type_of(bias).shape, type_of(positions).shape
    sources = op.broadcast_to(op.minimum(positions, _number(ctx, count - 1)), (batch, heads, rows, places))
    return op.gather_elements(op.broadcast_to(bias, (batch, heads, rows, count)), sources, 3)


def _softmax(ctx: NodeContext, scores: relax.Expr) -> relax.Expr:
    """A sink is one more score, of a key with no value."""
    if not ctx.attrs.get("smooth_softmax", 0) > 0 and ctx[11] is None:
        return op.nn.softmax(scores, -1)
    batch, heads, rows, places = type_of(scores).shape
    sinks = filled((heads,), np.float32(0)) if ctx[11] is None else ctx.tensor(11)
    sinks = op.broadcast_to(op.reshape(sinks, (heads, 1, 1)), (batch, heads, rows, 1))
    return parts_of(ctx, ctx.emit(op.nn.softmax(op.concat([scores, sinks], 3), -1)), 3, [places])[0]
