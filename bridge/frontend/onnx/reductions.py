"""Reductions, scans and TopK. TVM's converters mistake empty axes, integer types and infinities."""

from collections.abc import Callable

import numpy as np
from tvm import relax

from bridge.frontend.onnx.site import Site, Value, converts, require

op = relax.op
Reduce = Callable[[relax.Expr], relax.Expr]


def _axes(site: Site) -> list[int]:
    rank, is_noop = len(site.shape(0)), site.attrs.get("noop_with_empty_axes")
    stated = site.attrs.get("axes", ()) if site[1] is None else site.constant(1, "axes").ravel().tolist()
    require(all(-rank <= axis < rank for axis in stated), f"its axes {list(stated)} do not fit rank {rank}")
    return sorted({axis % rank for axis in stated or (() if is_noop else range(rank))})


@converts(*(f"Reduce{each}" for each in "Sum Prod Mean Max Min L1 L2 SumSquare LogSum LogSumExp".split()))  # noqa: SIM905
def _reduce(site: Site) -> Value:
    """Over no axes, what comes before and after the sum still applies."""
    axes, keeps_axes, dtype = _axes(site), bool(site.attrs.get("keepdims", 1)), site.dtype(0)
    kind, data = site.op_type.removeprefix("Reduce"), site.tensor(0)
    if dtype == "bool":
        data = site.emit(op.astype(data, "uint8"))
    elif "int" in dtype and kind in ("Mean", "L2", "LogSum", "LogSumExp"):
        data = site.emit(op.astype(data, "float64"))

    def over(reduce: Callable[..., relax.Expr], values: relax.Expr, keeps: bool = keeps_axes) -> relax.Expr:
        return site.emit(reduce(values, axes, keeps) if axes else values)

    def number(value: float) -> relax.Expr:
        return site.emit(np.array(value, str(data.ty.dtype)))

    if kind == "LogSumExp":
        peak = over(op.max, data, True)
        peak = site.emit(op.where(op.less(op.abs(peak), number(np.inf)), peak, number(0)))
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
def _cumulative_sum(site: Site) -> Value:
    axis, data = int(site.constant(1, "axis").item()) % len(site.shape(0)), site.tensor(0)
    is_reversed, is_exclusive = site.attrs.get("reverse"), bool(site.attrs.get("exclusive"))
    sums = op.cumsum(op.flip(data, axis) if is_reversed else data, axis, exclusive=is_exclusive)
    return op.flip(sums, axis) if is_reversed else sums


@converts("TopK")
def _top_k(site: Site) -> Value:
    axis, count = site.attrs.get("axis", -1) % len(site.shape(0)), int(site.constant(1, "k").item())
    require(0 <= count <= site.shape(0)[axis], f"it takes {count} of {site.shape(0)[axis]} elements")
    site.attrs.get("sorted")  # Any order will do if it is 0.
    if not count:  # TVM would take all.
        shape = (*site.shape(0)[:axis], 0, *site.shape(0)[axis + 1 :])
        return [np.empty(shape, site.dtype(0)), np.empty(shape, "int64")]
    both = site.emit(
        op.topk(site.tensor(0), count, axis, "both", bool(site.attrs.get("largest", 1)), "int64")
    )
    return [relax.TupleGetItem(both, index) for index in (0, 1)]
