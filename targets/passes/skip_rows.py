"""Compute only the rows that a later slice keeps.

A classifier reads its first token and a decoder its last, so most of their last layer's products are for nothing.
"""

import math
from typing import NamedTuple

import tvm
from tvm import relax

from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.ir.elementwise import formula_of, may_trap
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.products import multiply_adds
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.views import axes_of, ranges_of, simplify_views
from bridge.relay_ops.ranges import Range, take_ranges, whole
from bridge.relay_ops.sizes import Extent, Shape
from bridge.relay_ops.traits import Trait

LEAST_WORK = 2**22
"""Multiply-adds. Fewer take some microseconds, and so may the slices that would save them."""


class _Rows(NamedTuple):
    """Part of the middle axis of a tensor that is taken as (outer, extent, the rest)."""

    outer: Extent
    extent: Extent
    kept: Range

    def axis_in(self, shape: Shape) -> int | None:
        """The axis that holds all of the middle one."""
        for axis, extent in enumerate(shape):
            before = math.prod(shape[:axis])
            if sizes.divides(before, self.outer) and sizes.divides(self.outer * self.extent, before * extent):
                return axis
        return None

    def shape_from(self, shape: Shape) -> Shape:
        at = self.axis_in(shape)
        return tuple(n // self.extent * self.kept.length if axis == at else n for axis, n in enumerate(shape))

    def taken_from(self, data: Node) -> relax.Expr:
        shape = (self.outer, self.extent, data.size // (self.outer * self.extent))
        before, _, after = whole(shape)
        part = take_ranges(relax.op.reshape(data.expr, shape), [before, self.kept, after])
        return relax.op.reshape(part, self.shape_from(data.shape))


def skip_rows(mod: tvm.IRModule) -> tvm.IRModule:
    graph = Graph(mod)
    reads = _reads(graph)
    builder, shortened = Builder(graph, [simplify_views]), set[Node]()
    # Only from a product on. Before it there is little to save, and a slice could cut an epilogue off its anchor.
    for node in graph.nodes:
        if (
            node in reads
            and node.op != "strided_slice"
            and (node.has(Trait.PRODUCT) or shortened.intersection(node.inputs))
        ):
            shortened.add(node)
    if sum(sizes.typical(multiply_adds(node)) for node in shortened if node.has(Trait.PRODUCT)) < LEAST_WORK:
        return mod
    new = dict(zip(graph.parameters, builder.parameters, strict=True))

    def find(node: Node, rows: _Rows | None = None) -> Node:
        found = builder.emit(node.expr) if node.is_constant else new[node]
        return found if rows is None or node in shortened else builder.emit(rows.taken_from(found))

    for node in graph.nodes:
        builder.layer = node.layer
        if node.op == "strided_slice" and node.inputs[0] in shortened:
            new[node] = new[node.inputs[0]]
        elif node not in shortened:
            new[node] = builder.copy(node, list(map(find, node.inputs)))
        elif node.op == "reshape" and (rows := reads[node][0]):
            new[node] = builder.emit(relax.op.reshape(new[node.inputs[0]].expr, rows.shape_from(node.shape)))
        else:
            new[node] = builder.emit(node.on(*(each.expr for each in map(find, node.inputs, reads[node]))))
    return builder.finish(list(map(find, graph.outputs)))


def _reads(graph: Graph) -> dict[Node, list[_Rows | None]]:
    """For each node that can do with part of its inputs: that part of each, or None for all of it."""
    wanted: dict[Node, _Rows | None] = dict.fromkeys(graph.outputs)
    found = {}
    for node in reversed(graph.nodes):
        if node.op == "strided_slice":
            parts = _sliced(node)
        else:
            parts = _needed_for(node, rows) if (rows := wanted[node]) else None
        if parts:
            found[node] = parts
        for operand, part in zip(node.inputs, parts or [None] * len(node.inputs), strict=True):
            is_alike = part is not None and wanted.get(operand, part) == part
            wanted[operand] = part if is_alike else None
    return found


def _sliced(node: Node) -> list[_Rows | None] | None:
    shape, ranges = node.inputs[0].shape, ranges_of(node)
    axes = [axis for axis, kept in enumerate(ranges) if kept != Range(0, shape[axis])]
    if len(axes) != 1 or node.size == 0 or ranges[axes[0]].step != 1:
        return None
    rows = _Rows(math.prod(shape[: axes[0]]), shape[axes[0]], ranges[axes[0]])
    is_short = 2 * sizes.typical(rows.kept.length) <= sizes.typical(rows.extent)
    return [rows] if is_short and rows.axis_in(shape) == axes[0] else None


def _needed_for(node: Node, rows: _Rows) -> list[_Rows | None] | None:
    """None unless the op computes each of these rows from the same rows of its inputs."""
    axis = rows.axis_in(node.shape)
    if axis is None:
        return None
    first, rank = node.inputs[0], len(node.shape)
    if node.op == "reshape":
        return None if rows.axis_in(first.shape) is None else [rows]
    if (formula := formula_of(node)) is not None and not may_trap(node):
        shapes = [each.shape for each in node.inputs] + [each.shape for each in formula.constants]
        shapes = [(1,) * (rank - len(shape)) + shape for shape in shapes]
        varies = [shape[axis] != 1 for shape in shapes]
        is_plain = all(shape[axis] == 1 or shape[: axis + 1] == node.shape[: axis + 1] for shape in shapes)
        count = len(node.inputs)
        return (
            [rows if each else None for each in varies[:count]]
            if is_plain and not any(varies[count:])
            else None
        )
    if node.has(Trait.REDUCTION):
        mixed = axes_of(node)
    elif node.op == "nn.layer_norm":
        mixed = tuple(int(each) % rank for each in node.attrs.axes)
    elif isinstance(node.qnn, qnn.Dense | qnn.BlockDense) or (
        node.op == "matmul" and len(node.inputs[1].shape) == 2
    ):
        mixed = (len(first.shape) - 1,)
    else:
        return None
    if axis >= min(mixed, default=0):
        return None
    # A product in blocks may have a scale for each block of each row.
    return [
        rows if at == 0 or (at == 2 and isinstance(node.qnn, qnn.BlockDense)) else None
        for at in range(len(node.inputs))
    ]
