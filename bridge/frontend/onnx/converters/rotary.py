"""ONNX Runtime's rotary position embedding. The standard's own is expanded by its definition."""

from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters.attention import by_head, by_token, parts_of
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.relay_ops.ir.views import counting

op = relax.op


def rotated(
    ctx: NodeContext,
    data: relax.Expr,
    positions: relax.Expr,
    tables: tuple[Value, Value],
    is_interleaved: bool,
) -> relax.Expr:
    """`data` is by head. `positions`, as (batch or 1, tokens), are rows of the tables of cosines and of sines."""
    (*outer, width), pairs = type_of(data).shape, type_of(tables[0]).shape[1]
    require(2 * pairs <= width, f"its tables turn {2 * pairs} channels, and a head has {width}")
    turned, rest = (
        parts_of(ctx, data, 3, [2 * pairs, width - 2 * pairs]) if 2 * pairs < width else (data, None)
    )
    axis, paired = (4, (pairs, 2)) if is_interleaved else (3, (2, pairs))
    turned = ctx.emit(op.reshape(turned, (*outer, *paired)))
    cos, sin = (op.expand_dims(op.take(ctx.emit(table), positions, 0), [1, axis]) for table in tables)
    sin = ctx.emit(sin)
    partners = op.concat(parts_of(ctx, turned, axis, [1, 1])[::-1], axis)
    result = turned * cos + partners * op.concat([op.negative(sin), sin], axis)
    result = op.reshape(result, (*outer, 2 * pairs))
    return ctx.emit(result if rest is None else op.concat([result, rest], 3))


def counted_from(ctx: NodeContext, first: relax.Expr, tokens: Value) -> relax.Expr:
    """Positions that go on from the one in `first`, or from one for each sequence."""
    return ctx.emit(op.reshape(ctx.emit(first), (-1, 1)) + counting(tokens, "int64"))


@converts(f"{MICROSOFT}.RotaryEmbedding")
def _rotary_embedding(ctx: NodeContext) -> Value:
    require(ctx.attrs.get("scale", 1.0) == 1.0, "its attribute scale is not supported")
    pairs, is_flat = ctx.shape(2)[1], len(ctx.shape(0)) == 3
    heads, channels = ctx.attrs.get("num_heads"), ctx.attrs.get("rotary_embedding_dim")
    data = by_head(ctx, ctx.tensor(0), heads or ctx.shape(0)[2] // (2 * pairs)) if is_flat else ctx.tensor(0)
    _, _, tokens, width = type_of(data).shape
    used = (channels or width) // 2
    require(used <= pairs, f"it turns {2 * used} channels, and its tables are for {2 * pairs}")
    cos, sin = (ctx[at] if used == pairs else parts_of(ctx, ctx.tensor(at), 1, [used])[0] for at in (2, 3))
    require(
        len(ctx.shape(1)) == 2 or ctx.shape(1) in ((), (1,)), "its positions must be a matrix, or the first"
    )
    positions = ctx.tensor(1) if len(ctx.shape(1)) == 2 else counted_from(ctx, ctx.tensor(1), tokens)
    result = rotated(ctx, data, positions, (cos, sin), bool(ctx.attrs.get("interleaved")))
    return by_token(ctx, result) if is_flat else result
