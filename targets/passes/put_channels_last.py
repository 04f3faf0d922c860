"""Put channels last through the whole network, with transposes only where it meets other layouts.

Each convolution and pool is wrapped in a transpose and its inverse. The inverse then sinks through the ops
that follow until it meets the next transpose, and the two cancel.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.elementwise import is_pointwise
from bridge.relay_ops.ir.graph import Graph, Node, ancestors
from bridge.relay_ops.ir.rewriting import Builder, rewrite, with_attrs
from bridge.relay_ops.ir.views import (
    axes_of,
    inverse,
    order_of,
    ranges_of,
    reshape_groups,
    simplify_views,
)
from bridge.relay_ops.ranges import take_ranges
from bridge.relay_ops.sizes import typical
from bridge.relay_ops.traits import Trait
from bridge.targets.kernel.patterns import Pattern, pattern_of
from bridge.targets.passes.widen_runs import widen_runs


def put_channels_last(mod: tvm.IRModule, samples_grids: bool = False) -> tvm.IRModule:
    """`samples_grids` if there is a kernel for `grid_sample`. TVM's own loops take only channels first."""
    graph = Graph(mod)
    before_windows = ancestors(node for node in graph.nodes if node.has(Trait.CONVOLUTION | Trait.POOL))
    last_resizes = [
        node.attrs
        for node in graph.nodes
        if node.op == "image.resize2d"
        and node not in before_windows
        and typical(node.size) > typical(node.inputs[0].size)
    ]
    return rewrite(mod, simplify_views, widen_runs, _ChannelsLast(last_resizes, samples_grids))


class _ChannelsLast:
    def __init__(self, last_resizes: list[Any], samples_grids: bool) -> None:
        self.last_resizes = last_resizes
        """The attributes of those that no convolution follows. An image is cheaper to transpose before it grows."""
        self.samples_grids = samples_grids
        self.restored: set[Node] = set()
        """The tensors that a sinking transpose reads."""
        self.is_moving = False
        """What a move emits stays where it is. Two operands in different orders would trade places for ever."""

    def __call__(self, node: Node, builder: Builder) -> Node | None:
        if (
            self.is_moving
            or not node.inputs
            or not all(operand.is_tensor for operand in (node, *node.inputs))
        ):
            return None
        found = self._wrap(node) or self._sink(node)
        if found is None:
            return None
        self.is_moving = True
        result = self._restore(node, builder.emit(found[0]), found[1], builder)
        self.is_moving = False
        return result

    def _restore(self, node: Node, result: Node, order: tuple[int, ...], builder: Builder) -> Node:
        moved = [axis for axis in order if result.shape[axis] not in (0, 1)]
        if moved == sorted(moved):
            return builder.emit(relax.op.reshape(result.expr, node.shape))
        self.restored.add(result)
        return builder.emit(relax.op.permute_dims(result.expr, order))

    def _wrap(self, node: Node) -> tuple[relax.Expr, tuple[int, ...]] | None:
        """An op that wants a certain axis last, on transposed data, and the transpose that undoes it."""
        rank, axis = len(node.shape), 1
        if node.has(Trait.SOFTMAX):
            axis = int(node.attrs.axis) % rank
        order = (*(index for index in range(rank) if index != axis), axis)
        layout = "N" + "DHW"[5 - rank :] + "C"
        others = [operand.expr for operand in node.inputs[1:]]

        def data() -> relax.Expr:
            return _transposed(node.inputs[0], order)

        if isinstance(node.qnn, qnn.Conv) and not node.qnn.channels_last:
            return replace(node.qnn, channels_last=True)(data(), *others), inverse(order)
        if node.op in ("nn.conv2d", "nn.conv3d") and node.attrs.data_layout[1] == "C":
            return with_attrs(node, [data(), *others], data_layout=layout, out_layout=layout), inverse(order)
        if node.has(Trait.POOL) and node.attrs.layout[1] == "C":
            return with_attrs(node, [data()], layout=layout, out_layout=layout), inverse(order)
        if node.op == "image.resize2d" and node.attrs.layout == "NCHW" and self._is_sinking(node.inputs[0]):
            is_last = any(node.attrs.same_as(attrs) for attrs in self.last_resizes)
            return None if is_last else (with_attrs(node, [data()], layout=layout), inverse(order))
        if self.samples_grids and node.op == "image.grid_sample" and _samples_many_channels(node):
            return with_attrs(node, [data(), *others], layout=layout), inverse(order)
        if node.has(Trait.SOFTMAX) and axis != rank - 1:
            return with_attrs(node, [data()], axis=-1), inverse(order)
        return None

    def _is_sinking(self, node: Node) -> bool:
        return node.op == "permute_dims" and node.inputs[0] in self.restored

    def _sink(self, node: Node) -> tuple[relax.Expr, tuple[int, ...]] | None:
        """The same op before the transpose that feeds it, and the transpose to put after."""
        rank = len(node.inputs[0].shape if node.has(Trait.RESHAPES | Trait.REDUCTION) else node.shape)
        sinking = [
            operand for operand in node.inputs if self._is_sinking(operand) and len(operand.shape) == rank
        ]
        if not sinking:
            return None
        order, source = order_of(sinking[0]), sinking[0].inputs[0]
        back = inverse(order)
        if node.op == "reshape":
            return _sink_through_reshape(source, order, node.shape)
        if node.op == "strided_slice":
            return take_ranges(
                source.expr, [ranges_of(node)[axis] for axis in back], is_open=node.attrs.assume_inbound
            ), order
        if node.op == "broadcast_to":
            return relax.op.broadcast_to(source.expr, [node.shape[axis] for axis in back]), order
        if node.op == "concat":
            return relax.op.concat(
                [_transposed(operand, back) for operand in node.inputs], order[node.attrs.axis]
            ), order
        if node.op == "take" and sinking == node.inputs[:1] and len(node.inputs[1].shape) == 1:
            inputs = [source.expr, node.inputs[1].expr]
            return (
                None
                if node.attrs.axis is None
                else (with_attrs(node, inputs, axis=order[node.attrs.axis]), order)
            )
        if node.op == "nn.pad":
            widths = np.reshape([int(width) for width in node.attrs.pad_width], (-1, 2))[list(back)]
            return with_attrs(node, [source.expr], pad_width=widths.ravel().tolist()), order
        if node.has(Trait.REDUCTION):
            axes = [order[axis] for axis in axes_of(node)]
            kept = order if node.attrs.keepdims else inverse(inverse([a for a in order if a not in axes]))
            return with_attrs(node, [source.expr], axis=sorted(axes)), kept
        if is_pointwise(node):
            operation = node.qnn.permuted(back) if isinstance(node.qnn, qnn.PointwiseOp) else node.on
            if operation is not None:
                return operation(*(_transposed(operand, back) for operand in node.inputs)), order
        return None


