"""Kernels that only move and map elements: fused elementwise ops, transposes, concatenation and gathers."""

import math
from contextlib import nullcontext

from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent, gcd, is_open
from bridge.targets.cpu.vector.expressions import bits_as, cast, deinterleave, part
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.checks import index_into
from bridge.targets.kernel.code import Expr, Index, ceil_div, least
from bridge.targets.kernel.terms import Term, is_gathered, loads, permuted, walk
from bridge.targets.kernel.writer import Span

_STRETCH = 4096
"""The elements of an open row that make one task."""


def instructions(writer: CpuWriter, size: Extent) -> Extent:
    """Roughly how many vector instructions the fused terms take on this many elements."""
    terms = sum(1 for term in (*writer.group.operands, writer.group.result) for _ in walk(term))
    return size * terms // writer.isa.lanes


def _longest_run(term: Term, size: Extent) -> Extent:
    return gcd(size, *(load.layout.innermost[0] for load in loads(term) if load.layout.modes))


def write_elementwise(writer: CpuWriter) -> str:
    term, size, width = writer.group.result, writer.group.root.size, writer.isa.width
    if is_gathered(term) and _write_transposed(writer, term, size):
        return "transpose"
    run = _longest_run(term, size)
    shape = (size // run, run)
    with writer.threads(instructions(writer, size)):
        if is_open(size) and (is_open(run) or run > _STRETCH):
            with writer.tasks(shape[0], ceil_div(run, _STRETCH)) as (row, number):
                first = writer.code.let(number * _STRETCH)
                for span in writer.stretch(shape, (row,), first, least(run - first, _STRETCH), width):
                    writer.emit(span)
        elif is_open(size) or shape[0] >= 16:
            with writer.tasks(shape[0]) as row:
                for span in writer.spans(shape, row):
                    writer.emit(span)
        else:
            with writer.tasks(shape[0], ceil_div(run, width)) as (row, number):
                for span in writer.span(shape, (row,), number, width):
                    writer.emit(span)
    return "elementwise"


def _write_transposed(writer: CpuWriter, term: Term, size: Extent) -> bool:
    """Compute square tiles along the axis that is contiguous in the source, and transpose them in registers."""
    code, lanes = writer.code, writer.isa.lanes
    modes = next(load.layout.modes for load in loads(term) if is_gathered(load))
    along = next((number for number, (_, stride) in enumerate(modes) if stride == 1), None)
    if along is None or size_of(term.dtype) > 4:
        return False
    rows, columns = modes[along][0], math.prod(extent for extent, _ in modes[along + 1 :])
    shape = (size // (rows * columns), rows, columns)
    source = permuted(term, shape, (0, 2, 1))
    if source is None or is_gathered(source):
        return False

    def widened(vector: Expr) -> Expr:
        return bits_as("int32", vector) if term.dtype == "float32" else cast("int32", vector)

    extents = (shape[0], ceil_div(rows, lanes), ceil_div(columns, lanes))
    with writer.threads(instructions(writer, 2 * size)):
        tile = writer.scratch(lanes * writer.isa.width)
        with writer.tasks(*extents) as (batch, down, across):
            for column in writer.span((shape[0], columns, rows), (batch, 0), down, lanes):
                for row in writer.span(shape, (batch, 0), across, lanes):
                    top, left = column.position[-1], row.position[-1]
                    with code.loop(row.tail.live if row.tail else row.count, "column") as i:
                        chunk = writer.evaluate(source, column.at(column.shape, batch, left + i, top))
                        (tile + i * writer.isa.width).store(widened(*chunk.vectors()))
                    loaded = [
                        (tile + min(i, row.count - 1) * writer.isa.width).load("int32", lanes)
                        for i in range(lanes)
                    ]
                    for i, vector in enumerate(deinterleave(code, loaded)[: column.count]):
                        narrowed = (bits_as if term.dtype == "float32" else cast)(term.dtype, vector)
                        to = writer.output + row.at(shape, batch, top + i, left).flat * size_of(term.dtype)
                        with code.when(column.tail.live > i) if column.tail else nullcontext():
                            to.store(part(narrowed, 0, row.count), writer.lanes(row).live)
    return True


def write_concat(writer: CpuWriter, anchor: Node) -> str:
    rows = math.prod(anchor.shape[: int(anchor.attrs.axis)])
    whole = (rows, anchor.size // rows)
    with (
        writer.threads(instructions(writer, anchor.size) // len(anchor.inputs)),
        writer.tasks(rows) as (row,),
    ):
        offset = 0
        for source, term in zip(anchor.inputs, writer.group.operands, strict=True):
            for span in writer.spans((rows, source.size // rows), (row,)):
                target = Span(
                    whole,
                    (row, offset + span.position[-1]),
                    span.count,
                    gcd(offset, span.multiple),
                    span.tail,
                )
                writer.emit(target, writer.evaluate(term, span))
            offset += source.size // rows
    return "concatenate"


def write_take(writer: CpuWriter, anchor: Node) -> str:
    (data, indices), (table, keys) = anchor.inputs, writer.group.operands
    axis = int(anchor.attrs.axis) % len(data.shape)
    outer, entries, inner = math.prod(data.shape[:axis]), data.shape[axis], math.prod(data.shape[axis + 1 :])

    def key_at(number: Index) -> Expr:
        (vector,) = writer.evaluate(keys, Span((indices.size,), (number,), 1)).vectors()
        return writer.code.let(cast("int64", part(vector, 0, 1)))

    if anchor.attrs.mode == "fast":
        with writer.code.loop(indices.size, "key") as number:
            writer.code.require_index(key_at(number), index_into(entries))
    with (
        writer.threads(instructions(writer, anchor.size)),
        writer.tasks(outer, indices.size) as (before, number),
    ):
        key = writer.code.let(tirx.max(tirx.min(key_at(number), entries - 1), 0))
        for span in writer.spans((outer, entries, inner), (before, key)):
            target = span.at((outer, indices.size, inner), before, number, span.position[-1])
            writer.emit(target, writer.evaluate(table, span))
    return "gather"
