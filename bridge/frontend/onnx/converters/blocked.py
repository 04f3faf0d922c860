"""ONNX Runtime's ops on weights that are quantized in blocks, with several codes to a byte."""

import math

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters.indexing import take_at
from bridge.frontend.onnx.converters.quantized import in_blocks, storage_of
from bridge.frontend.onnx.converters.registry import MICROSOFT, converts
from bridge.relay_ops import qnn
from bridge.relay_ops.conditions import at_least
from bridge.relay_ops.ir.padding import padded
from bridge.relay_ops.ir.views import filled
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.ranges import take_ranges, whole
from bridge.relay_ops.sizes import is_open

op = relax.op
_INT8_ACCURACY = 4
_LARGEST_CODE = 127
_LONGEST_INPUT_BLOCK = 256
"""ONNX Runtime quantizes the input to a longer block of weights in pieces of this length."""


def _bits(ctx: NodeContext) -> int:
    bits = ctx.attrs.get("bits", 4)
    require(bits in (2, 4, 8), f"{bits}-bit codes are not supported; quantize to 2, 4 or 8 bits")
    return bits


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Each byte's codes along the last axis, the low bits first."""
    count = 8 // bits
    words = packed.astype(f"<u{count}", order="C")
    for _ in range(count - 1):  # Each round moves one more code to the start of a byte.
        words |= words << (8 - bits)
    codes = words.view("uint8")
    codes &= 2**bits - 1
    return codes


def _shaped(ctx: NodeContext, index: int, what: str, *shape: int) -> np.ndarray:
    """Older files hold these flat."""
    values = ctx.constant(index, what)
    require(
        values.size == math.prod(shape),
        f"its {what} have the shape {values.shape}, where it needs {shape}; quantize the model again",
    )
    return values.reshape(shape)