def _samples_many_channels(node: Node) -> bool:
    """Enough to fill most of a vector. Fewer are sampled a plane at a time."""
    is_sample = pattern_of(node) is Pattern.GRID_SAMPLE and node.attrs.layout == "NCHW"
    return is_sample and typical(node.shape[1]) > 4


def _transposed(node: Node, order: tuple[int, ...]) -> relax.Expr:
    """The node, broadcast to the order's rank and transposed; by a reshape if no element moves."""
    if not node.shape:
        return node.expr
    shape = (1,) * (len(order) - len(node.shape)) + node.shape
    moved = [axis for axis in order if shape[axis] not in (0, 1)]
    if moved == sorted(moved) and node.op != "permute_dims":
        return relax.op.reshape(node.expr, [shape[axis] for axis in order])
    return relax.op.permute_dims(
        node.expr if shape == node.shape else relax.op.reshape(node.expr, shape), order
    )


def _sink_through_reshape(
    source: Node, order: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[relax.Expr, tuple[int, ...]] | None:
    """Keep the axes that the reshape merges or splits together, and otherwise in the source's order."""
    groups = reshape_groups([source.shape[axis] for axis in order], shape)
    ranked = sorted(groups, key=lambda group: max(order[axis] for axis in group[0]))
    gathered = [order[axis] for before, _ in ranked for axis in before]
    if ranked == groups and gathered != sorted(gathered):
        return None
    axes = [axis for axis, extent in enumerate(shape) if extent == 1]
    axes += [axis for _, after in ranked for axis in after]
    units = [axis for axis, extent in enumerate(source.shape) if extent == 1]
    data = (
        source.expr if gathered == sorted(gathered) else relax.op.permute_dims(source.expr, units + gathered)
    )
    return relax.op.reshape(data, [shape[axis] for axis in axes]), inverse(axes)
