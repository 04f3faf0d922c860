"""Relay expressions: just enough to print them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Expr:
    op: str
    """A Relay op, or "parameter", "constant", "tuple" or "item"."""
    args: tuple[Expr, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)


def call(op: str, *args: Expr, **attrs: Any) -> Expr:
    return Expr(op, args, attrs)


def constant(value: ArrayLike, dtype: str | None = None) -> Expr:
    return call("constant", data=np.asarray(value, dtype))


def cast(data: Expr, dtype: str) -> Expr:
    return call("cast", data, dtype=dtype)


def reshape(data: Expr, shape: Sequence[int]) -> Expr:
    return call("reshape", data, newshape=shape)


def transpose(data: Expr, order: Sequence[int]) -> Expr:
    """Two in a row become one, or none."""
    if data.op == "transpose":
        data, order = data.args[0], [data.attrs["axes"][axis] for axis in order]
    if data.op == "constant":
        return constant(data.attrs["data"].transpose(order))
    return data if list(order) == sorted(order) else call("transpose", data, axes=order)


def take(data: Expr, positions: ArrayLike, axis: int) -> Expr:
    return call("take", data, constant(positions, "int32"), axis=axis)
