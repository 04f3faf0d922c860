"""Tensors that are made from open sizes: ranges, fills, and the sizes themselves."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.open_tensors import SYMBOLIC_NUMBERS
from bridge.frontend.pytorch.primitives import aten, overloads
from bridge.frontend.pytorch.rules.quantization import to_float
from bridge.frontend.pytorch.rules.registry import extents, open_rule, record, symbols
from bridge.relay_ops.conditions import at_least
from bridge.relay_ops.sizes import Extent, OpenSizeError

TAKE_SIZES = overloads("arange arange.start arange.start_step")
"""Their numbers decide a shape."""

_ON_REALS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "FloatPow"), operator.pow),
    "ToFloat": torch.clone,
    "OpaqueUnaryFn_sqrt": torch.sqrt,
    "OpaqueUnaryFn_log2": torch.log2,
}


def counting(count: Extent, start: Extent = 0) -> Tensor:
    start, end = map(symbols().symbolic, (start, start + count))
    return record(aten.arange.start, start, end)


def as_tensor(number: Any) -> Tensor:
    """A number, or lists of them, with the dtype that `torch.tensor` would give."""
    if isinstance(number, tuple | list):
        return torch.stack(list(map(as_tensor, number)))
    if isinstance(number, torch.SymInt):
        return counting(1, symbols().extent(number)).view(())
    if isinstance(number, torch.SymFloat):
        return _real(number.node.expr).float()
    return torch.tensor(bool(number) if isinstance(number, SYMBOLIC_NUMBERS) else number)


def _real(expr: Any) -> Tensor:
    """In float64, as Python computes it."""
    if expr.is_Number:
        return torch.tensor(float(expr), dtype=torch.float64)
    if expr.is_integer:
        return counting(1, symbols().extent_of(expr)).view(()).double()
    if (function := _ON_REALS.get(type(expr).__name__)) is None:
        raise OpenSizeError(
            "it computes a float from an open size in Python; use PyTorch's ops on torch.tensor(size)"
        )
    return function(*map(_real, expr.args))


@open_rule("arange arange.start arange.start_step")
def _arange(*bounds: Any, dtype: torch.dtype | None, **_: Any) -> Tensor:
    start, end, step = (*(bounds if len(bounds) > 1 else (0, *bounds)), 1)[:3]
    is_real = any(isinstance(bound, float | torch.SymFloat) for bound in (start, end, step))
    first, last, stride = (symbols().whole_number(bound) for bound in (start, end, step))
    symbols().require(at_least(last, first) if stride > 0 else at_least(first, last))
    numbers = (
        counting(last - first, first)
        if stride == 1
        else counting(-((first - last) // stride)) * stride + symbols().symbolic(first)
    )
    return numbers.to(dtype or (torch.float32 if is_real else torch.int64))


def _filled(shape: Any, value: Any, dtype: torch.dtype | None) -> Tensor:
    for extent in extents(shape):
        symbols().require(at_least(extent, 0))
    one = value.to(dtype=dtype) if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype)
    return one.expand(shape).clone(memory_format=torch.contiguous_format)


def _register_fills(name: str, value: float) -> None:
    first = "empty.memory_format" if name == "empty" else name
    open_rule(first)(lambda shape, *, dtype, **_: _filled(shape, value, dtype or torch.float32))
    open_rule(f"new_{name}")(
        lambda x, shape, *, dtype, **_: _filled(shape, value, dtype or to_float(x).dtype)
    )
    open_rule(f"{name}_like")(lambda x, *, dtype, **_: _filled(x.shape, value, dtype or to_float(x).dtype))


for _name, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    _register_fills(_name, _value)

open_rule("full")(lambda shape, value, *, dtype, **_: _filled(shape, value, dtype))
open_rule("new_full")(
    lambda x, shape, value, *, dtype, **_: _filled(shape, value, dtype or to_float(x).dtype)
)
open_rule("full_like fill.Scalar")(
    lambda x, value, *, dtype=None, **_: _filled(x.shape, value, dtype or to_float(x).dtype)
)
open_rule("zero")(lambda x: _filled(x.shape, 0, to_float(x).dtype))
open_rule("scalar_tensor")(lambda value, *, dtype, **_: value.to(dtype or torch.float32))


def _diagonals(rows: Any, columns: Any) -> Tensor:
    return torch.arange(columns) - torch.arange(rows).unsqueeze(1)


open_rule("eye eye.m")(
    lambda *shape, dtype, **_: (_diagonals(shape[0], shape[-1]) == 0).to(dtype or torch.float32)
)
open_rule("tril")(lambda x, k: torch.where(_diagonals(*x.shape[-2:]) <= k, x, x.new_zeros(())))
open_rule("triu")(lambda x, k: torch.where(_diagonals(*x.shape[-2:]) >= k, x, x.new_zeros(())))
