"""Kernels that only move and map elements: fused elementwise ops, transposes, concatenation and gathers."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent, Shape, gcd, is_open, typical
from bridge.targets.cpu.vector.chunks import Uniform
from bridge.targets.cpu.vector.expressions import bits_as, cast, deinterleave, part
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.writer import CpuWriter, reads_vectors
from bridge.targets.kernel.checks import index_into
from bridge.targets.kernel.code import Expr, Index, ceil_div, index, least
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Term, is_gathered, loads, permuted, walk
from bridge.targets.kernel.writer import Span

_STRETCH = 4096
"""The elements of an open row that make one task."""


def instructions(writer: CpuWriter, size: Extent) -> Extent:
    """Roughly how many vector instructions the fused terms take on this many elements."""
    terms = sum(1 for term in (*writer.group.operands, writer.group.result) for _ in walk(term))
    return size * terms // writer.isa.lanes


def _longest_run(term: Term, size: Extent) -> Extent:
    return gcd(size, *(_run_of(load.layout) for load in loads(term) if load.layout.modes))


def _run_of(layout: Layout) -> Extent:
    length, runs, _ = layout.weave or (0, 1, 0)
    return length * runs if not is_open(length) and length >= runs else layout.innermost[0]


def _is_near(term: Term, shape: Shape) -> bool:
    """Whether whole vectors and shuffles read it for less than a transpose of tiles."""
    is_spaced = all(load.layout.innermost[1] in range(5) for load in loads(term))
    return reads_vectors(term, shape) or (is_spaced and not is_open(shape[1]) and shape[1] >= 8)


def write_elementwise(writer: CpuWriter) -> str:
    term, size, width = writer.group.result, writer.group.root.size, writer.isa.width
    run = _longest_run(term, size)
    shape = (size // run, run)
    if not _is_near(term, shape) and _write_transposed(writer, term, size):
        return "transpose"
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
    """Compute square tiles along the axis that is contiguous in the source, and transpose them in registers.

    A tile is a chunk on each side, so that it uses whole cache lines of floats.
    """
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

    width, element = writer.isa.width, size_of(term.dtype)
    pitch = width * element

    def transpose(corner: Pointer, count: int) -> list[Expr]:
        """The `lanes` columns of `count` rows. Narrower elements go through 32 bits."""
        change = bits_as if element == 4 else cast
        loaded = [
            change("int32", (corner + min(i, count - 1) * pitch).load(term.dtype, lanes))
            for i in range(lanes)
        ]
        return [part(change(term.dtype, vector), 0, count) for vector in deinterleave(code, loaded)]

    with writer.threads(instructions(writer, 2 * size)):
        tile = writer.scratch(width * pitch)
        with writer.tasks(shape[0], ceil_div(rows, width), ceil_div(columns, width)) as (batch, down, across):
            for column in writer.span((shape[0], columns, rows), (batch, 0), down, width):
                for row in writer.span(shape, (batch, 0), across, width):
                    top, left = column.position[-1], row.position[-1]
                    with code.loop(
                        row.tail.live if row.tail else writer.opaque_count(row.count), "column"
                    ) as i:
                        writer.evaluate(source, column.at(column.shape, batch, left + i, top)).store(
                            tile + i * pitch
                        )
                    height = column.tail.live if column.tail else column.count
                    is_ragged = column.tail is not None or (
                        column.count > lanes and column.count % lanes != 0
                    )
                    with code.loop(ceil_div(column.count, lanes), "square") as number:
                        y = code.let(number * lanes)
                        for x, count in code.pieces(row.count, lanes):
                            vectors = transpose((tile + (x * pitch + y * element)).pinned(), count)
                            for i, vector in enumerate(vectors[: column.count]):
                                to = (
                                    writer.output + row.at(shape, batch, top + y + i, left + x).flat * element
                                )
                                with code.when(index(y + i) < height) if is_ragged else nullcontext():
                                    to.store(vector, writer.lanes(row).live)
    return True


def write_pad(writer: CpuWriter, anchor: Node) -> str:
    """The last padded axis and those after it make a row."""
    code, shape, widths = (
        writer.code,
        anchor.inputs[0].shape,
        np.reshape(list(map(int, anchor.attrs.pad_width)), (-1, 2)),
    )
    last = int(np.flatnonzero(widths.any(1)).max(initial=0))
    before, after = (int(amount) * math.prod(shape[last + 1 :]) for amount in widths[last])
    source, result = ((*each[:last], math.prod(each[last:])) for each in (shape, anchor.shape))
    value = writer.scalar(anchor.attrs.pad_value, anchor.dtype)

    def moved(span: Span, outer: list[Index], by: Extent) -> Span:
        return Span(result, (*outer, by + span.position[-1]), span.count, gcd(by, span.multiple), span.tail)

    def fill(outer: list[Index], first: Extent, count: Extent) -> None:
        for span in writer.spans((count,), ()):
            writer.emit(
                moved(span, outer, first), Uniform(writer.lanes(span), anchor.dtype, value.load(anchor.dtype))
            )

    with writer.threads(instructions(writer, anchor.size)), writer.tasks(1, *result[:-1]) as (_, *outer):
        inner = [index(at - int(width)) for at, width in zip(outer, widths[:, 0], strict=False)]
        bounds = [
            each for at, size in zip(inner, shape, strict=False) for each in (at >= 0, at < index(size))
        ]
        is_inside = code.let(tirx.all(tirx.const(True), *bounds))
        with code.when(is_inside):
            fill(outer, 0, before)
            for span in writer.spans(source, inner):
                writer.emit(moved(span, outer, before), writer.evaluate(writer.group.operands[0], span))
            fill(outer, before + source[-1], after)
        with code.when(tirx.Not(is_inside)):
            fill(outer, 0, result[-1])
    return "pad"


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
        return writer.code.let(cast("int64", writer.element(keys, (indices.size,), number)))

    def clipped_key(number: Index) -> Expr:
        return writer.code.let(tirx.max(tirx.min(key_at(number), entries - 1), 0))

    if anchor.attrs.mode == "fast":
        with writer.code.loop(indices.size, "key") as number:
            writer.code.require_index(key_at(number), index_into(entries))
    if inner == 1 and typical(indices.size) >= writer.isa.lanes:
        _take_elements(writer, (outer, entries), indices.size, clipped_key)
        return "gather"
    with (
        writer.threads(instructions(writer, anchor.size)),
        writer.tasks(outer, indices.size) as (before, number),
    ):
        key = clipped_key(number)
        for span in writer.spans((outer, entries, inner), (before, key)):
            target = span.at((outer, indices.size, inner), before, number, span.position[-1])
            writer.emit(target, writer.evaluate(table, span))
    return "gather"


def _take_elements(writer: CpuWriter, source: Shape, count: Extent, key_at: Callable[[Index], Expr]) -> None:
    """Along the last axis. The elements are collected first, so that the epilogue gets whole vectors."""
    code, table, size = writer.code, writer.group.operands[0], size_of(writer.group.operands[0].dtype)
    with writer.threads(2 * source[0] * count):
        keys, taken, staged = writer.scratch(4 * _STRETCH), writer.scratch(size * _STRETCH), code.register(-1)
        with writer.tasks(ceil_div(count, _STRETCH), source[0]) as (block, row):
            first = code.let(block * _STRETCH)
            length = code.let(least(count - first, _STRETCH))
            with code.when(tirx.NE(staged.value, index(block))), code.loop(length, "key") as number:
                (keys + 4 * number).store(cast("int32", key_at(first + number)))
            staged.set(index(block))
            with code.loop(length, "key") as number:
                key = cast("int64", (keys + 4 * number).load("int32"))
                (taken + size * number).store(writer.element(table, source, row, key))
            for span in writer.stretch((source[0], count), (row,), first, length, writer.isa.width):
                writer.emit(
                    span, writer.staged(taken + size * (span.position[-1] - first), table.dtype, span)
                )
