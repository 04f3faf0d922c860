"""The ops that targets have kernels for, and the geometry that those kernels share."""

import math
from dataclasses import dataclass

import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.elementwise import may_trap, relax_formula
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.views import axes_of
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.relay_ops.window import Window, window_of
from bridge.targets.kernel.code import ceil_div
from bridge.targets.passes.put_channels_last import POOLS, REDUCTIONS

DTYPES = ("float32", "float64", "int64", "int32", "int16", "uint16", "bool", *BYTE_DTYPES)


def is_plain(node: Node) -> bool:
    """Whether the op and its inputs are tensors that kernels can hold: not empty, and of known dtypes."""
    return all(each.is_tensor and each.size and each.dtype in DTYPES for each in (node, *node.inputs))


def is_elementwise(node: Node) -> bool:
    if not node.is_tensor or node.size == 0 or node.dtype not in DTYPES or may_trap(node):
        return False
    if isinstance(node.qnn, qnn.PointwiseOp):
        return True
    formula = relax_formula(node)
    if formula is None:
        return False
    return {*(operand.dtype for operand in node.inputs), *(step.dtype for step in formula.steps)} <= set(
        DTYPES
    )


def is_matmul(node: Node) -> bool:
    if node.op == "matmul":
        return all(len(each.shape) >= 2 and each.dtype == node.dtype == "float32" for each in node.inputs)
    return node.op == "qnn.batch_matmul" or (node.op == "qnn.dense" and node.inputs[1].is_constant)


def is_conv(node: Node) -> bool:
    if node.op == "nn.conv2d":
        layouts = (node.attrs.data_layout, node.attrs.kernel_layout)
        return (
            layouts == ("NHWC", "OIHW") and node.inputs[0].dtype == "float32" and node.inputs[1].is_constant
        )
    return isinstance(node.qnn, qnn.Conv2d) and node.qnn.channels_last and node.inputs[1].is_constant


def geometry(conv: Node) -> tuple[Window, int]:
    weights = conv.inputs[1].shape
    if isinstance(conv.qnn, qnn.Conv):
        return conv.qnn.window(weights), conv.qnn.groups
    return window_of(conv.attrs, weights[2:]), int(conv.attrs.groups)


def input_zero_point(anchor: Node) -> int:
    op = anchor.qnn
    if isinstance(op, qnn.BatchMatmul):
        return op.lhs_zero_point
    return op.input_zero_point if isinstance(op, qnn.Dense | qnn.Conv) else 0


def is_softmax(node: Node) -> bool:
    if node.op not in ("nn.softmax", "nn.log_softmax") or node.dtype != "float32":
        return False
    return int(node.attrs.axis) in (-1, len(node.shape) - 1)


def is_layer_norm(node: Node) -> bool:
    if node.op != "nn.layer_norm" or node.dtype != "float32" or not (node.attrs.center and node.attrs.scale):
        return False
    rank, axes = len(node.shape), node.attrs.axes
    return [int(axis) % rank for axis in axes] == list(range(rank - len(axes), rank))


def is_take(node: Node) -> bool:
    return node.op == "take" and node.attrs.axis is not None and node.attrs.mode in ("fast", "clip")


def is_pool(node: Node) -> bool:
    if node.op not in POOLS or node.attrs.layout[-1] != "C":
        return False
    return node.dtype == "float32" or (node.dtype in BYTE_DTYPES and "max" in node.op)


def is_reduction(node: Node) -> bool:
    """Over one run of neighbouring axes."""
    if node.op not in REDUCTIONS or node.dtype != "float32":
        return False
    axes = axes_of(node)
    return bool(axes) and axes[-1] - axes[0] == len(axes) - 1


@dataclass(frozen=True)
class PoolAxis:
    size: int
    windows: np.ndarray
    """For each output position: the first source position, how many there are, and an average's divisor."""
    step: int = 1


@dataclass(frozen=True)
class Pooling:
    """A "sum", "mean", "max" or "min" over windows of (batch, *axes, channel)."""

    kind: str
    batches: int
    axes: list[PoolAxis]
    channels: int

    @property
    def source(self) -> tuple[int, ...]:
        return (self.batches, *(axis.size for axis in self.axes), self.channels)

    @property
    def result(self) -> tuple[int, ...]:
        return (self.batches, *(len(axis.windows) for axis in self.axes), self.channels)


def is_row_reduction(node: Node) -> bool:
    return is_reduction(node) and pooling_of(node).channels == 1


def pooling_of(anchor: Node) -> Pooling:
    """A pool, or a reduction as a pool with one window."""
    shape = anchor.inputs[0].shape
    if anchor.op in POOLS:
        axes = [_pool_axis(anchor, number, size) for number, size in enumerate(shape[1:-1])]
        return Pooling("max" if "max" in anchor.op else "mean", shape[0], axes, shape[-1])
    reduced, length = axes_of(anchor), anchor.inputs[0].size // anchor.size
    whole = PoolAxis(length, np.array([[0, length, length]], "int32"))
    return Pooling(anchor.op, math.prod(shape[: reduced[0]]), [whole], math.prod(shape[reduced[-1] + 1 :]))


def _pool_axis(pool: Node, number: int, size: int) -> PoolAxis:
    outputs, windows = pool.shape[1 + number], []
    if "adaptive" in pool.op:
        bounds = [(i * size // outputs, ceil_div((i + 1) * size, outputs)) for i in range(outputs)]
        return PoolAxis(size, np.array([(start, end - start, end - start) for start, end in bounds], "int32"))
    window = window_of(pool.attrs, pool.attrs.pool_size)
    for i in range(outputs):
        start = i * window.strides[number] - window.before[number]
        taps = range(start, start + window.spans[number], window.dilation[number])
        inside = [tap for tap in taps if 0 <= tap < size]
        counted = (
            [tap for tap in taps if tap < size + window.after[number]]
            if pool.attrs.count_include_pad
            else inside
        )
        windows.append((inside[0] if inside else 0, len(inside), max(len(counted), 1)))
    return PoolAxis(size, np.array(windows, "int32"), window.dilation[number])
