"""16-bit floats: exact conversions, and tables that stay at 16 bits."""

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import HALF_DTYPES, numpy_dtype
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.qnn.half import Narrow, Widen

_LARGE_TABLE = 2**12
"""Elements. A smaller table stays in cache as it is."""
_PIECE = 2**18
"""Elements that are tested at a time, so that a table of other values is given up early."""


def form_half_casts(node: Node, builder: Builder) -> relax.Expr | None:
    if node.op != "astype":
        return None
    (source,) = node.inputs
    if node.dtype == "float32" and source.dtype in HALF_DTYPES:
        return Widen(source.dtype)(source.expr)
    if source.dtype == "float32" and node.dtype in HALF_DTYPES:
        return Narrow(node.dtype)(source.expr)
    return None


def narrow_tables(node: Node, builder: Builder) -> relax.Expr | None:
    """A table of 16-bit values is stored as their bits, and only the rows that are taken are widened."""
    if node.op != "take" or node.dtype != "float32" or node.attrs.mode == "nan":
        return None
    table, indices = node.inputs
    if not table.is_constant or table.size < _LARGE_TABLE:
        return None
    for dtype in HALF_DTYPES:
        if (bits := _exact_bits(table.data, dtype)) is not None:
            return Widen(dtype)(node.on(qnn.constant(bits), indices.expr))
    return None


def _exact_bits(table: np.ndarray, dtype: str) -> np.ndarray | None:
    values, narrow = table.reshape(-1), np.empty(table.size, numpy_dtype(dtype))
    for start in range(0, table.size, _PIECE):
        piece = slice(start, start + _PIECE)
        with np.errstate(all="ignore"):
            narrow[piece] = values[piece]
        if not np.array_equal(narrow[piece].astype("float32"), values[piece], equal_nan=True):
            return None
    return narrow.view("uint16").reshape(table.shape)
