"""Spell out the ops that TVM lowers wrongly for NaN, for a dtype's extremes, or for unsigned integers."""

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.views import counting, scalar_of
from bridge.relay_ops.sizes import is_open

op = relax.op
_EXACT_IN_FLOAT32 = 2**24


def mend_edges(node: Node, builder: Builder) -> relax.Expr | None:
    if node.op in ("argmax", "argmin"):
        return _position_of_extreme(node, builder)
    if node.op == "topk" and node.attrs.ret_type == "both":
        return _top_k(node, builder)
    if node.op == "sign" and node.dtype.startswith("uint"):
        return op.astype(op.greater(node.inputs[0].expr, _number(0, node.dtype)), node.dtype)
    if node.op == "negative" and node.dtype.startswith("uint"):
        return op.subtract(_number(0, node.dtype), node.inputs[0].expr)
    return None


def _number(value: float, dtype: str) -> relax.Expr:
    return qnn.constant(np.array(value, dtype))


def _position_of_extreme(node: Node, builder: Builder) -> relax.Expr:
    """The first NaN, else the first extreme. TVM's reducer gives -1 for a row of the dtype's own extreme."""
    data, axis = node.inputs[0], node.attrs.axis
    if axis is None:
        data = builder.emit(op.reshape(data.expr, [data.size]))
    axis = int(axis or 0) % len(data.shape)
    is_float, length = data.dtype.startswith("float"), data.shape[axis]
    if np.dtype(data.dtype).itemsize <= 2:  # Reductions of float32 have kernels.
        data = builder.emit(op.astype(data.expr, "float32"))
    dtype = "int64" if is_open(length) or length >= _EXACT_IN_FLOAT32 else "float32"
    line = (length, *[1] * (len(data.shape) - axis - 1))
    extreme = (op.max if node.op == "argmax" else op.min)(data.expr, [axis], keepdims=True)
    positions = op.reshape(counting(length, dtype), line)
    ranks = op.where(op.equal(data.expr, extreme), positions, scalar_of(length - 1, dtype))
    if is_float:
        ranks = op.where(op.isnan(data.expr), op.reshape(counting(length, dtype, -length), line), ranks)
    first = builder.emit(op.min(ranks, [axis])).expr
    first = op.where(op.less(first, _number(0, dtype)), op.add(first, scalar_of(length, dtype)), first)
    return op.reshape(op.astype(first, node.dtype), node.shape)


def _top_k(node: Node, builder: Builder) -> relax.Expr | None:
    """Sort keys of a type that TVM can sort on a card, among which NaN is the largest."""
    data, attrs = node.inputs[0], node.attrs
    if data.dtype == "float32":
        finite = op.clip(op.astype(data.expr, "float64"), -1e300, 1e300)
        keys = op.where(op.isnan(data.expr), _number(np.inf, "float64"), finite)
    elif data.dtype == "uint64":
        keys = op.bitwise_xor(op.astype(data.expr, "int64"), _number(-(2**63), "int64"))
    elif data.dtype in ("bool", "uint16", "uint32"):
        keys = op.astype(data.expr, "int64")
    else:
        return None
    indices = builder.emit(
        op.topk(keys, int(attrs.k), int(attrs.axis), "indices", bool(attrs.largest), "int64")
    )
    values = op.gather_elements(data.expr, indices.expr, int(attrs.axis) % len(data.shape))
    return relax.Tuple([values, op.astype(indices.expr, str(attrs.dtype))])
