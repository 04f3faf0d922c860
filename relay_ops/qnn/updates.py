"""Ops that change a few slices of a tensor. On a session's state, two of them do so in place."""

from dataclasses import dataclass

import numpy as np
from tvm import te, tirx, topi

from bridge.relay_ops.qnn.base import QnnOp, Type, register


@register
@dataclass(frozen=True, eq=False)
class Put(QnnOp):
    """Takes a tensor, positions along `axis`, and a slice for each. Of equal positions, the last counts."""

    name = "bridge.put"
    axis: int

    def result_type(self, data: Type, positions: Type, slices: Type) -> Type:
        wanted = (*data.shape[: self.axis], *positions.shape, *data.shape[self.axis + 1 :])
        self.require(
            len(positions.shape) == 1 and slices == (wanted, data.dtype), "a slice for each position"
        )
        return data

    def reference(self, data: np.ndarray, positions: np.ndarray, slices: np.ndarray) -> np.ndarray:
        result = data.copy()
        result[(slice(None),) * self.axis + (positions,)] = slices
        return result

    def lower(self, data: te.Tensor, positions: te.Tensor, slices: te.Tensor) -> te.Tensor:
        number, none = te.reduce_axis((0, positions.shape[0]), "number"), tirx.const(-1, "int64")
        last = te.compute(
            [data.shape[self.axis]],
            lambda at: te.max(
                tirx.Select(positions[number].equal(at), number.var.astype("int64"), none), number
            ),
            "last",
        )

        def element(*at: tirx.Var) -> tirx.Expr:
            source = last[at[self.axis]]
            return tirx.if_then_else(
                source >= 0, slices(*at[: self.axis], source, *at[self.axis + 1 :]), data(*at)
            )

        return te.compute(data.shape, element, "put")


@register
@dataclass(frozen=True, eq=False)
class PutInPlace(Put):
    """The same, in the tensor's own memory. Nothing else may read that tensor."""

    name = "bridge.put_in_place"


@register
@dataclass(frozen=True, eq=False)
class Append(QnnOp):
    """A concatenation along the first axis, whose second part is computed straight into the memory after the first."""

    name = "bridge.append"

    def result_type(self, data: Type, more: Type) -> Type:
        self.require(
            (data.shape[1:], data.dtype) == (more.shape[1:], more.dtype), "parts that differ only in length"
        )
        return Type((data.shape[0] + more.shape[0], *data.shape[1:]), data.dtype)

    def reference(self, data: np.ndarray, more: np.ndarray) -> np.ndarray:
        return np.concatenate([data, more])

    def lower(self, data: te.Tensor, more: te.Tensor) -> te.Tensor:
        return topi.concatenate([data, more])
