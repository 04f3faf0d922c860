"""Reductions, scans and TopK. TVM's converters mistake empty axes, integer types and infinities."""

from collections.abc import Callable

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require
from bridge.frontend.onnx.converters.registry import converts
from bridge.frontend.onnx.open_values import OpenValue, value_of
from bridge.relay_ops.sizes import is_open

op = relax.op
Reduce = Callable[[relax.Expr], relax.Expr]


def _axes(ctx: NodeContext) -> list[int]:
    rank, is_noop = len(ctx.shape(0)), ctx.attrs.get("noop_with_empty_axes")
    stated = ctx.attrs.get("axes", ()) if ctx[1] is None else ctx.constant(1, "axes").ravel().tolist()
    require(all(-rank <= axis < rank for axis in stated), f"its axes {list(stated)} do not fit rank {rank}")
    return sorted({axis % rank for axis in stated or (() if is_noop else range(rank))})


@converts(*(f"Reduce{kind}" for kind in "Sum Prod Mean Max Min L1 L2 SumSquare LogSum LogSumExp".split()))  # noqa: SIM905
def _reduce(ctx: NodeContext) -> Value:
    """With no axes, only the reduction is skipped: ReduceL1, for example, still takes absolute values."""
    axes, keeps_axes, dtype = _axes(ctx), bool(ctx.attrs.get("keepdims", 1)), ctx.dtype(0)
    if ctx.op_type == "ReduceProd" and isinstance(ctx[0], OpenValue) and ctx[0].denominator == 1:
        return value_of(ctx[0].extents.prod(tuple(axes), keepdims=keeps_axes), dtype)
    kind, data = ctx.op_type.removeprefix("Reduce"), ctx.tensor(0)
    if dtype == "bool":
        data = ctx.emit(op.astype(data, "uint8"))
    elif "int" in dtype and kind in ("Mean", "L2", "LogSum", "LogSumExp"):
        data = ctx.emit(op.astype(data, "float64"))

    def over(reduce: Callable[..., relax.Expr], values: relax.Expr, keeps: bool = keeps_axes) -> relax.Expr:
        return ctx.emit(reduce(values, axes, keeps) if axes else values)

    def number(value: float) -> relax.Expr:
        return ctx.emit(np.array(value, str(data.ty.dtype)))

    if kind == "LogSumExp":
        peak = over(op.max, data, True)
        peak = ctx.emit(op.where(op.less(op.abs(peak), number(np.inf)), peak, number(0)))
        result = over(op.sum, op.exp(data - peak))
        result = op.log(result) + op.reshape(peak, result.ty.shape)
    elif kind in ("Prod", "Mean", "Max", "Min"):
        result = over(getattr(op, kind.lower()), data)
    else:
        terms = op.abs(data) if kind == "L1" else data * data if kind in ("L2", "SumSquare") else data
        result = over(op.sum, terms)
        result = op.sqrt(result) if kind == "L2" else op.log(result) if kind == "LogSum" else result
    return result if str(data.ty.dtype) == dtype else op.astype(result, dtype)


@converts("CumSum")
def _cumulative_sum(ctx: NodeContext) -> Value:
    axis, data = int(ctx.constant(1, "axis").item()) % len(ctx.shape(0)), ctx.tensor(0)
    is_reversed, is_exclusive = ctx.attrs.get("reverse"), bool(ctx.attrs.get("exclusive"))
    sums = op.cumsum(op.flip(data, axis) if is_reversed else data, axis, exclusive=is_exclusive)
    return op.flip(sums, axis) if is_reversed else sums


@converts("TopK")
def _top_k(ctx: NodeContext) -> Value:
    axis, count = ctx.attrs.get("axis", -1) % len(ctx.shape(0)), int(ctx.constant(1, "k").item())
    require(
        count >= 0 and (is_open(ctx.shape(0)[axis]) or count <= ctx.shape(0)[axis]),
        f"it takes {count} of {ctx.shape(0)[axis]} elements",
    )
    ctx.attrs.get("sorted")  # Mark it as read: a sorted result is valid for either value.
    if not count:  # TVM reads k=0 as all elements.
        shape = (*ctx.shape(0)[:axis], 0, *ctx.shape(0)[axis + 1 :])
        return [np.empty(shape, ctx.dtype(0)), np.empty(shape, "int64")]
    both = ctx.emit(op.topk(ctx.tensor(0), count, axis, "both", bool(ctx.attrs.get("largest", 1)), "int64"))
    return [relax.TupleGetItem(both, index) for index in (0, 1)]
