"""The sum or the maximum of each of several runs of a table's rows."""

from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from bridge.relay_ops.qnn.base import QnnOp, Type, extents, register
from bridge.relay_ops.qnn.loops import by_loops, load, repeat, store

ROW_PARAMETERS = 8
"""Bytes. A row of uint8 codes ends with its float32 scale and offset, so that one fetch brings all three."""


@register
@dataclass(frozen=True, eq=False)
class EmbeddingBag(QnnOp):
    """Takes a table, keys into it, each bag's first key and its length, and perhaps a gain for each key.

    An empty bag gives zeros. The sum is in float32, so its last bits may differ between targets.
    """

    name = "bridge.embedding_bag"
    takes_maximum: bool = False

    def result_type(self, table: Type, keys: Type, starts: Type, lengths: Type, *gains: Type) -> Type:
        self.require(
            len(table.shape) == 2 and table.dtype in ("float32", "uint8"), "a float32 or uint8 matrix"
        )
        self.require(all(len(each.shape) == 1 for each in (keys, starts, lengths, *gains)), "vectors of keys")
        return Type((starts.shape[0], table.shape[1] - ROW_PARAMETERS * (table.dtype == "uint8")), "float32")

    def reference(
        self, table: np.ndarray, keys: np.ndarray, starts: np.ndarray, lengths: np.ndarray, *gains: np.ndarray
    ) -> np.ndarray:
        rows = table[keys]
        if table.dtype == "uint8":
            parameters = rows[:, -ROW_PARAMETERS:].copy().view("float32")
            rows = rows[:, :-ROW_PARAMETERS] * parameters[:, :1] + parameters[:, 1:]
        rows = rows * gains[0][:, None] if gains else rows
        result = np.zeros((len(starts), rows.shape[1]), "float32")
        for bag in np.flatnonzero(lengths):
            result[bag] = (np.max if self.takes_maximum else np.sum)(rows[starts[bag] :][: lengths[bag]], 0)
        return result

    def lower(self, *tensors: te.Tensor) -> te.Tensor:
        kind = self.result_type(*(Type(extents(each), str(each.dtype)) for each in tensors))
        (bags, width), zero = kind.shape, tirx.const(0, "float32")

        def body(
            table: tirx.Var, keys: tirx.Var, starts: tirx.Var, lengths: tirx.Var, *rest: tirx.Var
        ) -> tirx.Stmt:
            *gains, result = rest

            def element(number: tirx.Expr, column: tirx.Var) -> tirx.Expr:
                key = load(keys, number)
                value = load(table, key, column).astype("float32")
                if str(table.dtype) == "uint8":
                    scale, offset = (_float_at(table, key, width + at) for at in (0, 4))
                    value = value * scale + offset
                return value * load(gains[0], number) if gains else value

            def add(bag: tirx.Var, at: tirx.Var, column: tirx.Var) -> tirx.Stmt:
                old, new = load(result, bag, column), element(load(starts, bag) + at, column)
                total = (
                    tirx.Select(tirx.any(at == 0, new > old), new, old) if self.takes_maximum else old + new
                )
                return store(result, (bag, column), total)

            def fill(bag: tirx.Var) -> list[tirx.Stmt]:
                return [
                    repeat(width, lambda column: store(result, (bag, column), zero)),
                    repeat(load(lengths, bag), lambda at: repeat(width, lambda column: add(bag, at, column))),
                ]

            return repeat(bags, fill)

        return by_loops(body, tensors, kind)


def _float_at(table: tirx.Var, key: tirx.Expr, first: int) -> tirx.Expr:
    parts = [load(table, key, first + at).astype("uint32") << tirx.const(8 * at, "uint32") for at in range(4)]
    return tirx.reinterpret("float32", parts[0] | parts[1] | parts[2] | parts[3])
