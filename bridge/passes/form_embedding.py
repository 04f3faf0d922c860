"""A lookup in quantized weights reads the rows' codes and scales, and dequantizes only those."""

import numpy as np
from tvm import relax

from bridge.passes.operands import weights
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import fits_nibbles
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ranges import take_ranges, whole
from bridge.relay_ops.sizes import Shape


def form_embedding(node: Node, builder: Builder) -> relax.Expr | None:
    """A table of bytes with one scale is left to `sink_dequantize`, so that what follows can stay on codes."""
    found = weights(node.inputs[0], in_blocks=True) if node.op == "take" and node.attrs.axis == 0 else None
    if found is None or len(found.codes.shape) != 2 or not node.size:
        return None
    codes, parameters = found.codes.data, found.parameters
    (entries, width), rows = codes.shape, node.shape[:-1]
    is_narrow = fits_nibbles(codes, parameters)
    if (parameters.axis == 1) != bool(parameters.block_size) or (parameters.per_tensor and not is_narrow):
        return None
    length = min(parameters.block_size or width, width)
    parameters = parameters.in_blocks(codes.shape, 1, length)
    blocks = parameters.scale.shape[1]

    def look_up(table: np.ndarray) -> relax.Expr:
        return node.on(qnn.constant(table), node.inputs[1].expr)

    def by_block(values: np.ndarray) -> relax.Expr:
        """Zero points that are codes are stored as codes."""
        if not values.ndim:
            return qnn.constant(values.astype("float32"))
        stored = values.astype(codes.dtype) if values.dtype == "int32" else values
        return relax.op.reshape(relax.op.astype(look_up(stored), "float32"), (*rows, blocks, 1))

    table, zero_point = found.codes.data, by_block(parameters.zero_point)
    if width % length:
        table = np.pad(table, ((0, 0), (0, -width % length)), mode="edge")
    if is_narrow:
        # Each byte holds a code from each half of the row, so that both halves unpack as whole vectors.
        nibbles = (table - codes.dtype.type(parameters.low)).view("uint8")
        halves = np.pad(nibbles, ((0, 0), (0, table.shape[1] % 2))).reshape(entries, 2, -1)
        packed = relax.op.expand_dims(look_up(halves[:, 0] | halves[:, 1] << 4), -2)
        shifted = relax.op.right_shift(packed, qnn.constant(np.array([[0], [4]], "uint8")))
        unpacked = relax.op.bitwise_and(shifted, qnn.constant(np.uint8(15)))
        taken = _first(unpacked, rows, 2 * halves.shape[2], table.shape[1])
        taken = relax.op.add(
            relax.op.astype(taken, codes.dtype.name), qnn.constant(codes.dtype.type(parameters.low))
        )
    else:
        taken = look_up(table)
    taken = relax.op.reshape(taken, (*rows, blocks, length))
    real = qnn.DynamicDequantize()(taken, by_block(parameters.scale), zero_point)
    return _first(real, rows, blocks * length, width)


def _first(value: relax.Expr, rows: Shape, length: int, count: int) -> relax.Expr:
    """The first `count` of each row's `length` elements."""
    value = relax.op.reshape(value, (*rows, length))
    return value if count == length else take_ranges(value, whole((*rows, count)))
