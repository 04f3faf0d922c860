"""Kernels that are given indices. Each checks them as it goes, and stays in bounds whatever they are."""

import math
from collections.abc import Sequence

from tvm import relax, tirx

from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device import runs
from bridge.targets.cuda.device.grid import int32, within
from bridge.targets.cuda.device.row_groups import RowGroup, row_groups
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.kernel.checks import Check, index_into
from bridge.targets.kernel.code import Expr, Index
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.terms import Load, Term
from bridge.targets.kernel.writer import Span


def _key(writer: CudaWriter, keys: Term, size: Index, number: Index) -> Expr:
    return writer.code.let(writer.read(keys, Span((size,), (number,)))(0).astype("int64"))


def write_take(writer: CudaWriter, anchor: Node) -> str:
    (data, indices), (table, keys), code = anchor.inputs, writer.group.operands, writer.code
    axis = int(anchor.attrs.axis) % len(data.shape)
    outer, entries, inner = math.prod(data.shape[:axis]), data.shape[axis], math.prod(data.shape[axis + 1 :])
    verdict = code.verdict(index_into(entries)) if anchor.attrs.mode == "fast" else None
    count = vector_count(inner, anchor.dtype, writer.group.root.dtype)
    with code.parallel(outer, indices.size, inner // count) as (before, number, run):
        key = _key(writer, keys, indices.size, number)
        if verdict:
            code.require(verdict, within(key, entries))
        with code.when(isinstance(entries, int) or int32(entries) > 0):
            at = code.let(tirx.max(tirx.min(key, int32(entries - 1)), 0).astype("int32"))
            found = writer.read(table, Span((outer, entries, inner), (before, at, run * count), count))
            writer.emit(Span((outer, indices.size, inner), (before, number, run * count), count), found)
    return "gather"


def index_check(indices: Node, check: Check) -> tirx.PrimFunc:
    """An index out of range is copied as 0."""
    keys = Load.whole(indices)
    writer = CudaWriter(Group(indices, keys))
    code = writer.code
    with code.taking_sizes():
        if indices.size:
            verdict = code.verdict(check)
            with code.parallel(indices.size) as (number,):
                key = _key(writer, keys, indices.size, number)
                is_inside = code.require(verdict, within(key, check.entries))
                writer.output[number] = tirx.Select(is_inside, key, tirx.const(0, "int64"))
    return writer.finish("index check").function


def put(operands: Sequence[Node], axis: int) -> tirx.PrimFunc:
    """As `portable.loops.put`. A block takes a position, and leaves it to any later one that is equal."""
    data, positions, new, old = (
        Node(relax.Var("operand", each.expr.ty)) for each in (*operands, operands[2])
    )
    loads = tuple(map(Load.whole, (data, positions, new, old)))
    writer = CudaWriter(Group(data, loads[2], operands=loads))
    code, outer, inner = writer.code, math.prod(data.shape[:axis]), math.prod(data.shape[axis + 1 :])
    count, slices = vector_count(inner, data.dtype), positions.size
    if new.size:
        with code.taking_sizes(), row_groups(code, slices, slices, 1, wide=True) as group:
            own, last = _key(writer, loads[1], slices, group.row), code.filled(1, int32(0), "last")
            with group.runs() as (_, other), code.when(tirx.EQ(_key(writer, loads[1], slices, other), own)):
                last[0] = other
            is_last = tirx.all(
                tirx.EQ(group.combine(last[0], tirx.Max), int32(group.row)), within(own, data.shape[axis])
            )
            copiers = RowGroup(code, group.size, outer * inner, count, group.thread, group.row, True)
            with code.when(is_last), copiers.runs() as (_, start):
                before, at = code.digits(start, outer, inner)
                found = writer.read(loads[2], Span((outer, slices, inner), (before, group.row, at), count))
                to = Span((outer, data.shape[axis], inner), (before, own.astype("int32"), at), count)
                runs.store(writer.output + to.flat, found, loads[2].dtype, count)
    return writer.finish("put").function