def _packed_zero_points(ctx: NodeContext, bits: int, shape: tuple[int, ...]) -> np.ndarray:
    """Each row begins a byte."""
    if ctx[3] is None:
        return np.array(2 ** (bits - 1), "uint8")
    packed = _shaped(ctx, 3, "zero points", *shape[:-1], -(-shape[-1] * bits // 8))
    return _unpacked(packed, bits)[..., : shape[-1]]


@converts(f"{MICROSOFT}.MatMulNBits")
def _matmul(ctx: NodeContext) -> Value:
    require(
        {"K", "N", "block_size"} <= set(ctx.attrs), "it lacks K, N or block_size; quantize the model again"
    )
    depth, units, size, bits = ctx.attrs["K"], ctx.attrs["N"], ctx.attrs["block_size"], _bits(ctx)
    *batch, given = ctx.shape(0)
    require(size > 0 and size * bits % 8 == 0, f"blocks of {size} codes are not whole bytes")
    require(is_open(given) or given == depth, f"its input has {given} channels, and its weights take {depth}")
    for condition in (at_least(given, depth), at_least(depth, given)):
        ctx.importer.require(condition)
    rows, has_whole_zeros = math.prod(batch), ctx[3] is None or ctx.dtype(3) == "uint8"
    # ONNX Runtime keeps float activations at any level where it has no integer kernel.
    is_integer = ctx.attrs.get("accuracy_level") == _INT8_ACCURACY and has_whole_zeros and ctx[4] is None
    if not rows or not ctx.constant(1, "weights").size:
        result = ctx.emit(filled((*batch, units), np.float32(0)))
        return result if ctx[5] is None else result + ctx.tensor(5)

    blocks = -(-depth // size)
    codes = _unpacked(_shaped(ctx, 1, "weights", units, blocks * size * bits // 8), bits)[:, :depth]
    scale = _shaped(ctx, 2, "scales", units, blocks)
    if has_whole_zeros:
        zero = _packed_zero_points(ctx, bits, scale.shape)
    else:
        zero = _shaped(ctx, 3, "zero points", units, blocks)
    data = ctx.emit(op.reshape(ctx.tensor(0), (rows, depth)))
    if ctx[4] is not None and (order := _order_by_group(ctx, depth, size)) is not None:
        data, codes = take_at(ctx, data, order, 1), codes[:, order]
    if is_integer:
        data = _quantized_by_block(ctx, data, min(size, depth, _LONGEST_INPUT_BLOCK))
    parameters = Quantization.of(scale, zero, "uint8", 1, 0, 2**bits - 1, size)
    weights = op.permute_dims(qnn.dequantize_op(parameters)(ctx.emit(codes)), [1, 0])
    result = op.reshape(op.matmul(data, weights), (*batch, units))
    return result if ctx[5] is None else result + ctx.tensor(5)


def _order_by_group(ctx: NodeContext, depth: int, size: int) -> np.ndarray | None:
    """The order of the input's channels that makes each group a block, unless they are in it."""
    groups = ctx.constant(4, "g_idx").ravel()[:depth]
    order = np.argsort(groups, kind="stable")
    require(
        np.array_equal(groups[order], np.arange(depth) // size),
        f"its g_idx does not give each group {size} channels; quantize without reordering them",
    )
    return None if np.array_equal(order, np.arange(depth)) else order


def _quantized_by_block(ctx: NodeContext, data: relax.Expr, size: int) -> relax.Expr:
    """Each block's largest magnitude becomes the largest code. A block of zeros gives NaN steps, and so code 0."""
    rows, depth = type_of(data).shape
    blocks = -(-depth // size)
    if depth % size:
        data = padded(data, [(0, 0), (0, -depth % size)], "constant", 0, ctx.emit, ctx.importer.require)
    data = ctx.emit(op.reshape(data, (rows, blocks, size)))
    largest, top, zero = (
        ctx.emit(op.max(op.abs(data), [2], keepdims=True)),
        *map(ctx.scalar, (_LARGEST_CODE, 0)),
    )
    # The inverse of the rounded scale would put some ties on the other side from ONNX Runtime.
    steps = data * (top / largest)
    codes = qnn.DynamicQuantize("int8", -_LARGEST_CODE, _LARGEST_CODE)(steps, ctx.scalar(1), zero)
    real = ctx.emit(op.reshape(qnn.DynamicDequantize()(codes, largest / top, zero), (rows, blocks * size)))
    return take_ranges(real, whole((rows, depth))) if depth % size else real


@converts(f"{MICROSOFT}.GatherBlockQuantized")
def _gather(ctx: NodeContext) -> Value:
    """Unlike Gather, it gives zeros for an index out of range."""
    codes, parameters = _table(ctx)
    axis = _axis(ctx, "gather_axis", 0)
    entries, rank, rest = codes.shape[axis], len(ctx.shape(1)), codes.ndim - 1
    given = ctx.emit(op.astype(ctx.tensor(1), "int64"))
    zero, count = (ctx.emit(np.array(number, "int64")) for number in (0, entries))
    indices = ctx.emit(op.where(op.less(given, zero), given + count, given))
    if (codes.ndim, axis, parameters.axis) == (2, 0, 1):
        rows = op.take(qnn.dequantize_op(parameters)(ctx.emit(codes)), indices, 0, "clip")
    else:
        order = (axis, *(other for other in range(codes.ndim) if other != axis))
        rows = _any_rows(ctx, codes.transpose(order), parameters.permuted(order), indices)
    is_inside = op.logical_and(op.greater_equal(indices, zero), op.less(indices, count))
    rows = op.where(op.reshape(is_inside, (*ctx.shape(1), *[1] * rest)), rows, ctx.scalar(0, like=2))
    back = [*range(rank, rank + axis), *range(rank), *range(rank + axis, rank + rest)]
    return op.permute_dims(rows, back) if axis else rows


def _axis(ctx: NodeContext, name: str, default: int) -> int:
    axis, rank = ctx.attrs.get(name, default), len(ctx.shape(0))
    require(-rank <= axis < rank, f"its {name} is {axis}, and its table has {rank} axes")
    return axis % rank


def _table(ctx: NodeContext) -> tuple[np.ndarray, Quantization]:
    codes, scale = ctx.constant(0, "table"), ctx.constant(2, "scales")
    (dtype, low, high), bits = storage_of(codes.dtype.name), _bits(ctx)
    zero: np.ndarray | None
    if codes.dtype == "uint8":
        codes, zero, high = _unpacked(codes, bits), _packed_zero_points(ctx, bits, scale.shape), 2**bits - 1
    else:
        codes, zero = codes.astype(dtype), None if ctx[3] is None else ctx.constant(3, "zero points")
    axis, size = _axis(ctx, "quantize_axis", 1), ctx.attrs.get("block_size", 128)
    return codes, in_blocks(codes.shape, scale, zero, (dtype, low, high), axis, size)


def _any_rows(
    ctx: NodeContext, codes: np.ndarray, parameters: Quantization, indices: relax.Expr
) -> relax.Expr:
    """Look up the codes as a matrix of scale 1, which stays packed, and their parameters beside them."""
    axis, size, shape = parameters.axis, parameters.block_size, type_of(indices).shape
    assert axis is not None and size
    plain = Quantization.of(1.0, 0, parameters.dtype, None, parameters.low, parameters.high)
    matrix = qnn.Dequantize(plain)(ctx.emit(codes.reshape(len(codes), -1)))
    rows = op.reshape(op.take(matrix, indices, 0, "clip"), (*shape, *codes.shape[1:]))

    def look_up(values: np.ndarray) -> relax.Expr:
        table = ctx.emit(values.astype("float32"))
        if not values.ndim:
            return table
        if axis == 0:
            return op.take(table, op.floor_divide(indices, ctx.emit(np.array(size, "int64"))), 0, "clip")
        by_block = ctx.emit(op.take(table, indices, 0, "clip"))
        return take_at(ctx, by_block, np.arange(codes.shape[axis]) // size, len(shape) + axis - 1)

    return (rows - look_up(parameters.zero_point)) * look_up(parameters.scale)
